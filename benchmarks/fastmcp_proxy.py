"""FastMCP at its fastest, run in its own environment.

Usage: fastmcp_proxy.py PORT command COMMAND... | PORT url URL | PORT openapi URL
"""

import sys

import httpx2
import uvicorn
import uvloop
from fastmcp import Client, FastMCP
from fastmcp.client.transports import StdioTransport, StreamableHttpTransport
from fastmcp.server import create_proxy


def http_client(**options: object) -> httpx2.AsyncClient:
    """It keeps a connection open for each caller. By default it would keep 20."""
    return httpx2.AsyncClient(limits=httpx2.Limits(max_connections=None, max_keepalive_connections=None), **options)


async def serve(server: FastMCP, port: str) -> None:
    app = server.http_app(stateless_http=True, json_response=True)
    config = uvicorn.Config(app, port=int(port), http="httptools", log_level="warning", timeout_keep_alive=600)
    await uvicorn.Server(config).serve()


async def main(port: str, kind: str, target: str, *arguments: str) -> None:
    if kind == "openapi":
        document = httpx2.get(target).json()
        api = http_client(base_url=document["servers"][0]["url"])
        settings = {"validate_output": False, "forward_client_headers": False, "dereference_schemas": False}
        await serve(FastMCP.from_openapi(document, api, **settings), port)
        return
    if kind == "url":
        transport = StreamableHttpTransport(target, httpx_client_factory=http_client)
    else:
        transport = StdioTransport(target, list(arguments))
    async with Client(transport) as client:
        await serve(create_proxy(client, dereference_schemas=False), port)


if __name__ == "__main__":
    uvloop.run(main(*sys.argv[1:]))
