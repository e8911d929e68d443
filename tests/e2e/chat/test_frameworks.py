"""The OpenAI Agents SDK and pydantic-ai."""

from contextlib import closing

import agents
import anthropic
import openai
import pydantic_ai
import pytest
from agents.extensions.handoff_filters import remove_all_tools
from pydantic import BaseModel
from pydantic_ai.models.anthropic import AnthropicModel
from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
from pydantic_ai.providers.anthropic import AnthropicProvider
from pydantic_ai.providers.openai import OpenAIProvider

from tests.support.chat import Chat, chat_config
from tests.support.model import ScriptedModel, call, calls

pytestmark = pytest.mark.anyio

REMOVE = calls(call("remove_file", path="a.txt"))
CLAIM = "I removed a.txt."
REPORT = '{"removed": true, "note": ""}'


class Report(BaseModel):
    removed: bool
    note: str


class Outcome(BaseModel):
    success: bool


@pytest.fixture(scope="module")
def model():
    with closing(ScriptedModel()) as model:
        yield model


@pytest.fixture(scope="module")
def tasks_gateway(serve_shared, model):
    return serve_shared(chat_config(model))


@pytest.fixture
def chat(tasks, model):
    return Chat(tasks, model)


@pytest.fixture(params=[False, True], ids=["whole", "streamed"])
def streams(request):
    return request.param


@pytest.fixture
def removed():
    return []


@pytest.fixture
def remove_file(removed):
    def remove_file(path: str) -> str:
        """Removes a file."""
        removed.append(path)
        return "ok"

    return remove_file


@pytest.fixture
async def openai_client(chat):
    async with openai.AsyncOpenAI(base_url=f"{chat.gateway.url}/v1", api_key=chat.token) as client:
        yield client


@pytest.fixture
async def anthropic_client(chat):
    """One that is left open closes itself when it is collected, in the middle of some later test."""
    async with anthropic.AsyncAnthropic(base_url=chat.gateway.url, api_key=chat.token) as client:
        yield client


@pytest.fixture
def run_agent(openai_client, streams):
    config = agents.RunConfig(model_provider=agents.OpenAIProvider(openai_client=openai_client), tracing_disabled=True)

    async def run(agent, given, **options):
        if not streams:
            return await agents.Runner.run(agent, given, run_config=config, **options)
        result = agents.Runner.run_streamed(agent, given, run_config=config, **options)
        async for _ in result.stream_events():
            pass
        return result

    return run


def statuses(chat):
    runs = chat.gateway.get("/runs", client=chat.gateway.client_id)["items"]
    return [run["verdict"]["status"] for run in reversed(runs)]


@pytest.mark.parametrize(("output_type", "claim"), [(None, CLAIM), (Report, REPORT)], ids=["text", "output_type"])
async def test_the_agents_sdk(chat, model, run_agent, remove_file, removed, output_type, claim):
    agent = agents.Agent("Files", tools=[agents.function_tool(remove_file)], output_type=output_type)
    model.will(claim, claim)
    with pytest.raises(openai.APIError) as stopped:
        await run_agent(agent, "Remove a.txt.")
    assert (stopped.value.code, len(model.requests)) == ("unbacked_claim", 2)

    model.will(claim, REMOVE, claim, claim, claim)
    first = await run_agent(agent, "Remove a.txt.")
    second = await run_agent(agent, [*first.to_input_list(), {"role": "user", "content": "Did you?"}])
    third = await run_agent(agent, "Are you sure?", previous_response_id=second.last_response_id)
    expected = Report(removed=True, note="") if output_type else CLAIM
    assert [first.final_output, second.final_output, third.final_output] == [expected] * 3
    assert (removed, statuses(chat)) == (["a.txt"], ["failed", "verified", "no_action", "no_action"])


async def test_the_agents_sdk_with_a_handoff(chat, model, run_agent, remove_file, removed):
    writer = agents.Agent("Writer")
    agent = agents.Agent("Files", tools=[agents.function_tool(remove_file)], handoffs=[writer])
    handoff = calls(call("transfer_to_writer"))
    model.will(handoff, CLAIM, CLAIM)
    with pytest.raises(openai.APIError) as stopped:
        await run_agent(agent, "Remove a.txt.")
    assert (stopped.value.code, model.requests[-1].get("tools", [])) == ("unbacked_claim", [])

    model.will(REMOVE, handoff, CLAIM, "Yes, I removed a.txt.")
    first = await run_agent(agent, "Remove a.txt.")
    second = await run_agent(agent, [*first.to_input_list(), {"role": "user", "content": "Did you?"}])
    assert (first.final_output, first.last_agent, second.final_output) == (CLAIM, writer, "Yes, I removed a.txt.")
    assert (removed, statuses(chat)) == (["a.txt"], ["failed", "verified", "no_action"])


