import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from counterfoil.auth.tokens import new_token
from counterfoil.calls.masking import Masker
from counterfoil.util.redaction import _SECRET, Redaction, _may_have_secret_name, is_secret_name, mask_echoes

from tests.support.tools import make_tool, obj


@pytest.mark.parametrize(
    "name", ["password", "db_Password", "apiKey", "X-API-Key", "client_secret", "token", "authToken"]
)
def test_secret_names(name):
    assert is_secret_name(name)


@pytest.mark.parametrize(
    "name", ["page_token", "nextPageToken", "max_tokens", "key", "author", "secretary", "passenger"]
)
def test_names_that_only_look_secret(name):
    assert not is_secret_name(name)


def test_a_renamed_secret_is_masked_under_both_names_and_inside_a_string():
    schema = obj(password={}, user=obj(name={}, ssn={}), name={})
    tool = make_tool(schema, rename={"password": "word", "user": "who", "user.ssn": "n"}, redact=["user.name", "ssn"])
    found = set()
    sent = {"word": "aaaa", "password": "bbbb", "who": '{"name": "cccc", "n": 123456}', "name": "shown"}
    masked = tool.caller_redaction.mask(sent, found)
    assert masked == {"word": "***", "password": "***", "who": '{"name":"***","n":"***"}', "name": "shown"}
    assert found == {"aaaa", "bbbb", "cccc", "123456"}


def test_an_echo_is_masked_however_it_is_quoted():
    echoes = ['is pä"ss!', r'"p\u00e4\"ss"', r'"pä\"ss"', 123456]
    assert mask_echoes(echoes, {'pä"ss', "123456"}) == ["is ***!", '"***"', '"***"', "***"]


def test_a_caller_cannot_blank_the_record_that_it_acted_on():
    sent = {"task_id": "T-1234", "password": "T-1234", "op": "delete_user", "credentials": {"type": "user"}}
    stored = json.loads(Masker(None, 1000).arguments(sent, None)["arguments"])
    assert stored == sent | {"password": "***", "credentials": "***"}


def test_keys_and_the_gateways_own_tokens_are_masked_in_a_result():
    masker = Masker(None, 1000)
    masker.arguments({"password": "long-secret"}, None)
    stored = masker.result({"content": [], "structuredContent": {"long-secret": new_token()}})
    assert json.loads(stored)["structuredContent"] == {"***": "***"}


def test_thousands_of_secrets_are_all_masked_but_not_all_searched_for():
    found = set()
    masked = Redaction().mask([{"token": f"secret-{n}"} for n in range(5000)], found)
    assert (masked, len(found)) == ([{"token": "***"}] * 5000, 100)


def test_redact_may_use_a_parameters_new_name():
    tool = make_tool(obj(code={}), rename={"code": "pin"}, redact=["pin"])
    assert tool.source_redaction.mask({"code": 123}, set()) == {"code": "***"}


names = st.sampled_from(["password", "apiKey", "page_token", "ssn", "SSN", "card", 'q"', "É", "title", "id"])
spelt_out = st.builds(lambda name: f'{{"\\u{ord(name[0]):04x}{json.dumps(name[1:])[1:]}: "hidden"}}', names)
documents = st.recursive(
    st.just("value") | spelt_out,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(names, inner, max_size=2) | inner.map(json.dumps),
    max_leaves=3,
)
redactions = st.sampled_from(
    [
        Redaction(),
        *(Redaction(names=frozenset({name})) for name in ("ssn", 'q"', "é")),
        *(Redaction(paths=frozenset({path})) for path in (("card",), ("SSN", None), (None,), ("title", "id"))),
    ]
)


@settings(max_examples=500)
@given(redactions, documents)
def test_the_quick_search_misses_nothing_that_a_walk_would_mask(redaction, value):
    assert redaction.mask(value, set()) == redaction._mask(value, [], ())


@pytest.mark.parametrize("depth", [100, 101])
def test_only_what_is_too_deep_to_walk_is_masked_for_that(depth):
    masked = Redaction().mask(json.loads("[" * depth + "1" + "]" * depth), set())
    assert ("***" in json.dumps(masked)) == (depth == 101)


def test_a_secret_that_is_named_in_a_pair_is_masked():
    sent = {
        "headers": [{"name": "Authorization", "value": "Bearer abcdefgh"}, {"name": "Accept", "value": "text/html"}],
        "lines": ["X-Api-Key: ijklmnop", "DB_PASSWORD=qrstuvwx", "Accept: text/html", ["Cookie", "a=b; c=d"]],
        "fields": ["password", "email"],
    }
    found = set()
    assert Redaction().mask(sent, found) == {
        "headers": [{"name": "Authorization", "value": "***"}, {"name": "Accept", "value": "text/html"}],
        "lines": ["X-Api-Key: ***", "DB_PASSWORD=***", "Accept: text/html", ["Cookie", "***"]],
        "fields": ["password", "email"],
    }
    assert found == {"Bearer abcdefgh", "abcdefgh", "ijklmnop", "qrstuvwx", "a=b; c=d"}


def test_a_secret_is_masked_in_an_object_that_a_text_quotes():
    texts = ["{'user': 'ann', 'password': 'hunter22'}", 'Created. {"api_key": "a\\"b", "n": "1"}']
    assert Redaction().mask(texts, set()) == [
        "{'user': 'ann', 'password': '***'}",
        'Created. {"api_key": "***", "n": "1"}',
    ]


@given(st.from_regex(_SECRET), st.sampled_from([str, str.upper, str.title]))
def test_the_quick_search_finds_every_name_that_the_pattern_matches(name, spell):
    assert _may_have_secret_name({spell(name): 1})


def test_a_secret_is_masked_under_a_name_that_is_spelt_with_escapes():
    assert Redaction().mask({"text": r'{"p\u0061ssword": "hunter2"}'}, set()) == {"text": '{"password":"***"}'}
