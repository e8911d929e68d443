"""Everything but plain tool calls, between clients and sources of each protocol era."""

import asyncio
import json
import sys

import anyio
import pytest
from mcp import MCPError, types

from counterfoil import verify_receipt

from tests.support.gateway import code_of, eventually, id_of, program_source, receipt_of, text_of

pytestmark = [pytest.mark.anyio, pytest.mark.filterwarnings("ignore::mcp.MCPDeprecationWarning")]
ERAS = ["auto", "legacy"]
CAN_ASK = {"io.modelcontextprotocol/clientCapabilities": {"elicitation": {}}}


@pytest.fixture(scope="module")
def gateway(serve_shared):
    def source(name, protocol):
        return program_source(name, "asking_source.py", name, extra=f'prefix = "{name}_"\nprotocol = "{protocol}"')

    config = source("old", "legacy") + source("new", "auto") + source("both", "both").replace('prefix = "both_"', "")
    config += source("late", "legacy")
    return serve_shared(config + "[tools.old_ask_old]\ntimeout_seconds = 1")


def answering(name, seconds=0):
    async def answer(_, params):
        await anyio.sleep(seconds)
        return types.ElicitResult(action="accept", content={"word": f"{name} got {params.message}"})

    return answer


def rounds(gateway, question, state=None, token=None, word="yes"):
    params = {"name": "new_ask_new", "arguments": {"question": question}}
    params |= (
        {"requestState": state, "inputResponses": {"word": {"action": "accept", "content": {"word": word}}}}
        if state
        else {}
    )
    text = gateway.rpc("tools/call", params, token, CAN_ASK).text
    reply = json.loads(text if text.startswith("{") else text.rpartition("\ndata: ")[2])
    return reply.get("result") or reply["error"]


@pytest.mark.parametrize("era", ERAS)
async def test_resources_prompts_and_completion_reach_their_own_source(gateway, era):
    async with gateway.client(era) as client:
        assert [str(each.uri) for each in (await client.list_resources()).resources] == [
            f"{n}://readme" for n in ("old", "new", "both", "late")
        ]
        assert len((await client.list_resource_templates()).resource_templates) == 4
        prompts = [each.name for each in (await client.list_prompts()).prompts]
        assert prompts == ["old_review", "new_review", "review", "late_review"]
        for name in ("old", "new"):
            assert (await client.read_resource(f"{name}://tasks/7")).contents[0].text == f"{name} task 7"
            assert (await client.get_prompt(f"{name}_review", {"topic": "x"})).messages[
                0
            ].content.text == f"{name} reviews x"
            for reference in (
                types.PromptReference(name=f"{name}_review"),
                types.ResourceTemplateReference(uri=f"{name}://tasks/{{number}}"),
            ):
                assert (await client.complete(reference, {"name": "a", "value": "v"})).completion.values == [
                    f"v-{name}"
                ]
        with pytest.raises(MCPError, match="Unknown resource"):
            await client.read_resource("nowhere://x")


@pytest.mark.parametrize("source", ["old", "new"])
async def test_an_update_reaches_its_subscribers_and_nobody_else(gateway, source):
    uri, other, heard = f"{source}://readme", f"{source}://tasks/1", asyncio.Queue()

    async def hear(message):
        if isinstance(message, types.ResourceUpdatedNotification):
            heard.put_nowait(str(message.params.uri))

    async def touch(which):
        return await anyio.to_thread.run_sync(gateway.call, f"{source}_touch", {"uri": which})

    with anyio.fail_after(30):
        async with gateway.client("legacy", message_handler=hear) as old, gateway.client() as new:
            await old.subscribe_resource(uri)
            async with new.listen(resource_subscriptions=[uri, other]) as events:
                await touch(other)
                await touch(uri)
                assert [(await anext(events)).uri, (await anext(events)).uri, await heard.get()] == [other, uri, uri]
                await old.unsubscribe_resource(uri)
                await old.subscribe_resource(other)
                await touch(uri)
                await touch(other)
                assert ((await anext(events)).uri, await heard.get()) == (uri, other)
    eventually(
        lambda: gateway.call(f"{source}_touch", {"uri": uri})["structuredContent"] == {"result": []}
    )  # the source is told to stop


