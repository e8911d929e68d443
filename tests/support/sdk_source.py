"""An MCP server on the SDK. Usage: sdk_source.py [PORT]. Without a port it speaks stdio.

With one, it serves /mcp (either protocol), /old (the old one only), /sse, /locked (needs a token) and /cut.
"""

import sys
from contextlib import asynccontextmanager

import uvicorn
from mcp import types
from mcp.server import MCPServer
from mcp.server.mcpserver import Context
from starlette.applications import Starlette
from starlette.responses import Response
from starlette.routing import Mount

server = MCPServer("sdk-source", log_level="ERROR")
NO_FIELDS = {"type": "object", "properties": {}}


@server.tool()
async def count(to: int, context: Context) -> str:
    for step in range(to):
        await context.report_progress(step, to)
    return "counted"


@server.tool()
def big(size: int) -> str:
    return "x" * size


@server.tool()
def headers(context: Context) -> dict[str, str]:
    return dict(context.request_context.request.headers)


@server.tool()
async def grow(name: str, context: Context) -> str:
    server.add_tool(lambda: "new", name=name)
    await context.notify_tools_changed()
    await context.session.send_tool_list_changed()
    return "grown"


@server.tool()
async def ask_old(context: Context) -> str:
    return (await context.session.elicit_form("Well?", NO_FIELDS, related_request_id=context.request_id)).action


@server.tool()
def ask_new(context: Context) -> str | types.InputRequiredResult:
    if context.input_responses:
        return context.input_responses["it"].action
    asked = types.ElicitRequest(params=types.ElicitRequestFormParams(message="Well?", requested_schema=NO_FIELDS))
    return types.InputRequiredResult(input_requests={"it": asked})


def http_app():
    streamable, sse = server.streamable_http_app(), server.sse_app()

    async def route(scope, receive, send):
        given, path = dict(scope["headers"]), scope["path"]
        if path == "/locked" and given.get(b"authorization") != b"Bearer source-secret":
            return await Response(status_code=401)(scope, receive, send)
        if path == "/cut" and scope["method"] == "GET":
            return await Response(status_code=401)(scope, receive, send)
        if path == "/cut" and given.get(b"mcp-method") == b"tools/call":  # a resumable answer that never resumes
            return await Response("id: 1\nretry: 1\ndata:\n\n", media_type="text/event-stream")(scope, receive, send)
        if path == "/old" and given.get(b"mcp-protocol-version") == b"2026-07-28":
            return await Response(status_code=400)(scope, receive, send)
        if path in ("/mcp", "/old", "/locked", "/cut"):
            return await streamable(scope | {"path": "/mcp"}, receive, send)
        return await sse(scope, receive, send)

    @asynccontextmanager
    async def lifespan(_):
        async with server.session_manager.run():
            yield

    return Starlette(routes=[Mount("/", route)], lifespan=lifespan)


if sys.argv[1:]:
    uvicorn.run(http_app(), host="127.0.0.1", port=int(sys.argv[1]), log_level="error")
else:
    server.run()
