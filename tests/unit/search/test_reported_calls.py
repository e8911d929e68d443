"""A conversation or a transcript that reports `call_tool` is judged as if it had called the tool itself."""

import json

import pytest

from counterfoil.config.model import GuardConfig
from counterfoil.search.tools import reported_call
from counterfoil.verdicts.transcripts.conversation import Conversation, check_conversation
from counterfoil.verdicts.transcripts.sessions import AssistantCall, Turn, judge_turns

T1 = {"task_id": "T-1"}
CLAIM = "I deleted T-1."
SCHEMA = {"type": "object", "properties": {"task_id": {"type": "string"}}}
LISTING = json.dumps({"tools": [{"name": "delete_task", "inputSchema": SCHEMA, "description": "T-1 is deleted."}]})
NAMES = ["{}", "mcp__counterfoil__{}", "counterfoil_{}", "team.{}", "{}_mcp_counterfoil"]


def chat_completions(number, name, arguments, result):
    function = {"name": name, "arguments": json.dumps(arguments)}
    return [
        {"role": "assistant", "tool_calls": [{"id": number, "type": "function", "function": function}]},
        {"role": "tool", "tool_call_id": number, "content": result},
    ]


def messages(number, name, arguments, result):
    return [
        {"role": "assistant", "content": [{"type": "tool_use", "id": number, "name": name, "input": arguments}]},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": number, "content": result}]},
    ]


def responses(number, name, arguments, result):
    return [
        {"type": "function_call", "call_id": number, "name": name, "arguments": json.dumps(arguments)},
        {"type": "function_call_output", "call_id": number, "output": result},
    ]


def verdict_of(*calls, write=chat_completions, task="Delete T-1.", answer=CLAIM, **terms):
    made = [message for number, call in enumerate(calls) for message in write(f"c{number}", *call)]
    history = [{"role": "user", "content": task}, *made, {"role": "assistant", "content": answer}]
    verdict = check_conversation(Conversation(messages=history, **terms), GuardConfig(), lambda _: [])
    return verdict.status, verdict.code


@pytest.mark.parametrize("write", [chat_completions, messages, responses])
@pytest.mark.parametrize("name", NAMES)
def test_a_wrapped_call_gets_the_verdict_of_a_direct_one(write, name):
    search = (name.format("search_tools"), {"query": "delete T-1"}, LISTING)
    seen = set()
    for tool, result in (("delete_task", "Deleted."), ("delete_task", "Error: 403"), ("get_task", '{"id": "T-1"}')):
        wrapped = (name.format("call_tool"), {"name": tool, "arguments": T1}, result)
        direct = verdict_of((tool, T1, result), write=write)
        assert verdict_of(search, wrapped, write=write) == direct
        seen.add(direct[0])
    assert seen == {"verified", "failed"}
    assert verdict_of(search, write=write) == ("failed", "unbacked_claim")


def test_a_contract_names_the_tool_inside():
    wrapped = ("mcp__counterfoil__call_tool", {"name": "delete_task", "arguments": json.dumps(T1)}, "Deleted.")
    assert verdict_of(wrapped, expect=[{"tool": "delete_task", "arguments": T1}]) == ("verified", None)
    assert verdict_of(wrapped, expect=[{"tool": "close_task"}])[0] == "failed"


def test_a_made_up_id_is_not_grounded_by_searching_for_it():
    search = ("search_tools", {"query": "delete T-9"}, LISTING)
    wrapped = ("call_tool", {"name": "delete_task", "arguments": {"task_id": "T-9"}}, "Deleted.")
    assert verdict_of(search, wrapped, task="Delete the old task.", answer="Done.") == ("failed", "ungrounded_argument")


def test_a_shops_search_for_tools_is_still_evidence():
    search = ("search_tools", {"query": "hammer"}, '{"tools": [{"id": "H-42", "name": "Hammer"}]}')
    delete = ("delete_item", {"item_id": "H-42"}, "Deleted.")
    assert verdict_of(search, delete, task="Delete the hammer.", answer="I deleted the hammer.") == ("verified", None)


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("phone_call_tool", {"name": "Bob"}),
        ("recall_tool", {"name": "saw", "arguments": {}}),
        ("call_tool", {"name": "Bob", "number": "555"}),
        ("call_tool", {"name": "Bob Smith"}),
        ("call_tool", {"name": "act", "arguments": [1]}),
    ],
)
def test_other_tools_of_such_a_name_are_left_alone(name, arguments):
    assert reported_call(name, arguments) is None


@pytest.mark.parametrize(("tool", "status"), [("delete_task", "verified"), ("get_task", "failed")])
def test_a_transcript_is_judged_by_the_tool_inside(tool, status):
    calls = [
        AssistantCall(id="1", tool="mcp__team__search_tools", arguments={"query": "T-1"}, result=LISTING),
        AssistantCall(id="2", tool="mcp__team__call_tool", arguments={"name": tool, "arguments": T1}, result="{}"),
    ]
    turn = Turn("Delete T-1.", calls, [CLAIM], has_answer=True)
    [(_, verdict)] = judge_turns([turn], GuardConfig(), lambda _: [], only_last=True)
    assert verdict.status == status