@pytest.mark.parametrize("source", ["old", "new"])
@pytest.mark.parametrize("era", ERAS)
async def test_each_caller_hears_its_own_log_at_its_own_level(gateway, era, source):
    async def heard_at(level):
        async def hear(params):
            heard.append(params.data)

        heard = []
        async with gateway.client(era, logging_callback=hear, log_level=level) as client:
            if era == "legacy":
                await client.set_logging_level(level)
            await client.call_tool(f"{source}_chatter", {"text": level})
        return heard

    assert [await heard_at("info"), await heard_at("debug")] == [["info warning"], ["debug debug", "debug warning"]]


async def test_calls_made_side_by_side_lose_none_of_their_clients_log(gateway):
    async def hear(params):
        heard.append(params.data)

    heard, before = [], len(gateway.received("new"))
    async with gateway.client(logging_callback=hear, log_level="warning") as client:
        calls = asyncio.gather(*(client.call_tool("new_chatter", {"text": text, "until": "go"}) for text in "abc"))
        await anyio.to_thread.run_sync(eventually, lambda: gateway.received("new")[before + 2 :])
        (gateway.folder / "go").touch()
        await calls
    assert sorted(heard) == ["a warning", "b warning", "c warning"]


@pytest.mark.parametrize(
    ("era", "tool"),
    [
        ("auto", "old_ask_old"),
        ("legacy", "old_ask_old"),
        ("auto", "new_ask_new"),
        ("legacy", "new_ask_new"),
        ("legacy", "ask_old"),
    ],
)
async def test_a_question_reaches_only_the_caller_that_it_is_for(gateway, era, tool):
    async def call(name):
        async with gateway.client(era, elicitation_callback=answering(name)) as client:
            result = await client.call_tool(tool, {"question": f"{name}'s {era}"})
        assert verify_receipt(result.meta["counterfoil/receipt"], gateway.jwks)["tool"] == tool
        return result.content[0].text

    before = len(gateway.get("/traces", tool=tool)["items"])
    assert await asyncio.gather(*map(call, "abc")) == [f"{name} got {name}'s {era}" for name in "abc"]
    assert len(gateway.get("/traces", tool=tool)["items"]) == before + 3


@pytest.mark.parametrize(
    ("era", "tool", "setting"), [("legacy", "new_ask_old", "legacy"), ("auto", "old_ask_new", "single")]
)
async def test_a_stdio_source_stays_one_process_and_the_error_names_the_setting(gateway, era, tool, setting):
    async with gateway.client(era, elicitation_callback=answering("a")) as client:
        result = await client.call_tool(tool, {"question": "q"})
    assert result.meta["counterfoil/error"]["code"] == "outcome_unknown"
    assert all(words in result.content[0].text for words in ("2025-11-25", "2026-07-28", f'protocol = "{setting}"'))
    assert "new (old protocol)" not in gateway.log


async def test_sampling_passes_and_a_persons_time_is_not_the_sources(gateway):
    async def sample(*_):
        return types.CreateMessageResult(role="assistant", model="m", content=types.TextContent(text="Hello"))

    async with gateway.client(sampling_callback=sample, elicitation_callback=answering("slow", 1.2)) as client:
        assert (await client.call_tool("old_sample_old")).content[0].text == "Hello"
        assert (await client.call_tool("old_ask_old", {"question": "q"})).content[0].text == "slow got q"


def test_state_works_once_and_only_for_its_own_request(gateway):
    lost, first = rounds(gateway, "q"), rounds(gateway, "q")
    assert [trace["status"] for trace in gateway.get("/traces", tool="new_ask_new", limit=2)["items"]].count(
        "awaiting_input"
    ) == 1
    state = first["requestState"]
    for wrong in (("q", lost["requestState"]), ("other", state), ("q", state, gateway.new_token("mcp"))):
        assert rounds(gateway, *wrong)["code"] == -32602
    second = rounds(gateway, "q", state)
    done = rounds(gateway, "q", second["requestState"], word="once")
    assert (text_of(done), rounds(gateway, "q", second["requestState"])["code"]) == ("once", -32602)
    assert [step["step"] for step in gateway.trace(done)["steps"]] == ["dispatch", *["ask", "answer"] * 2, "succeed"]
    assert [call["arguments"] for call in gateway.received("new")].count({"word": "once"}) == 1


