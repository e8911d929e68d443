"""An auditor gets one file and the public keys, and nothing else."""

import gzip
import json
import random
import shutil
import sqlite3
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import pytest

from counterfoil import verify_receipt
from counterfoil.ledger import audit, bundle, export
from counterfoil.ledger.bundle_check import check_bundle
from counterfoil.ledger.entries import Tampered
from counterfoil.util import clock

from tests.support.gateway import Gateway, bare, eventually, id_of, receipt_of
from tests.support.in_process import run

CONFIG = bare() + '[tools.look]\nrequire_receipt = true\nrequire_approval = true\n[tools.act]\nredact = ["pin"]\n'


@dataclass
class History:
    gateway: Gateway
    since: str
    until: str
    calls: dict[str, str]
    receipt: str
    checkpoint: str
    jwks: Path
    file: Path

    def export(self, name, *period):
        done = self.gateway.cli("audit", "export", "--output", name, *period)
        assert done.returncode == 0, done.stderr
        return self.gateway.folder / name

    def verify(self, file, *more):
        nowhere = self.gateway.folder / "nowhere"
        done = run("audit", "verify", "--bundle", file, "--jwks", self.jwks, "--home", nowhere, *more)
        assert not nowhere.exists()
        return done

    def report(self, file):
        done = self.verify(file, "--json")
        assert done.returncode == 0, done.stdout + done.stderr
        return json.loads(done.stdout)


def lines_of(file):
    return [json.loads(text) for text in file.read_text().splitlines()]


@pytest.fixture(scope="module", autouse=True)
def small_pages_and_no_wait():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(audit, "PAGE_SIZE", 3)
        patch.setattr(export, "STORED_WITHIN_SECONDS", 0)
        yield


@pytest.fixture(scope="module")
def history(serve_shared):
    gateway = serve_shared(CONFIG)
    alice = gateway.new_token("calls:decide", "alice")
    calls = {"before": id_of(gateway.call("act", {"n": "before"})), "held": id_of(gateway.call("look", {"n": 1}))}
    since = clock.now().isoformat()
    gateway.ok("POST", f"/calls/{calls['held']}/approve", {"note": "Gepr\u00fcft"}, token=alice)
    plain = gateway.call("act", {"n": 2**60, "text": "caf\u00e9 \u2028 \0 \U0001f600", "price": 1.0})
    calls["plain"] = id_of(plain)
    calls["masked"] = id_of(gateway.call("act", {"pin": "s3cret-pin"}))
    checkpoint = gateway.cli("audit", "checkpoint").stdout
    gateway.ok("POST", "/keys/rotate")
    calls["denied"] = id_of(gateway.call("look", {"n": 2}))
    gateway.ok("POST", f"/calls/{calls['denied']}/deny", token=alice)
    calls["unknown"] = id_of(gateway.call("act", {"rpc_error": 1}))
    waiting = id_of(gateway.call("look", {"n": 3}))
    until = clock.now().isoformat()
    gateway.ok("POST", f"/calls/{calls['unknown']}/settle", {"outcome": "failed", "note": "No."}, token=alice)
    gateway.ok("POST", f"/calls/{waiting}/approve", token=alice)
    calls["waiting"] = waiting
    calls["after"] = id_of(gateway.call("act", {"n": "after"}))

    jwks = gateway.folder / "jwks.json"
    jwks.write_text(json.dumps(gateway.jwks))
    made = History(gateway, since, until, calls, receipt_of(plain), checkpoint, jwks, gateway.folder / "bundle.jsonl")
    made.export("bundle.jsonl", "--since", since, "--until", until)
    return made


def test_the_report_says_what_ran_and_who_approved_it(history):
    report = history.report(history.file)
    assert [tuple(row.values()) for row in report["calls"]] == [
        ("act", "agent", "succeeded", None, None, 2),
        ("act", "agent", "unknown", "failed", None, 1),
        ("look", "agent", "denied", None, None, 1),
        ("look", "agent", "succeeded", None, "alice", 1),
    ]
    assert [tuple(row.values()) for row in report["decisions"]] == [("approve", "alice", 1), ("deny", "alice", 1)]
    assert report["changes"] == [{"operation": "key.rotate", "actor": "local", "count": 1}]
    assert (report["since"], report["until"], report["open_calls"]) == (history.since, history.until, 1)
    assert ["look", "agent", "succeeded", "-", "alice", "1"] in map(
        str.split, history.verify(history.file).stdout.split("\n")
    )


