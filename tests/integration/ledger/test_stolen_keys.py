"""Someone has a copy of keys.json. The owner revokes its signing key, or replaces the whole file."""

import json
import os
import re
import shutil
from contextlib import closing
from dataclasses import replace

import pytest
import sqlalchemy as sa

from counterfoil import ReceiptError, rekey, verify_receipt
from counterfoil.errors import Problem
from counterfoil.home import Home
from counterfoil.ledger import entries, revocation, store
from counterfoil.receipts.keys import Keys
from counterfoil.receipts.verify import CHECKPOINT_TYPE, RECEIPT_TYPE, signer_of
from counterfoil.storage import keyring, tables
from counterfoil.storage.database import Database

from tests.support.gateway import ROOT, bare, code_of, id_of, is_replay, key, receipt_of
from tests.support.in_process import run

pytestmark = pytest.mark.slow

CONFIG = bare() + '[tools.act]\nredact = ["pin"]\n[tools.look]\nrequire_receipt = true\nrequire_approval = true\n'
WITH_ACCOUNT = {"type": "object", "properties": {"account": {}, "pin": {}}, "additionalProperties": True}


def steal(home):
    return Keys(Home(home, keys_text=(home / "keys.json").read_text()))


def forged_like(receipt, stolen, jwks):
    """With the time and the id of a genuine receipt."""
    return stolen.sign(RECEIPT_TYPE, verify_receipt(receipt, jwks) | {"tool": "wire_money"})


def verifies(receipt, jwks):
    try:
        verify_receipt(receipt, jwks)
    except ReceiptError as error:
        if "was revoked" not in error.message:
            raise
        return False
    return True


def succeeds(done):
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def in_home(home, *words, **env):
    if home.database_url:
        env["COUNTERFOIL_DATABASE_URL"] = home.database_url
    return run(*words, "--home", home.path, env=env)


def add_change(home):
    with closing(Database(home)) as database:
        database.write_now(lambda connection: store.record_change(connection, "someone", "test", "it"))


# Revoking


def test_only_receipts_under_the_checkpoint_outlive_their_key(serve, monkeypatch):
    monkeypatch.setattr(revocation, "MAX_LISTED_RECEIPTS", 1)
    monkeypatch.setattr("counterfoil.ledger.export.STORED_WITHIN_SECONDS", 0)
    gateway = serve(CONFIG)
    folder = gateway.folder
    oldest, before = [gateway.call("act", {"n": n}) for n in (1, 2)]
    (folder / "kept").write_text(gateway.cli("audit", "checkpoint").stdout)
    after = gateway.call("act", {"n": 3})
    stolen = steal(gateway.home)
    forged = forged_like(receipt_of(before), stolen, gateway.jwks)
    kid = signer_of(forged)
    succeeds(gateway.cli("audit", "export", "--since", "1h", "-o", "old.jsonl"))

    succeeds(gateway.cli("keys", "revoke", kid))
    assert not verifies(receipt_of(before), gateway.jwks)
    assert kid not in [jwk["kid"] for jwk in gateway.jwks["keys"]]
    succeeds(gateway.cli("keys", "revoke", kid, "--checkpoint", "kept"))
    fresh = gateway.call("act", {"n": 4})
    receipts = [*map(receipt_of, (oldest, before, after, fresh)), forged]
    assert [verifies(receipt, gateway.jwks) for receipt in receipts] == [False, True, False, True, False]
    proofs = [gateway.get(f"/traces/{id_of(result)}/proof") for result in (oldest, after)]
    assert [bool(proof["claims"]) for proof in proofs] == [True, False]
    assert "is revoked" in succeeds(gateway.cli("audit", "verify", "--checkpoint", "kept"))
    assert gateway.get("/ledger")["problem"] is None

    # The JWKS lists only the newest. An older receipt is checked against a bundle.
    (folder / "jwks").write_text(succeeds(gateway.cli("keys", "public")))
    assert json.loads((folder / "jwks").read_text()) == gateway.jwks
    succeeds(gateway.cli("audit", "export", "--since", "1h", "-o", "new.jsonl"))
    checks = [gateway.cli("verify", receipt, "--jwks", "jwks", "--bundle", "new.jsonl") for receipt in receipts]
    assert [done.returncode for done in checks] == [0, 0, 1, 0, 1]
    report = succeeds(gateway.cli("audit", "verify", "--bundle", "new.jsonl", "--jwks", "jwks", "--json"))
    assert json.loads(report)["revoked_receipts"] == 1
    assert "was revoked" in gateway.cli("audit", "verify", "--bundle", "old.jsonl", "--jwks", "jwks").stdout

    # The key in the file does not come back at a start, and a checkpoint that it signs later counts for nothing.
    latest = json.loads(gateway.cli("audit", "checkpoint", "--json").stdout)
    (folder / "late").write_text(stolen.sign(CHECKPOINT_TYPE, {"size": latest["size"], "head": latest["head"]}))
    assert "was revoked" in gateway.cli("audit", "verify", "--checkpoint", "late").stdout
    assert not verifies(forged, gateway.restart().jwks)


