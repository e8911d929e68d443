import codecs
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic_core import from_json

from counterfoil.util import jsontext

awkward = st.lists(st.sampled_from(["\ud800", "\udc00", "\\", "ud800", "\U0001f600", "é", "\0", '"', "a"])).map("".join)


@given(awkward)
def test_a_clients_json_is_refused_exactly_where_the_sdks_parser_would_fail(text):
    wire = json.dumps({text: text}).encode()
    try:
        expected = from_json(wire)
    except ValueError:
        with pytest.raises(ValueError, match="lone surrogate"):
            jsontext.loads_input(wire)
    else:
        assert jsontext.loads_input(wire) == jsontext.loads_input(codecs.BOM_UTF8 + wire) == expected


@given(awkward)
def test_scrubbing_the_wire_replaces_lone_surrogates_and_nothing_else(text):
    wire = json.dumps(text).encode()
    assert from_json(jsontext.scrub_wire(wire)) == jsontext.scrub(json.loads(wire))


@pytest.mark.parametrize("text", ["NaN", "1e999", "[" * 101 + "]" * 101, "[" * 100_000], ids=range(4))
def test_what_is_not_standard_json_is_refused(text):
    with pytest.raises(ValueError, match=r"not a JSON value|too large|nested"):
        jsontext.loads(text)
