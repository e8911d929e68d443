from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.gateway import code_of, eventually, receipt_of, text_of

TOOLS = '''
from __future__ import annotations
import asyncio, datetime, sys, threading
import counterfoil
from pydantic import BaseModel

both = threading.Barrier(2)

class Slot(BaseModel):
    day: datetime.date

@counterfoil.tool(require_receipt=True, rename={"slot": "when"})
async def book(slot: Slot, note: str = "") -> dict:
    """Book a slot."""
    cut = chr(0xD800)
    return {"next": slot.day + datetime.timedelta(days=1), "note": note + cut, "big": 2**70, "nan": float("nan")}

@counterfoil.tool(name="meet", require_receipt=False)
def wait_for_the_other() -> str:
    both.wait(20)
    return "met"

@counterfoil.tool
def fail(how: str):
    if how == "exit":
        sys.exit(1)
    raise {"declared": counterfoil.ToolError, "bug": KeyError}[how]("the reason")

@counterfoil.tool(timeout_seconds=0.05)
async def move(cancel: bool = False):
    if cancel:
        raise asyncio.CancelledError
    await asyncio.sleep(0.3)
    open("credited", "w").close()

def unmarked(): ...
'''


@pytest.fixture(scope="module")
def gateway(serve_shared):
    config = '[sources.mine]\npython = "tools.py"\n[sources.broken]\npython = "broken.py"\n'
    config += '[sources.module]\npython = "my_module"\n'
    module = "import counterfoil\n@counterfoil.tool\ndef add(a: int, b: int): return a + b"
    return serve_shared(config, files={"tools.py": TOOLS, "broken.py": "\nimport nowhere", "my_module.py": module})


def test_marked_functions_become_tools(gateway):
    assert gateway.tool_names() == ["add", "book", "fail", "meet", "move"]
    assert gateway.get("/tools/book")["source_definition"]["description"] == "Book a slot."
    result = gateway.call("book", {"when": {"day": "2030-01-31"}, "note": "a\0"})
    assert result["structuredContent"] == {"next": "2030-02-01", "note": "a\0\ufffd", "big": 2**70, "nan": None}
    assert receipt_of(result)
    assert text_of(gateway.call("add", {"a": 1, "b": 2})) == "3"
    assert code_of(gateway.call("add", {"a": 1, "b": 2, "c": 3})) == "invalid_arguments"


def test_sync_functions_run_side_by_side_off_the_event_loop(gateway):
    with ThreadPoolExecutor() as pool:
        results = list(pool.map(gateway.call, ["meet", "meet"]))
    assert [(text_of(result), receipt_of(result)) for result in results] == [("met", None)] * 2


@pytest.mark.parametrize(("how", "status"), [("declared", "failed"), ("bug", "unknown"), ("exit", "unknown")])
def test_only_a_declared_error_is_a_failure(gateway, how, status):
    result = gateway.call("fail", {"how": how})
    assert gateway.trace(result)["status"] == status
    assert ("the reason" in text_of(result)) == (how == "declared")


@pytest.mark.parametrize("cancel", [False, True])
def test_a_function_that_is_late_or_cancelled_is_unknown_and_is_not_cut_off(gateway, cancel):
    result = gateway.call("move", {"cancel": cancel})
    assert (code_of(result), bool(receipt_of(result))) == ("outcome_unknown", True)
    eventually((gateway.folder / "credited").exists)


def test_a_module_that_cannot_load_is_down_with_the_line(gateway):
    assert "at line 2: ModuleNotFoundError" in gateway.source("broken")["last_error"]
