import pytest
import rfc8785
from hypothesis import given
from hypothesis import strategies as st

from counterfoil.receipts.digest import canonical

scalars = (
    st.none() | st.booleans() | st.integers(1 - 2**53, 2**53 - 1) | st.floats(allow_nan=False, allow_infinity=False)
)
values = st.recursive(
    scalars | st.text(), lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner), max_leaves=12
)


@given(values)
def test_it_agrees_with_the_reference_implementation(value):
    assert canonical(value) == rfc8785.dumps(value)


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ({"\uffff": 1, "\U0001f600": 2}, '{"\U0001f600":2,"\uffff":1}'),
        ([2**53 + 1, -(10**30)], "[9007199254740993,-1000000000000000000000000000000]"),
        ({"\ud800": "a\udfff\0"}, r'{"\ud800":"a\udfff\u0000"}'),
        (float("nan"), "null"),
    ],
)
def test_the_edges(value, expected):
    assert canonical(value) == expected.encode()