def test_revoking_needs_no_server_and_refuses_what_is_wrong(home, tmp_path):
    add_change(home)
    kid = json.loads(succeeds(in_home(home, "keys", "list", "--json")))["items"][0]["kid"]
    (tmp_path / "other").write_text(Keys(home).sign(CHECKPOINT_TYPE, {"size": 1, "head": "1" * 64}))
    succeeds(in_home(home, "audit", "checkpoint"))
    assert "no key with that id" in in_home(home, "keys", "revoke", "-hyphen_first").stderr
    assert "not intact" in in_home(home, "keys", "revoke", kid, "--checkpoint", tmp_path / "other").stderr
    assert "revoked" not in json.loads(in_home(home, "keys", "public").stdout)

    with closing(Database(home)) as database:
        database.write_now(keyring.rotate)
        before = database.read_now(keyring.stored_keys)
        succeeds(in_home(home, "keys", "revoke", kid))
        database.read_now(keyring.refresh)  # as another node would
        assert [each["jwk"]["kid"] for each in database.keys.jwks["revoked"]] == [kid]
        succeeds(in_home(home, "audit", "verify"))
        database.write_now(lambda connection: connection.execute(tables.keyring.update(), {"content": before}))
    assert "has been undone" in in_home(home, "audit", "verify").stdout


# Rotating the storage key


