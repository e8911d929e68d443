import pytest

from counterfoil.redaction import is_secret_name, mask_echoes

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
