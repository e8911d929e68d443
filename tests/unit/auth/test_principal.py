"""Which tools a token may pass on to another."""

import pytest

from counterfoil.auth.principal import Principal


@pytest.mark.parametrize(
    ("own", "wanted", "covered"),
    [("git_*", "git_a*", True), ("git_*", "git_add", True), ("git_*", "g*", False), ("git_?", "git_*", False)],
)
def test_a_glob_is_covered_only_where_that_is_certain(own, wanted, covered):
    assert Principal("a", frozenset(), (own,)).covers(wanted) is covered