def test_it_holds_the_period_and_no_more(history):
    text = history.file.read_text()
    calls = {line["record"]["id"]: line for line in lines_of(history.file) if line["type"] == "call"}
    assert set(calls) == {history.calls[name] for name in ("held", "plain", "masked", "denied", "unknown")}
    assert calls[history.calls["plain"]]["arguments"]["n"] == 2**60
    assert [line["call"] for line in lines_of(history.file) if line["type"] == "open"] == [history.calls["waiting"]]
    assert [word for word in ("s3cret-pin", history.calls["before"], history.calls["after"]) if word in text] == []


def test_the_receipt_and_the_trace_name_the_approver(history):
    for name, approver in (("held", "alice"), ("plain", None)):
        trace = history.gateway.get(f"/traces/{history.calls[name]}")
        assert trace["approved_by"] == approver
        assert verify_receipt(trace["receipt"], history.gateway.jwks).get("approved_by") == approver


def test_periods_join_up_and_one_may_be_empty(history):
    moment = clock.now().isoformat()
    periods = [("2020-01-01", "2021-01-01"), ("2021-01-01", history.since), (history.since, history.until)]
    periods += [(history.until, moment), (moment, "2999-01-01")]
    reports = [history.report(history.export("part", "--since", since, "--until", until)) for since, until in periods]
    assert [sum(row["count"] for row in report["calls"]) for report in reports] == [0, 1, 5, 2, 0]
    assert [report["start"] for report in reports[1:]] == [report["end"] for report in reports[:-1]]
    assert reports[-1]["until"] <= clock.now().isoformat()


@pytest.mark.parametrize(
    "period", [["--since", "soon"], ["--since", "2999-01-01"], ["--since", "1d", "--until", "2d"]], ids=" ".join
)
def test_a_wrong_period_writes_nothing(history, period):
    done = history.gateway.cli("audit", "export", "--output", "wrong", *period)
    assert (done.returncode, "since" in done.stderr) == (2, True)
    assert list(history.gateway.folder.glob("*wrong*")) == []


def test_a_token_that_reads_traces_can_export(history, tmp_path):
    gateway = history.gateway
    reader = gateway.new_token("traces:read", "auditor")
    words = [
        "audit",
        "export",
        "--since",
        "1d",
        "-o",
        tmp_path / "all",
        "--url",
        gateway.url,
        "--home",
        tmp_path / "none",
    ]
    assert run(*words, env={"COUNTERFOIL_TOKEN": gateway.new_token("mcp", "other")}).returncode == 1
    assert run(*words, env={"COUNTERFOIL_TOKEN": reader}).returncode == 0
    assert sum(row["count"] for row in history.report(tmp_path / "all")["calls"]) == len(history.calls)

    download = gateway.api("GET", "/ledger/export", token=reader, since=history.since, until=history.until)
    (tmp_path / "downloaded").write_bytes(download.content)
    assert history.report(tmp_path / "downloaded") == history.report(history.file)


def test_a_kept_checkpoint_is_compared(history, tmp_path):
    (tmp_path / "kept").write_text(history.checkpoint)
    assert history.verify(history.file, "--checkpoint", tmp_path / "kept").returncode == 0
    later = history.export("later", "--since", history.until)
    assert "lies outside" in history.verify(later, "--checkpoint", tmp_path / "kept").stderr


# Tampering


def edit_a_value(value, chance):
    """Changes one leaf, however deep."""
    if isinstance(value, dict) and value:
        name = chance.choice(sorted(value))
        return value | {name: edit_a_value(value[name], chance)}
    if isinstance(value, list) and value:
        return [edit_a_value(value[0], chance), *value[1:]]
    if isinstance(value, bool):
        return not value
    if isinstance(value, int | float):
        return value + 1
    return f"x{value}"


