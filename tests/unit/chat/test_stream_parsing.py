"""Streams and calls written as text. However they are cut, they read the same."""

import json
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from counterfoil.catalog.schemas import compile_schema, errors
from counterfoil.chat.dialects.chat_completions.stream import ChunkReader
from counterfoil.chat.events import ModelError, TextDelta
from counterfoil.chat.text_calls.reader import TextReader

from tests.support.gateway import ROOT
from tests.support.model import chunk
from tests.support.tools import obj

TEXT = {"type": "string"}
SCHEMAS = {
    "get_task": obj(task_id=TEXT),
    "delete_task": obj(task_id=TEXT),
    "list_tasks": obj(
        query=TEXT, limit={"type": "integer"}, done={"type": "boolean"}, due={"type": ["string", "null"]}
    ),
    "create_task": obj(title=TEXT, tags={"type": "array", "items": TEXT}),
    "ping": obj(),
}
STREAMS, TEXTS = (json.loads((ROOT / f"tests/cases/{name}.json").read_text()) for name in ("streams", "text_calls"))
PING = '<tool_call>{"name": "ping", "arguments": {}}</tool_call>'
PINGED = [{"name": "ping", "arguments": {}}]


def case(tool_format, text, /, **expect):
    return {"name": text[:40], "format": tool_format, "text": text, "expect": expect}


def as_text(tool_format, text):
    return case(tool_format, text, text=text, calls=[])


def xml(name, **values):
    inner = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in values.items())
    return f"<tool_call>\n<function={name}>\n{inner}</function>\n</tool_call>"


def made(name, **arguments):
    return {"text": "", "calls": [{"name": name, "arguments": arguments}]}


TEXTS += [
    as_text("hermes", f"Write `{PING}` to ping."),
    as_text("hermes", f"~~~\n{PING}\n~~~"),
    as_text("hermes", f"````md\n```\n{PING}\n```\n{PING}\n````"),
    as_text("hermes", f"```\nnever closed {PING}"),
    as_text("hermes", "1 < 2, ~5, and <tool is no tag"),
    as_text("mistral", "```\n[TOOL_CALLS]ping[ARGS]{}\n```"),
    as_text("llama_json", '{"name": "ping", "parameters": {}} is how a call looks.'),
    as_text("llama_json", '{"unfinished":'),
    as_text("native", PING),
    as_text("hermes", f"```text\nStart it with ```\n{PING}\n```\nShall I?"),
    case("qwen_xml", f"Maybe {PING} No, I`d ask.</think>Sure?", text="Sure?", calls=[]),
    case("qwen_xml", f"Maybe {PING} ```\nNo.</think>Sure?", text="Sure?", calls=[]),
    case("hermes", f"I`ll do it. {PING}", text="I`ll do it.", calls=PINGED),
    case("mistral", "```\nplan\n```[TOOL_CALLS]ping[ARGS]{}", text="```\nplan\n```", calls=PINGED),
    case("llama_json", '{"name": "ping", "parameters": {}}; {"na', error="truncated"),
    case("hermes", f"It`s odd.\n{PING}", text="It`s odd.", calls=PINGED),
    case("hermes", f"<think>never closed {PING}", error="malformed_call"),
    case("hermes", f"On it.\n<think> I will send {PING}", error="malformed_call"),
    case("hermes", f"<think>{PING}</think>", error="malformed_call"),
    case("native", f"<think>never closed {PING}", error="malformed_call"),
    case("hermes", f"Well <think> maybe {PING} no</think>No.", text="Well No.", calls=[]),
    as_text("hermes", "Qwen writes a <tool_call> tag, and then JSON."),
    as_text("hermes", "Calls go between <tool_call> and </tool_call>. Results come in <tool_response> tags."),
    as_text("hermes", "<tool_call> is the tag. <tool_call></tool_call> is an empty pair."),
    as_text("hermes", "It looks like <tool_call>{...}</tool_call>, or <tool_call>JSON</tool_call>."),
    as_text("hermes", "The tag is: <tool_call>"),
    as_text("hermes", "Two tags:\n- <tool_call>: a call\n- **<tool_response>**: its result"),
    as_text("hermes", "Reasoning starts with <think> and may never end."),
    as_text("hermes", "Reasoning goes between <think> and </think>, before the answer."),
    as_text("hermes", "Reasoning ends at </think> and the answer follows."),
    as_text("qwen_xml", "Write <function=NAME> and then each parameter."),
    as_text("mistral", "Mistral uses [TOOL_CALLS] for this, and [TOOL_RESULTS] for results."),
    as_text("llama_json", "Llama starts with <|python_tag|> instead."),
    case("hermes", f"I use a <tool_call> tag. {PING}", text="I use a <tool_call> tag.", calls=PINGED),
    case("hermes", "Sending <tool_call>ping()</tool_call>", error="malformed_call"),
    case("hermes", "On it.\n<tool_call>", error="truncated"),
    case("hermes", f"{PING}\n<tool_response>\npong\n</tool_response>\nIt is up. {PING}", **made("ping")),
    case("mistral", "[TOOL_CALLS]ping[ARGS]{}[TOOL_RESULTS]pong[/TOOL_RESULTS]It is up.", **made("ping")),
    case("hermes", '<tool_response>{"ok": true}</tool_response> It is up.', error="malformed_call"),
    case("hermes", "I got: <tool_response> it is up </tool_response>", error="malformed_call"),
    case("hermes", "<tool_response>\npong\n</tool_response> Or not.</think>Shall I?", text="Shall I?", calls=[]),
    case("hermes", f"I might send <tool_call> or {PING}</think>No.", text="No.", calls=[]),
    case(
        "hermes",
        '<tool_call>{"name": "create_task", "arguments": {"title": "\\"</tool_call></think>"}}</tool_call>',
        **made("create_task", title='"</tool_call></think>'),
    ),
    case(
        "hermes",
        '<tool_call>{"name": "get_task", "arguments": "{\\"task_id\\": \\"T-1\\"}"}</tool_call>',
        **made("get_task", task_id="T-1"),
    ),
    case("hermes", '<tool_call>{"name": "list_tasks", "limit": 1}</tool_call>', error="malformed_call"),
    case("hermes", f"{PING}<tool_call>ping()</tool_call>", error="malformed_call"),
    case("hermes", PING[:-3], error="truncated"),
    case("qwen_xml", xml("create_task", title="a </parameter> b"), **made("create_task", title="a </parameter> b")),
    case(
        "qwen_xml",
        xml("list_tasks", done="True", due="None", query="null"),
        **made("list_tasks", done=True, due=None, query="null"),
    ),
    case("qwen_xml", xml("list_tasks", query="a", limit=1).replace("</parameter>\n", "", 1), error="malformed_call"),
    case(
        "mistral", '[TOOL_CALLS]get_task[CALL_ID]a1B2c3D4e[ARGS]{"task_id": "T-1"}', **made("get_task", task_id="T-1")
    ),
    case("mistral", '[TOOL_CALLS]get_task{"task_id": "T-1"}', **made("get_task", task_id="T-1")),
    case("mistral", '[TOOL_CALLS][{"name": "ping"}, {"name": "get_ta', error="truncated"),
    case("mistral", "[TOOL_CALLS]get_ta", error="truncated"),
    case("llama_json", '<think>Hm.</think> {"name": "ping", "parameters": {}}<|eom_id|>', **made("ping")),
    case("llama_json", '{"name": "get_task", "parameters": {"task_id": "T-', error="truncated"),
    case("llama_json", "<|python_tag|>print(1)", error="malformed_call"),
]


