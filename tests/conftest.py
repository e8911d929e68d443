import os
import shutil
import uuid
from contextlib import ExitStack

import pytest
from hypothesis import HealthCheck, settings

from counterfoil.home import Home
from counterfoil.storage.database import Database

from tests.support.gateway import Gateway, bare, eventually

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=[HealthCheck.too_slow]
)
settings.load_profile("seeded")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if report.skipped and os.environ.get("CI"):
        report.outcome, report.longrepr = "failed", f"A test may not skip in CI: {report.longrepr}"
    return report


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """A gateway takes seconds to start, so a test that needs its own is slow."""
    for item in items:
        if "serve" in item.fixturenames and not item.get_closest_marker("first_steps"):
            item.add_marker("slow")


@pytest.fixture(scope="session")
def anyio_backend():
    return "asyncio"


@pytest.fixture(scope="session")
def empty_database(tmp_path_factory):
    home = Home(tmp_path_factory.mktemp("empty"))
    Database(home).close()
    return home.database


def _starter(factory, empty_database):
    with ExitStack() as stack:

        def start(config=None, *options, files=None, **how):
            gateway = Gateway(factory.mktemp("gateway"), config, options, files or {})
            stack.callback(gateway.close)
            if config is not None:  # saves a second; a start with no config makes its own
                gateway.home.mkdir()
                shutil.copy(empty_database, gateway.home)
            return gateway.start(**how)

        yield start


@pytest.fixture
def serve(tmp_path_factory, empty_database):
    """Starts a real gateway process on a config, for one test."""
    yield from _starter(tmp_path_factory, empty_database)


@pytest.fixture(scope="module")
def tasks_gateway(serve_shared):
    return serve_shared(bare("bare", "--tasks"))


@pytest.fixture
def tasks(tasks_gateway):
    """A file's shared gateway over a source with tasks, as a new client, with an empty log and no overrides."""
    gateway = tasks_gateway
    eventually(lambda: gateway.source("bare")["state"] == "up")
    for path in (*gateway.folder.glob("*.deleted"), *gateway.folder.glob("bare.log"), *gateway.folder.glob("go")):
        path.unlink()
    gateway.client_id = f"agent-{uuid.uuid4().hex[:8]}"
    gateway.token = gateway.new_token("mcp", gateway.client_id)
    yield gateway
    for tool in gateway.get("/tools")["items"]:
        if tool["overridden"]:
            gateway.ok("DELETE", f"/tools/{tool['name']}/overrides")


@pytest.fixture(scope="module")
def serve_shared(tmp_path_factory, empty_database):
    """The same, for all the tests of a file."""
    yield from _starter(tmp_path_factory, empty_database)
