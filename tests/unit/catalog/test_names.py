"""Renames, and the guards that they could lose."""

import pytest

from counterfoil.catalog.naming import lost_guards
from counterfoil.catalog.policy import Policy
from counterfoil.config.loading import load_config
from counterfoil.errors import ConfigError

from tests.support.gateway import bare


@pytest.mark.parametrize(
    ("config", "fault"),
    [
        (bare("a") + bare("b", extra='renamed_from = "a"'), "'a' is still a source"),
        (bare("b", extra='renamed_from = "a"') + bare("c", extra='renamed_from = "a"'), "from 'a' too"),
    ],
    ids=["served", "twice"],
)
def test_a_rename_cannot_take_the_names_of_a_served_source(tmp_path, config, fault):
    (tmp_path / "counterfoil.toml").write_text(config)
    with pytest.raises(ConfigError, match=fault):
        load_config(tmp_path / "counterfoil.toml")


@pytest.mark.parametrize(
    ("before", "after", "lost"),
    [
        ({"description": "Old.", "timeout_seconds": 5, "repeat": "allow"}, {}, []),
        ({"redact": ["a"], "rate_limit": "1/day"}, {"redact": ["a", "b"], "rate_limit": "2/day", "pin": True}, []),
        (
            {"fixed": {"a": [1]}, "grounded": ["a", "b"]},
            {"fixed": {"a": [2]}, "grounded": ["a"]},
            ["fixed", "grounded"],
        ),
        ({"pin": True}, {"require_receipt": False, "repeat": "allow"}, ["pin", "repeat", "require_receipt"]),
    ],
)
def test_only_less_protection_is_a_lost_guard(before, after, lost):
    assert lost_guards(Policy(**before), Policy(**after)) == lost
