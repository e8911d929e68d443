"""The settings of an outside identity provider."""

import pytest

from counterfoil.config.model import Config
from counterfoil.errors import Problem


@pytest.mark.parametrize(
    ("change", "fault"),
    [
        ({"issuer": "http://id.example"}, "https://"),
        ({"scopes": {"a": {"b": "mpc"}}}, "no scope"),
        ({"advertised_scopes": {"api://app/use openid": "mcp"}}, "not one scope"),
        ({"advertised_scopes": {"api://app/use": "mpc"}}, "no scope"),
    ],
)
def test_an_unsafe_or_misspelt_provider_is_a_config_error(change, fault):
    identity = {"issuer": "https://id.example", "audience": "counterfoil", "scopes": {"scope": {"mcp": "mcp"}}}
    with pytest.raises(Problem, match=fault):
        Config.parse({"identity": identity | change}, "invalid_config")
