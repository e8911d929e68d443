"""Which of a source's listed tools, prompts and resources are served."""

import pytest

from tests.support.gateway import program_source

STYLES = ["follows", "restarts", "rejects", "crashes", "repeats"]


@pytest.fixture(scope="module")
def gateway(serve_shared):
    sources = (program_source(style, "paging_source.py", style, extra=f'prefix = "{style}_"') for style in STYLES)
    return serve_shared("".join(sources))


def listed(gateway, kind, source):
    items = gateway.rpc(f"{kind}/list").json()["result"][kind]
    return [item["name"].removeprefix(f"{source}_") for item in items if item["name"].startswith(source)]


@pytest.mark.parametrize("kind", ["tools", "prompts"])
def test_an_empty_cursor_is_followed(gateway, kind):
    assert listed(gateway, kind, "follows") == ["first", "second", "third"]


@pytest.mark.parametrize("kind", ["tools", "prompts"])
@pytest.mark.parametrize("style", STYLES[1:])
def test_an_empty_cursor_that_was_meant_as_the_end_loses_nothing(gateway, kind, style):
    assert listed(gateway, kind, style) == ["first"]
    assert bool(gateway.source(style)["last_error"]) == (style == "crashes")


def test_a_tool_that_runs_only_as_a_task_is_not_served(gateway):
    assert "follows_task" not in gateway.tool_names()
    assert "Source follows: skipped the tool 'task', which runs only as an MCP task." in gateway.log
    assert "execution" not in gateway.get("/tools/follows_first")["source_definition"]
