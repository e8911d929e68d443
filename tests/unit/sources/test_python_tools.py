"""The `tool` decorator."""

import pytest

import counterfoil


def test_a_mistyped_policy_on_a_decorator_fails_at_once():
    with pytest.raises(TypeError, match="Did you mean 'require_receipt'"):
        counterfoil.tool(require_reciept=True)(lambda: None)