def tamperings(lines, foreign, chance):
    """Each is its name, the lines, and the fault that must be named."""
    at = chance.randrange(len(lines))
    inner = chance.randrange(1, len(lines) - 1)
    other = chance.choice([index for index in range(len(lines)) if index != at])
    swapped = list(lines)
    swapped[at], swapped[other] = lines[other], lines[at]
    yield "edit", [*lines[:at], edit_a_value(lines[at], chance), *lines[at + 1 :]], "edited"
    yield "drop", [*lines[:inner], *lines[chance.randrange(inner + 1, len(lines)) :]], "deleted"
    yield "repeat", [*lines[:at], lines[other], *lines[at:]], "inserted"
    yield "add", [*lines[:at], edit_a_value(lines[other], chance), *lines[at:]], "inserted"
    yield "append", [*lines, lines[at]], "inserted"
    yield "reorder", swapped, "reordered"
    yield "cut the start", lines[inner:], "truncated"
    yield "cut the end", lines[: inner + 1], "truncated"
    yield "period", [lines[0] | {chance.choice(["since", "until"]): "2030-01-01T00:00:00+00:00"}, *lines[1:]], "edited"
    yield "swap in", [*lines[:at], foreign[at], *lines[at + 1 :]], "inserted"
    yield "splice", [*lines[:inner], *foreign[inner:]], "inserted"


def fault_in(lines, jwks):
    with pytest.raises(Tampered) as caught:
        check_bundle(map(json.dumps, lines), jwks)
    return caught.value


def with_checksums_redone(lines, bundle_id):
    redone = [line | {"bundle": bundle_id, "line": number} for number, line in enumerate(lines, start=1)]
    return [line | {"sha256": bundle.checksum(line)} for line in redone]


def test_each_way_of_tampering_is_named(history):
    lines = lines_of(history.file)
    foreign = lines_of(history.export("again", "--since", history.since, "--until", history.until))
    jwks = history.gateway.jwks
    for seed in range(60):
        for name, tampered, expected in tamperings(lines, foreign, random.Random(seed)):
            fault = fault_in(tampered, jwks)
            assert fault.code == expected, (seed, name, fault.message)


def test_working_the_checksums_out_again_does_not_help(history):
    lines = lines_of(history.file)
    foreign = lines_of(history.export("longer", "--since", "1d"))
    jwks = history.gateway.jwks
    for seed in range(30):
        for _, tampered, _ in tamperings(lines, foreign, random.Random(seed)):
            redone = with_checksums_redone(tampered, lines[0]["bundle"])
            if redone != lines:
                fault_in(redone, jwks)

    wider = with_checksums_redone([lines[0] | {"since": "2020-01-01T00:00:00+00:00"}, *lines[1:]], lines[0]["bundle"])
    assert "period was edited" in fault_in(wider, jwks).message
    hidden = [line | {"type": "link"} if line["type"] == "call" else line for line in lines]
    assert fault_in(with_checksums_redone(hidden, lines[0]["bundle"]), jwks).code == "edited"


def test_a_cut_at_any_byte_is_named(history, tmp_path):
    data = history.file.read_bytes()
    chance = random.Random(1)
    cuts = [b"", data[:40], data[:-3], data[5:]] + [data[: chance.randrange(40, len(data) - 2)] for _ in range(8)]
    for cut in cuts:
        (tmp_path / "cut").write_bytes(cut)
        done = history.verify(tmp_path / "cut", "--json")
        assert (done.returncode, json.loads(done.stdout)["fault"]) == (1, "truncated")


@pytest.mark.parametrize(
    "edited", ['"approved_by":"bob","approved_by":null', '"approved_by":NaN', '"approved_by":1e999']
)
def test_an_edit_cannot_hide_in_odd_json(history, tmp_path, edited):
    (tmp_path / "odd").write_text(history.file.read_text().replace('"approved_by":null', edited, 1))
    assert "was edited" in history.verify(tmp_path / "odd").stdout


def test_another_gateways_keys_do_not_verify_it(history):
    other = json.loads(run("keys", "generate").stdout)["signing"][0]["jwk"]
    assert "not signed by any of these keys" in fault_in(lines_of(history.file), {"keys": [other]}).message


