import os
import shutil
import uuid
from contextlib import ExitStack, closing

import pytest
from hypothesis import HealthCheck, settings

from counterfoil.home import Home
from counterfoil.storage.database import Database
from counterfoil.storage.engine import create_engine
from counterfoil.storage.migrate import migrate

from tests.support.gateway import Gateway, bare, eventually
from tests.support.postgres import Postgres, find_programs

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


def pytest_addoption(parser):
    parser.addoption("--database", choices=["sqlite", "postgresql"], default="sqlite", help="What gateways store in.")


def pytest_collection_modifyitems(config, items):
    if config.option.database == "postgresql":
        items[:] = [item for item in items if not item.get_closest_marker("sqlite")]


@pytest.fixture(scope="session")
def anyio_backend():
    return "asyncio"


@pytest.fixture(scope="session")
def postgres():
    """Shared. A test that stops it must start it again."""
    if not find_programs():
        pytest.skip("PostgreSQL's server is not installed")
    with closing(Postgres()) as server:
        yield server


@pytest.fixture(scope="session")
def new_home(request, tmp_path_factory):
    """Makes a home whose database, of the kind under test, is migrated and empty. Copying one saves a second."""
    server = request.getfixturevalue("postgres") if request.config.option.database == "postgresql" else None
    empty = Home(tmp_path_factory.mktemp("empty"), server and server.new_database())
    empty.create()
    migrate(engine := create_engine(empty))
    engine.dispose()

    def make(path):
        return Home(shutil.copytree(empty.path, path), server and server.new_database(like=empty.database_url))

    return make


@pytest.fixture
def home(new_home, tmp_path):
    return new_home(tmp_path / "home")


@pytest.fixture
def database(home):
    with closing(Database(home)) as opened:
        yield opened


@pytest.fixture(scope="module")
def gateway_class():
    """The installed command, as a process. tests/integration overrides this."""
    return Gateway


def _starter(gateway_class, factory, new_home):
    with ExitStack() as stack:

        def start(config=None, *options, files=None, database_url=None, **how):
            folder = factory.mktemp("gateway")
            if config is not None and not database_url:  # a start with no config makes its own, on SQLite
                database_url = new_home(folder / "home").database_url
            gateway = gateway_class(folder, config, options, files or {}, database_url=database_url)
            stack.callback(gateway.close)
            return gateway.start(**how)

        yield start


@pytest.fixture
def serve(gateway_class, tmp_path_factory, new_home):
    """Starts a real gateway on a config, for one test."""
    yield from _starter(gateway_class, tmp_path_factory, new_home)


@pytest.fixture(scope="module")
def serve_shared(gateway_class, tmp_path_factory, new_home):
    """The same, for all the tests of a file."""
    yield from _starter(gateway_class, tmp_path_factory, new_home)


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