def test_the_stolen_file_is_of_no_use_and_work_goes_on(serve):
    tools = [{"name": name, "inputSchema": WITH_ACCOUNT} for name in ("act", "look")]
    gateway = serve(CONFIG, files={"bare.tools.json": json.dumps(tools)})
    gateway.patch("act", fixed={"account": "eu-1"})
    secret = {"pin": "s3cret-pin"}
    salted = gateway.call("act", secret, meta=key("once"))
    gateway.call("act", {"rpc_error": 1})
    held = id_of(gateway.call("look", {"password": "hunter2-hunter2"}))
    gateway.call("act", {"n": 1})
    (gateway.folder / "kept").write_text(gateway.cli("audit", "checkpoint").stdout)
    stolen = steal(gateway.home)
    forged = forged_like(receipt_of(salted), stolen, gateway.jwks)
    assert "Stop every node" in gateway.cli("keys", "rotate-storage").stderr

    def readable():
        return [token for token in re.findall(r"gAAAAA[\w-]+=*", gateway.stored()) if stolen.can_decrypt(token)]

    gateway.stop()
    assert readable()
    succeeds(gateway.cli("keys", "rotate-storage"))
    assert readable() == []
    tags = gateway.sql("SELECT kind, record, digest, body_digest, tag FROM ledger")
    tagged = [dict(zip(("kind", "record", "digest", "body_digest", "tag"), row, strict=True)) for row in tags]
    assert [entry for entry in tagged if entry["tag"] == entries.entry_tag(stolen, entry)] == []
    succeeds(gateway.cli("keys", "rotate-storage", "--no-revoke"))  # and all of this outlasts a second rotation

    gateway.start()
    assert not verifies(forged, gateway.jwks)
    assert code_of(gateway.call("act", {"n": 1})) == "duplicate_call"
    replayed = gateway.call("act", secret, meta=key("once"))
    assert is_replay(replayed)
    assert verify_receipt(
        receipt_of(salted), gateway.jwks, arguments=secret, salt=replayed["_meta"]["counterfoil/salt"]
    )
    assert code_of(gateway.call("act", {"rpc_error": 1})) == "outcome_unknown"
    assert gateway.ok("POST", f"/calls/{held}/approve")["status"] == "succeeded"
    fresh = gateway.call("act", {"pin": "another-pin"})
    assert fresh["_meta"]["counterfoil/salt"] != stolen.salt(id_of(fresh))
    sent = [call["arguments"] for call in gateway.received()[-2:]]
    assert sent == [{"password": "hunter2-hunter2"}, {"pin": "another-pin", "account": "eu-1"}]
    succeeds(gateway.cli("audit", "verify", "--checkpoint", "kept"))

    gateway.sql("UPDATE ledger SET tag = ? WHERE record = ?", entries.entry_tag(stolen, tagged[0]), tagged[0]["record"])
    assert "the gateway did not write it" in gateway.cli("audit", "verify").stdout


def test_every_column_that_is_documented_as_encrypted_is_searched():
    """A new one fails here if it is binary, part of a primary key, or in a table that the ledger covers."""
    searched = {f"{column.table.name}.{column.name}" for column in keyring.searched_columns()}
    assert {"copies.content", "tools.overrides", "turns.checkpoint", "originals.secrets"} <= searched
    assert {"accounts.content", "oauth_values.content"} <= searched
    source = (ROOT / "server/counterfoil/storage/tables.py").read_text().split("# The tables, for queries")[0]
    for model in source.split("\nclass ")[2:]:
        table = tables.Row.metadata.tables[re.search(r'__tablename__ = "(\w+)"', model)[1]]
        if table in keyring.NEVER_ENCRYPTED:
            assert "ncrypt" not in model, table.name
            continue
        for name in re.findall(r'    (\w+): .*\n    """[^"]*ncrypt', model):
            assert f"{table.name}.{name}" in searched
        for column in table.columns:
            stored_type = getattr(column.type, "impl", column.type)
            cannot_hold_text = isinstance(stored_type, sa.Integer | sa.Boolean | sa.Float | sa.DateTime)
            assert cannot_hold_text or column.primary_key or f"{table.name}.{column.name}" in searched


@pytest.mark.sqlite
def test_a_value_in_any_column_is_encrypted_again(database, tmp_path, monkeypatch):
    monkeypatch.setattr(keyring, "ROWS_AT_ONCE", 2)
    old = database.keys
    new = Keys(Home(tmp_path, keys_text=run("keys", "generate").stdout))
    searched = keyring.searched_columns()
    with database.engine.connect() as connection:
        connection.exec_driver_sql("PRAGMA foreign_keys=OFF")
        for table in {column.table for column in searched} - {tables.keyring}:
            for number in range(3):
                row = {column.name: f"2030-01-0{number + 1} 00:00:00.000000" for column in table.columns}
                row |= {column.name: number for column in table.columns if isinstance(column.type, sa.Integer)}
                for column in (column for column in searched if column.table is table):
                    token = old.encrypt(column.name)
                    row[column.name] = json.dumps({"in": [token]}) if isinstance(column.type, sa.JSON) else token
                connection.execute(sa.table(table.name, *map(sa.column, row)).insert(), row)
        for column in (column for column in searched if column.table is not tables.keyring):
            assert keyring.reencrypt(connection, column, old, new) == 3
            for value in connection.scalars(sa.select(column)):
                assert new.decrypt(value["in"][0] if isinstance(value, dict) else value) == column.name


