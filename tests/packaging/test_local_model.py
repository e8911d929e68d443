"""The extra `local`, installed into a fresh environment, with a small real model."""

from tests.support.chat import function, user
from tests.support.gateway import ROOT, Gateway
from tests.support.installing import install

MODEL = '[model]\nlocal = "HuggingFaceTB/SmolLM2-135M-Instruct"\n'


def test_a_local_model_sees_tools_or_says_that_it_cannot(tmp_path):
    def ask(**fields):
        body = {"messages": [user("Count: one, two,")], "max_tokens": 24, "temperature": 0} | fields
        return gateway.request("POST", "/v1/chat/completions", body, gateway.token).json()

    programs = install(tmp_path / "env", "torch==2.13.0", f"{ROOT}[local]")
    gateway = Gateway(tmp_path, MODEL, program=programs / "counterfoil")
    tools = [function("get_task", "Gets a task.", task_id={"type": "string"})]
    try:
        gateway.start().http.timeout = 300
        plain = ask(max_tokens=6)
        text = plain["choices"][0]["message"]["content"]
        assert (plain["choices"][0]["finish_reason"], plain["usage"]["completion_tokens"]) == ("length", 6)
        assert ask(stop=text[-4:])["choices"][0]["message"]["content"] == text[: text.index(text[-4:])]
        assert ask(tools=tools)["error"]["code"] == "template_ignores_tools"
        assert ask(messages=[user("a " * 9000)])["error"]["code"] == "context_length_exceeded"

        gateway.config.write_text(f'{MODEL}chat_template = "{ROOT / "examples/chatml_tools.jinja"}"')
        gateway.ok("POST", "/sources/reload")
        assert ask(tools=tools, max_tokens=1)["usage"]["prompt_tokens"] > ask()["usage"]["prompt_tokens"] + 40
        choice = {"type": "function", "function": {"name": "get_task"}}
        forced = ask(messages=[user("Get task T-1.")], tools=tools, tool_choice=choice, max_tokens=40)
        assert forced["choices"][0]["message"]["tool_calls"][0]["function"]["name"] == "get_task"
    finally:
        gateway.close()
