"""Histories in the formats of Messages and Responses get the verdict that they would in Chat Completions."""

import json

import pytest

from counterfoil.config.model import GuardConfig
from counterfoil.errors import Problem
from counterfoil.verdicts.transcripts.conversation import check_conversation
from counterfoil.verdicts.transcripts.saved import as_conversation, read_conversations

ASK = {"role": "user", "content": "Delete T-1."}
CLAIM = {"role": "assistant", "content": "I deleted T-1."}
T1 = {"task_id": "T-1"}


def verdict(value):
    found = check_conversation(as_conversation(value), GuardConfig(), lambda _: [])
    return found.status, found.code


def used(result, *beside, name="delete_task", arguments=T1, **fields):
    call = {"type": "tool_use", "id": "a", "name": name, "input": arguments}
    result = {"type": "tool_result", "tool_use_id": "a", "content": result, **fields}
    return [{"role": "assistant", "content": [call]}, {"role": "user", "content": [result, *beside]}]


def called(output, arguments=T1, **fields):
    call = {"type": "function_call", "call_id": "a", "name": "delete_task", "arguments": json.dumps(arguments)}
    return [call | fields, {"type": "function_call_output", "call_id": "a", "output": output}]


def text(words):
    return {"type": "text", "text": words}


def mcp_blocks(**fields):
    call = {"type": "mcp_tool_use", "id": "a", "name": "delete_task", "server_name": "tasks", "input": T1}
    result = {"type": "mcp_tool_result", "tool_use_id": "a", "content": [text("ok")], **fields}
    return [{"role": "assistant", "content": [text("One moment."), call, result]}]


def mcp_item(**fields):
    return [{"type": "mcp_call", "id": "a", "name": "delete_task", "arguments": json.dumps(T1), **fields}]


@pytest.mark.parametrize(
    ("between", "status"),
    [
        (used("ok"), "verified"),
        (used([text("ok")], text("<system-reminder>Be brief.</system-reminder>")), "verified"),
        (used("No.", is_error=True), "failed"),
        (used('{"ok": false}'), "failed"),
        (used("ok", arguments={"task_id": "T-2"}), "failed"),
        (used("ok")[:1], "unknown"),
        (mcp_blocks(is_error=False), "verified"),
        (mcp_blocks(is_error=True), "failed"),
        (called("ok"), "verified"),
        (called([{"type": "input_text", "text": "ok"}], namespace="mcp__tasks"), "verified"),
        (called("Error: 404"), "failed"),
        (called("ok", {"task_id": "T-2"}), "failed"),
        (called("ok")[:1], "unknown"),
        (mcp_item(output="ok"), "verified"),
        (mcp_item(error="Not found."), "failed"),
        ([{"type": "web_search_call", "id": "a", "status": "completed", "action": {"query": "T-1"}}], "failed"),
        ([{"type": "reasoning", "id": "a", "summary": []}], "failed"),
    ],
)
def test_a_claim_needs_a_call_that_succeeded(between, status):
    assert verdict([ASK, *between, CLAIM])[0] == status


@pytest.mark.parametrize(("outcome", "status"), [({"exit_code": 0}, "verified"), ({"exit_code": 1}, "failed")])
def test_a_built_in_shell_is_judged_by_its_commands(outcome, status):
    call = {"type": "shell_call", "call_id": "a", "action": {"commands": ["git push"]}}
    output = {"type": "shell_call_output", "call_id": "a", "output": [{"stdout": "", "outcome": outcome}]}
    ask = {"role": "user", "content": "Push it."}
    assert verdict({"input": [ask, call, output], "output": [CLAIM | {"content": "I pushed it."}]})[0] == status


def test_the_users_text_beside_a_result_starts_a_turn():
    history = [ASK, *used("ok", text("Now delete T-2."))]
    assert verdict([*history, CLAIM | {"content": "I deleted T-2."}]) == ("failed", "unbacked_claim")


@pytest.mark.parametrize(("field", "between"), [("system", used("ok")), ("instructions", called("ok"))])
def test_a_system_prompt_grounds_an_id(field, between):
    key = "messages" if field == "system" else "input"
    conversation = {key: [{"role": "user", "content": "Delete my task."}, *between, CLAIM]}
    assert verdict(conversation) == ("failed", "ungrounded_argument")
    assert verdict(conversation | {field: "The user's task is T-1."}) == ("verified", None)


@pytest.mark.parametrize(
    "tool",
    [
        {"name": "archive", "description": "Lists old tasks.", "input_schema": {}},
        {"type": "function", "name": "archive", "description": "Lists old tasks.", "parameters": {}},
    ],
)
def test_tools_are_read_in_each_format(tool):
    _, tools = as_conversation({"messages": [ASK, CLAIM], "tools": [tool]}).read()
    assert {name: each.description for name, each in tools.items()} == {"archive": "Lists old tasks."}


def test_a_file_may_have_one_item_a_line():
    [(_, conversation)] = read_conversations("\n".join(map(json.dumps, [ASK, *called("ok"), CLAIM])))
    assert check_conversation(conversation, GuardConfig(), lambda _: []).status == "verified"


@pytest.mark.parametrize(
    ("history", "cause"),
    [
        ([*used("ok"), {"role": "user", "content": 3}], r"messages\.2\.content"),
        ([*used("ok"), {"role": "robot", "content": ""}], r"messages\.2: a message needs a role"),
        ([*called("ok"), 3], r"input\.2"),
        (called("ok", name=None), r"input\.0: a function_call needs a name"),
    ],
)
def test_a_faulty_message_is_named(history, cause):
    with pytest.raises(Problem, match=cause):
        verdict(history)
