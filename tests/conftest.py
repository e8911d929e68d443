import os
from contextlib import ExitStack

import pytest
from hypothesis import HealthCheck, settings

from tests.support.gateway import Gateway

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


@pytest.fixture(scope="session")
def anyio_backend():
    return "asyncio"


def _starter(factory):
    with ExitStack() as stack:

        def start(config=None, *options, files=None, **how):
            gateway = Gateway(factory.mktemp("gateway"), config, options, files or {})
            stack.callback(gateway.close)
            return gateway.start(**how)

        yield start


@pytest.fixture
def serve(tmp_path_factory):
    """Starts a real gateway process on a config, for one test."""
    yield from _starter(tmp_path_factory)


@pytest.fixture(scope="module")
def serve_shared(tmp_path_factory):
    """The same, for all the tests of a file."""
    yield from _starter(tmp_path_factory)