@pytest.mark.parametrize(("step", "is_rotated"), [("revocation.revoke", False), ("keyring.adopt_next_keys", True)])
def test_a_crash_half_way_loses_nothing(home, monkeypatch, step, is_rotated):
    add_change(home)
    before = home.keys.read_text()

    def crash(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(f"counterfoil.rekey.{step}", crash)
        with pytest.raises(KeyboardInterrupt):
            rekey.rekey(home, "test", lambda _: None)
    assert home.keys.read_text() == before
    succeeds(in_home(home, "audit", "verify"))
    assert (home.keys.read_text() != before) == is_rotated
    succeeds(in_home(home, "keys", "rotate-storage"))
    succeeds(in_home(home, "audit", "verify"))
    assert (home.next_keys.exists(), home.keys.stat().st_mode & 0o777) == (False, 0o600)


def test_keys_that_the_user_supplies_are_replaced_by_the_user(home, tmp_path):
    old, new = (run("keys", "generate").stdout for _ in range(2))
    for name, text in {
        "old": old,
        "new": new,
        "half": json.dumps(json.loads(old) | {"storage": json.loads(new)["storage"]}),
    }.items():
        (tmp_path / name).write_text(text)
    add_change(replace(home, keys_text=old))

    def rotate(*words, keys=old):
        return in_home(home, "keys", "rotate-storage", *words, COUNTERFOIL_KEYS=keys)

    assert "--new-keys" in rotate().stderr
    assert "used before" in rotate("--new-keys", tmp_path / "half").stderr
    assert "not a file of keys" in rotate("--new-keys", os.devnull).stderr
    succeeds(rotate("--new-keys", tmp_path / "new"))
    assert "already encrypted with those keys" in rotate("--new-keys", tmp_path / "new").stderr
    assert "used before" in rotate("--new-keys", tmp_path / "old", keys=new).stderr
    assert "other keys" in in_home(home, "audit", "verify", COUNTERFOIL_KEYS=old).stderr
    succeeds(in_home(home, "audit", "verify", COUNTERFOIL_KEYS=new))
    assert list(home.path.glob("keys*")) == []


def test_rotating_makes_an_earlier_revocation_stricter_but_never_looser(home, tmp_path):
    def kept_records():
        return [key["kept_records"] for key in json.loads(in_home(home, "keys", "list", "--json").stdout)["items"]]

    add_change(home)
    (tmp_path / "early").write_text(in_home(home, "audit", "checkpoint").stdout)
    add_change(home)
    succeeds(in_home(home, "keys", "rotate-storage"))
    succeeds(in_home(home, "keys", "rotate-storage"))
    assert kept_records() == [2, 4, None]
    succeeds(in_home(home, "keys", "rotate-storage", "--checkpoint", tmp_path / "early"))
    assert kept_records() == [1, 1, 1, None]


def test_rotating_does_not_make_a_forged_entry_genuine(home):
    add_change(home)
    with closing(Database(home)) as database:
        database.write_now(lambda connection: connection.execute(tables.ledger.update(), {"tag": "forged"}))
    succeeds(in_home(home, "keys", "rotate-storage"))
    assert "the gateway did not write it" in in_home(home, "audit", "verify").stdout


@pytest.mark.sqlite
def test_it_refuses_while_anything_else_could_use_the_old_keys(home, database, monkeypatch):
    monkeypatch.setattr("counterfoil.storage.drivers.sqlite.BUSY_TIMEOUT_SECONDS", 0.1)
    with pytest.raises(Problem, match="Stop whatever has it open"):
        rekey.rekey(home, "test", lambda _: None)
    shutil.copy(home.keys, home.path / "moved-1.db")
    with pytest.raises(Problem, match="Delete it first"):
        rekey.rekey(home, "test", lambda _: None)
