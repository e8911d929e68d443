import pytest

from tests.support.in_process import InProcessGateway, forget_secrets


@pytest.fixture(scope="module")
def gateway_class():
    """Here, `serve` and `serve_shared` run the gateway in this process."""
    yield InProcessGateway
    forget_secrets()