def read(chunks, tool_format="auto"):
    reader = ChunkReader(TextReader(tool_format, SCHEMAS, None))
    try:
        events = [event for each in chunks for event in reader.feed(each)]
        events += reader.close()
    except ModelError as error:
        return {"error": error.code}
    output = reader.output()
    shown = "".join(event.text for event in events if isinstance(event, TextDelta))
    assert shown.encode("utf-16", "surrogatepass") == output.text.encode("utf-16")
    if output.fault:
        return {"error": output.fault.code}
    if any(errors(compile_schema(SCHEMAS[call.name]), call.arguments) for call in output.calls):
        return {"error": "invalid_arguments"}
    return {"text": output.text.strip(), "calls": [{"name": c.name, "arguments": c.arguments} for c in output.calls]}


def read_text(pieces, tool_format):
    return read(
        [*(chunk(content=piece) for piece in pieces), chunk("stop")],
        tool_format.removesuffix("_list").removesuffix("_args"),
    )


def cut(text, places):
    ends = sorted({0, len(text), *(place % (len(text) + 1) for place in places)})
    return [text[start:end] for start, end in pairwise(ends)]


@pytest.mark.parametrize("case", STREAMS, ids=lambda case: case["name"])
def test_streams(case):
    assert read(case["chunks"]) == case["expect"]


@pytest.mark.parametrize("case", TEXTS, ids=lambda case: case["name"])
def test_text_calls_whole_by_character_and_cut_anywhere(case):
    text = case["text"]
    for pieces in ([text], list(text), *(cut(text, [place]) for place in range(len(text)))):
        assert read_text(pieces, case["format"]) == case["expect"]
    assert case["format"] == "native" or read_text([text], "auto") == case["expect"]


