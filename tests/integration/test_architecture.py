"""The examples in docs/architecture.md work as that page says."""

import re
import textwrap

from counterfoil.calls.admission import admission
from counterfoil.sources.kinds import KINDS, SourceKind

from tests.support.gateway import ROOT, code_of, id_of, receipt_of


def example(heading):
    """The names that the section's code defines."""
    section = (ROOT / "docs/architecture.md").read_text().partition(f"### {heading}\n")[2]
    names = {}
    exec(textwrap.dedent(re.search(r"```python\n(.*?) *```", section, re.DOTALL)[1]), names)
    return names


def test_every_file_that_the_page_names_exists():
    paths = set(re.findall(r"`([\w/]+/(?:\w+\.py)?)`", (ROOT / "docs/architecture.md").read_text()))
    paths = {path for path in paths if "NAME" not in path} - {"admin/"}
    places = {path: ROOT / "server/counterfoil" / path for path in paths if not path.startswith(("server/", "tests/"))}
    places |= {path: ROOT / path.replace("admin/", "admin/counterfoil_admin/") for path in paths if "admin/" in path}
    places.pop("admin/counterfoil_admin/")
    assert len(places) > 40
    assert [path for path, place in places.items() if not place.exists()] == []


def test_a_new_check_stops_an_action_and_is_traced(tasks, monkeypatch):
    monkeypatch.setattr(admission, "CHECKS", [*admission.CHECKS, example("An admission check")["CHECK"]])
    refused = tasks.call("delete_task", {"task_id": "*"})
    assert (code_of(refused), tasks.trace(refused)["status"]) == ("wildcard", "refused")
    assert code_of(tasks.call("get_task", {"task_id": "*"})) is None
    assert code_of(tasks.call("delete_task", {"task_id": "T-1"})) is None
    assert tasks.sent("delete_task") == [{"task_id": "T-1"}]


def test_a_new_check_stops_an_action_that_would_be_held_or_was_held_before(tasks, monkeypatch):
    tasks.patch("delete_task", require_approval=True)
    held = tasks.call("delete_task", {"task_id": "*"})
    monkeypatch.setattr(admission, "CHECKS", [*admission.CHECKS, example("An admission check")["CHECK"]])
    assert code_of(tasks.call("delete_task", {"task_id": "*", "other": 1})) == "wildcard"
    approval = tasks.api("POST", f"/calls/{id_of(held)}/approve", {})
    assert (approval.status_code, approval.json()["code"]) == (409, "wildcard")
    assert tasks.trace(held)["status"] == "refused"
    assert tasks.sent("delete_task") == []


def test_a_new_source_kind_gets_policies_and_receipts(serve, monkeypatch):
    monkeypatch.setitem(KINDS, "python", lambda: SourceKind(example("A source kind")["connect_echo"]))
    gateway = serve('[sources.new]\npython = "unused"\n[tools.echo]\nrepeat = "allow"')
    result = gateway.call("echo", {"n": 1})
    assert result["structuredContent"] == {"n": 1}
    assert receipt_of(result)
    assert gateway.get("/tools/echo")["repeat"] == "allow"
