"""FastMCP's proxy at its fastest, run in its own environment. Usage: fastmcp_proxy.py PORT COMMAND..."""

import sys

import uvicorn
import uvloop
from fastmcp import Client
from fastmcp.client.transports import StdioTransport
from fastmcp.server import create_proxy


async def main(port: str, command: str, *arguments: str) -> None:
    async with Client(StdioTransport(command, list(arguments))) as client:
        app = create_proxy(client, dereference_schemas=False).http_app(stateless_http=True, json_response=True)
        config = uvicorn.Config(app, port=int(port), http="httptools", log_level="warning", timeout_keep_alive=600)
        await uvicorn.Server(config).serve()


if __name__ == "__main__":
    uvloop.run(main(*sys.argv[1:]))