@settings(max_examples=150)
@given(st.lists(st.sampled_from(TEXTS), min_size=1, max_size=3), st.lists(st.integers(0, 999)), st.integers(0, 999))
def test_any_text_reads_the_same_however_it_is_cut(cases, places, length):
    text = "".join(case["text"] for case in cases)[: length or None]
    assert read_text(cut(text, places), "auto") == read_text([text], "auto")


@settings(max_examples=150)
@given(st.sampled_from(STREAMS), st.lists(st.integers(0, 99), max_size=5))
def test_a_stream_reads_the_same_with_its_arguments_and_content_cut_finer(case, places):
    def finer(each):
        delta = (each["choices"] or [{}])[0].get("delta", {})
        [first, *others] = delta.get("tool_calls") or [{}]
        if isinstance(delta.get("content"), str) and not first:
            return [chunk(content=piece) for piece in cut(delta["content"], places)] or [each]
        if others or not first.get("function", {}).get("arguments") or each["choices"][0]["finish_reason"]:
            return [each]
        head, *rest = cut(first["function"]["arguments"], places)
        index = {key: first[key] for key in first.keys() & {"index"}}
        fragments = [first | {"function": first["function"] | {"arguments": head}}]
        return [chunk(tool_calls=[f]) for f in fragments + [index | {"function": {"arguments": p}} for p in rest]]

    assert read([piece for each in case["chunks"] for piece in finer(each)]) == case["expect"]


def fragment(arguments, name=None, **more):
    return chunk(tool_calls=[{"function": {"arguments": arguments} | ({"name": name} if name else {}), **more}])


T1, T2 = '{"task_id": "T-1"}', '{"task_id": "T-2"}'


@pytest.mark.parametrize(
    ("fragments", "ids"),
    [
        ([fragment(T1[:5], "get_task", id="a", index=0), fragment(T1[5:], "get_task", id="a", index=0)], ["T-1"]),
        ([fragment(T1, "get_task", id="a", index=0), fragment(T1, "get_task", id="a", index=0)], ["T-1"]),
        ([fragment(T1, "get_task", id="a", index=0), fragment("", "get_task", id="a", index=0)], ["T-1"]),
        ([fragment("{}", "get_task", id="a", index=0), fragment(T1, "get_task", id="a", index=0)], ["T-1"]),
        ([fragment(T1, "get_task", id="a", index=0), fragment(T2, "get_task", id="a", index=0)], ["T-1", "T-2"]),
        ([fragment(T1, "get_task", id="a", index=0), fragment(T1, "get_task", id="b", index=1)], ["T-1", "T-1"]),
        ([fragment("", "get_", id="a", index=0), fragment(T1, "task", index=0)], ["T-1"]),
        ([fragment(T1, "get_task", id="a", index=0), fragment(T1, "get_task", index=0)], ["T-1"]),
        ([fragment("{}", "get_task", id="a", index=0), fragment(T1, "get_task", id="", index=0)], ["T-1"]),
        ([fragment("", "get_task", id="a"), fragment(T1, index=0)], ["T-1"]),
        ([fragment(json.loads(T1), "get_task", index=5)], ["T-1"]),
        ([fragment('{"task_id": "\ud83d', "get_task"), fragment('\ude00"}')], ["\U0001f600"]),
        ([fragment(T1, "get_task", id="a", index=0), fragment(T2, index=0)], None),
        ([fragment(T1[:-1], "get_task")], None),
        ([fragment("[1]", "get_task")], None),
    ],
)
def test_other_habits_of_providers(fragments, ids):
    found = read([*fragments, chunk("stop")])
    assert ([call["arguments"]["task_id"] for call in found["calls"]] if "calls" in found else None) == ids


def test_text_is_released_as_soon_as_it_cannot_be_markup():
    reader = TextReader("hermes", SCHEMAS, thinks_first=False)
    assert [reader.feed(piece)[0] for piece in ("Hi <to", "p> <tool_", "call>{")] == ["Hi ", "<top> ", ""]
    assert TextReader("qwen_xml", SCHEMAS, thinks_first=True).feed("Hm.</think>Hi") == ("Hi", "Hm.")


@pytest.mark.parametrize(
    ("reason", "error"), [("MAX_TOKENS", "truncated"), ("odd", "truncated"), ("abort", "provider_error")]
)
def test_a_call_runs_only_after_a_finish_that_is_known_to_be_whole(reason, error):
    assert read([fragment("", "ping"), chunk(reason)]) == {"error": error}


def test_a_draft_is_void_even_where_its_text_has_already_gone_out():
    reader = TextReader("hermes", SCHEMAS, thinks_first=None, holds=False)
    assert reader.feed(f"Maybe {PING}")[0] == "Maybe "
    reader.feed(" or" * 100)
    assert len(reader.calls) == 1
    reader.feed(" no.</think>Sure?")
    assert reader.calls == []