def test_a_tool_that_is_switched_off_between_rounds_goes_no_further(gateway):
    second = rounds(gateway, "off", rounds(gateway, "off")["requestState"])
    gateway.patch("new_ask_new", enabled=False)
    stopped = rounds(gateway, "off", second["requestState"], word="too late")
    gateway.patch("new_ask_new", enabled=True)
    assert "switched off" in text_of(stopped)
    assert "too late" not in str(gateway.received("new"))


async def test_a_limited_client_gets_them_only_where_it_may_use_every_tool(gateway):
    token = gateway.grant(gateway.new_client("limited", "mcp", ["new_*", "old_touch"])).json()["access_token"]
    async with gateway.client(token=token) as client:
        assert [str(each.uri) for each in (await client.list_resources()).resources] == ["new://readme"]
        for attempt in (client.read_resource("old://readme"), client.get_prompt("old_review", {"topic": "x"})):
            with pytest.raises(MCPError, match="Unknown"):
                await attempt


async def test_a_source_with_no_tools_is_closed_to_a_limited_client(serve):
    program = "from mcp.server import MCPServer\ns = MCPServer()\ns.resource('hr://p', name='p')(lambda: '')\ns.run()"
    gateway = serve(f"[sources.hr]\ncommand = '{sys.executable}'\nargs = ['hr.py']", files={"hr.py": program})
    for name, tools, count in (("limited", ["git_log"], 0), ("unlimited", ["*"], 1)):
        token = gateway.grant(gateway.new_client(name, "mcp", tools)).json()["access_token"]
        async with gateway.client(token=token) as client:
            assert len((await client.list_resources()).resources) == count


def test_a_client_that_cannot_be_asked_is_told_so(gateway):
    result = gateway.call("new_ask_new", {"question": "q"})
    assert (result["isError"], code_of(result), bool(receipt_of(result))) == (True, None, True)
    assert "does not support elicitation" in text_of(result)


async def test_what_a_source_says_late_reaches_no_other_client(gateway):
    async def hear(params):
        heard.append(params.data)

    async def speak_late(token):
        options = {"logging_callback": hear, "log_level": "debug", "elicitation_callback": answering("it")}
        async with gateway.client(token=token, **options) as client:
            return (await client.call_tool("late_speak_late")).content[0].text

    heard = []
    gateway.call("late_keep", {"secret": "mine"})
    gateway.patch("late_sample_old", require_approval=True)
    gateway.ok("POST", f"/calls/{id_of(gateway.call('late_sample_old'))}/approve")  # still this client's own call
    assert await speak_late(gateway.token) == "it got mine"
    other = gateway.new_token("mcp", "other")
    for _ in range(2):
        assert "cannot tell which client" in await speak_late(other)
    assert heard == ["mine"]
    assert gateway.log.count("Source late: a question was refused") == 1


async def test_a_look_up_is_cancelled_and_its_source_cannot_then_speak_to_the_next_caller(gateway):
    async def hear(params):
        heard.append(params)

    heard, before = [], len(gateway.received("old"))
    async with gateway.client(logging_callback=hear, log_level="debug") as client:
        call = asyncio.create_task(client.call_tool("old_chatter", {"text": "x", "until": "never"}))
        await anyio.to_thread.run_sync(eventually, lambda: gateway.received("old")[before:])
        call.cancel()
        await anyio.to_thread.run_sync(eventually, lambda: gateway.received("old")[-1]["tool"] == "cancelled")
        await client.call_tool("old_chatter", {"text": "whose?"}, meta={"counterfoil/subject": "another"})
    assert heard == []