@pytest.mark.parametrize("streams", [False])
@pytest.mark.parametrize("kind", [agents.OpenAIResponsesModel, agents.OpenAIChatCompletionsModel])
@pytest.mark.parametrize(
    "options", [{"nest_handoff_history": True}, {"input_filter": remove_all_tools}], ids=["nested", "filtered"]
)
async def test_a_handoff_that_rewrites_the_history(
    chat, model, openai_client, run_agent, remove_file, removed, kind, options
):
    scripted = kind("scripted", openai_client)
    tools = [agents.function_tool(remove_file)]
    writer = agents.Agent("Writer", model=scripted)
    agent = agents.Agent("Files", model=scripted, tools=tools, handoffs=[agents.handoff(writer, **options)])
    handoff = calls(call("transfer_to_writer"), text="One moment.")
    model.will(handoff, CLAIM, CLAIM)
    with pytest.raises(openai.APIError, match="no successful call backs"):
        await run_agent(agent, "Remove a.txt.")

    writer.tools = tools
    both = "I removed a.txt and b.txt."
    model.will(REMOVE, handoff, calls(call("remove_file", path="b.txt")), both, both)
    first = await run_agent(agent, "Remove a.txt\nand b.txt.")
    second = await run_agent(writer, [*first.to_input_list(), {"role": "user", "content": "Did you?"}])
    assert (first.final_output, second.final_output, removed) == (both, both, ["a.txt", "b.txt"])
    assert statuses(chat) == ["failed", "verified", "no_action"]

    model.will(both, both)  # The same words in a new conversation get no credit for those calls.
    with pytest.raises(openai.APIError, match="no successful call backs"):
        await run_agent(writer, "Remove a.txt\nand b.txt.")


@pytest.mark.parametrize("streams", [False])
async def test_the_agents_sdk_with_a_session(chat, model, run_agent, remove_file, removed):
    agent = agents.Agent("Files", tools=[agents.function_tool(remove_file)])
    with closing(agents.SQLiteSession("one")) as session:
        model.will(CLAIM, REMOVE, CLAIM, CLAIM)
        for prompt in ("Remove a.txt.", "Did you?"):
            assert (await run_agent(agent, prompt, session=session)).final_output == CLAIM
    assert (removed, statuses(chat)) == (["a.txt"], ["verified", "no_action"])


@pytest.mark.parametrize("mode", [pydantic_ai.NativeOutput, pydantic_ai.PromptedOutput])
async def test_pydantic_ai_with_an_output_that_is_text(chat, model, openai_client, remove_file, removed, mode):
    scripted = OpenAIResponsesModel(
        "scripted", provider=OpenAIProvider(openai_client=openai_client), profile={"supports_json_schema_output": True}
    )
    agent = pydantic_ai.Agent(scripted, tools=[remove_file], output_type=mode([Outcome, Report]))
    claim = '{"result": {"kind": "Outcome", "data": {"success": true}}}'
    model.will(claim, claim, REMOVE, claim)
    with pytest.raises(Exception, match="no successful call backs"):
        await agent.run("Remove a.txt.")
    assert ((await agent.run("Remove a.txt.")).output, removed) == (Outcome(success=True), ["a.txt"])


@pytest.mark.parametrize("kind", [OpenAIChatModel, OpenAIResponsesModel, AnthropicModel])
async def test_pydantic_ai_with_an_output_type(
    chat, model, openai_client, anthropic_client, streams, remove_file, removed, kind
):
    provider = OpenAIProvider(openai_client=openai_client)
    if kind is AnthropicModel:
        provider = AnthropicProvider(anthropic_client=anthropic_client)
    agent = pydantic_ai.Agent(kind("scripted", provider=provider), tools=[remove_file], output_type=Report)

    async def ignore(_, events):
        async for _ in events:
            pass

    def run(prompt, **options):
        return agent.run(prompt, event_stream_handler=ignore if streams else None, **options)

    claim = calls(call("final_result", removed=True, note=""))
    model.will(claim, claim)
    with pytest.raises(Exception, match="no successful call backs"):
        await run("Remove a.txt.")
    assert len(model.requests) == 2

    early = calls(call("remove_file", path="a.txt"), call("final_result", removed=True, note=""))
    model.will(claim, early, REMOVE, claim, calls(call("final_result", removed=True, note=CLAIM)))
    first = await run("Remove a.txt.")
    second = await run("Did you?", message_history=first.all_messages())
    assert (first.output, second.output) == (Report(removed=True, note=""), Report(removed=True, note=CLAIM))
    assert (removed, statuses(chat)) == (["a.txt"], ["failed", "verified", "no_action"])
