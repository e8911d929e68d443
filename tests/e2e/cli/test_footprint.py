"""A gateway loads only what its config and its callers use."""

import asyncio
import re
from contextlib import closing

from mcp import Client

from tests.support.gateway import Gateway, eventually

UNUSED_BY_THE_EXAMPLE = {
    "aiohttp",
    "alembic",
    "apprise",
    "authlib",
    "cel",
    "jinja2",
    "mcp.client.oauth",
    "opentelemetry.sdk",
    "prometheus_client",
    "psycopg",
    "rich",
    "sqlparse",
    "yaml",
    "counterfoil.chat",
    "counterfoil.runs",
    "counterfoil.search.ranking",
    "counterfoil.sources.mcp.connection",
    "counterfoil.sources.openapi",
    "counterfoil.verdicts.judge",
    "counterfoil_admin.console",
    "counterfoil_admin.operations",
}


def test_the_example_starts_and_serves_a_call_without_the_heavy_modules(tmp_path):
    def imported():
        return set(re.findall(r"import '([\w.]+)'", gateway.log))

    async def call():
        async with Client(f"{url}/mcp") as client:
            return await client.call_tool("list_tasks")

    with closing(Gateway(tmp_path, None, ["--no-auth"])) as gateway:
        gateway.launch({"PYTHONVERBOSE": "1"})
        url = re.search(r"http://[\d.:]+", gateway.banner)[0]
        eventually(lambda: gateway.http.get(f"{url}/readyz").status_code == 200)
        assert not asyncio.run(call()).is_error
        assert "counterfoil.example.tracker" in imported()
        assert not imported() & UNUSED_BY_THE_EXAMPLE

        assert gateway.http.get(f"{url}/console/signin").status_code == 200
        assert imported() >= {"counterfoil_admin.console", "jinja2"}
