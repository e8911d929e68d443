from collections import OrderedDict

import pytest
import rfc8785
from hypothesis import given, settings
from hypothesis import strategies as st
from markupsafe import Markup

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
        ({2: 1, 10: 2, "a": 3}, '{"10":2,"2":1,"a":3}'),
        (OrderedDict(b=1, a=(Markup("<"),)), '{"a":["<"],"b":1}'),
        (OrderedDict(b=1, a=2), '{"a":2,"b":1}'),
    ],
)
def test_the_edges(value, expected):
    assert canonical(value) == expected.encode()


# Random text seldom hits what the quick encoder must notice, or what only looks like it.
awkward_text = st.text('\uffff\ue000\U0001f600\x7f\u2028"\\\n.0,]}e+-1a', max_size=4)
awkward_numbers = st.builds(lambda digits, power: digits * 10.0**power, st.integers(-99, 99), st.integers(-9, 23))
awkward = st.recursive(
    awkward_text | awkward_numbers | st.just(-0.0),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(awkward_text, inner, max_size=3),
    max_leaves=4,
)


@settings(max_examples=500)
@given(awkward)
def test_it_agrees_where_the_quick_encoder_does_not(value):
    assert canonical(value) == rfc8785.dumps(value)