@pytest.mark.sqlite
@pytest.mark.parametrize(
    "statement",
    [
        "UPDATE calls SET ended_at = '2001-01-01 00:00:00.000000' WHERE id = :plain",
        "UPDATE bodies SET arguments = '{}' WHERE call = :plain",
        "UPDATE decisions SET actor = 'bob' WHERE call = :held",
        "UPDATE calls SET client = 'other' WHERE id = :after",
        "DELETE FROM ledger WHERE record = :before",
    ],
)
def test_a_ledger_that_was_tampered_with_is_not_signed(history, tmp_path, statement):
    assert history.gateway.cli("backup", tmp_path / "home").returncode == 0
    words = ["audit", "export", "--since", history.since, "--until", history.until, "--home", tmp_path / "home"]
    assert run(*words, "--output", tmp_path / "intact").returncode == 0
    assert history.report(tmp_path / "intact") == history.report(history.file)
    with closing(sqlite3.connect(tmp_path / "home/counterfoil.db")) as connection, connection:
        connection.execute(statement, history.calls)
    done = run(*words, "--output", tmp_path / "tampered")
    assert (done.returncode, "The ledger is not intact" in done.stderr) == (1, True)
    assert list(tmp_path.glob("*tampered*")) == []


def test_a_fault_in_the_middle_of_a_download_ends_it_unsigned(history, tmp_path):
    gateway = history.gateway
    gateway.sql("UPDATE calls SET client = 'other' WHERE id = ?", history.calls["after"])
    try:
        done = gateway.cli("audit", "export", "--since", "1d", "--output", tmp_path / "cli")
        (tmp_path / "raw").write_bytes(gateway.api("GET", "/ledger/export", since="1d").content)
    finally:
        gateway.sql("UPDATE calls SET client = 'agent' WHERE id = ?", history.calls["after"])
    assert (done.returncode, history.calls["after"] in done.stderr, (tmp_path / "cli").exists()) == (1, True, False)
    assert "its export failed" in history.verify(tmp_path / "raw").stdout


def test_expired_arguments_and_messages_are_no_fault(serve, tmp_path):
    gateway = serve(bare() + '[traces]\nkeep_bodies = "1s"\n')
    gateway.call("act", {"rpc_error": 1})
    eventually(lambda: gateway.sql("SELECT call FROM bodies") == [])
    assert gateway.cli("audit", "export", "--since", "1h", "--output", tmp_path / "bundle").returncode == 0
    assert "This message has expired" in (tmp_path / "bundle").read_text()
    assert check_bundle((tmp_path / "bundle").read_text().splitlines(), gateway.jwks).expired_arguments == 1


# Files as people save them, and files of the wrong kind


def test_a_bundle_that_was_saved_again_verifies(history, tmp_path):
    text = history.file.read_text()
    rewritten = [json.dumps(line, sort_keys=True, ensure_ascii=False) for line in lines_of(history.file)]
    for saved in ("\ufeff" + text.replace("\n", "\r\n"), text.strip(), "\n" + text + "\n\n", "\n".join(rewritten)):
        (tmp_path / "saved").write_bytes(saved.encode())
        assert history.report(tmp_path / "saved") == history.report(history.file)


def test_a_file_of_the_wrong_kind_is_named(history, tmp_path):
    gateway = history.gateway
    files = {
        "an export of traces": gateway.api("GET", "/traces/export").content,
        "not signed as a whole": gateway.api("GET", "/traces/export", format="csv").content,
        "a checkpoint": history.checkpoint.encode(),
        "public keys": history.jwks.read_bytes(),
        "private keys": (gateway.home / "keys.json").read_bytes(),
        "gzip": gzip.compress(history.file.read_bytes()),
        "UTF-16": history.file.read_text().encode("utf-16"),
        "is not a": b"Dear auditor,\n",
    }
    file = tmp_path / "given"
    for kind, data in files.items():
        file.write_bytes(data)
        for done in (run("verify", file, "--jwks", history.jwks), history.verify(file)):
            assert (done.returncode, kind in done.stderr, "forged" in done.stderr) == (1, True, False), done.stderr

    assert "It is an audit bundle" in run("verify", history.file, "--jwks", history.jwks).stderr
    assert "nor the name of a file" in run("verify", "reciept.jws", "--jwks", history.jwks).stderr
    assert "private keys" in run("verify", history.receipt, "--jwks", gateway.home / "keys.json").stderr
    assert "forged" in run("verify", history.receipt[:-20], "--jwks", history.jwks).stderr
    file.write_text(history.receipt)
    assert "It is a receipt" in history.verify(file).stderr
    file.write_text(json.dumps(lines_of(history.file), indent=2))
    assert "no longer JSON Lines" in history.verify(file).stderr
    shutil.copy(history.file, file)
    assert "It is an audit bundle" in gateway.cli("audit", "verify", "--checkpoint", file).stderr
