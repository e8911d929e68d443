"""Two workers share one person's OAuth tokens. The source is another gateway, which revokes a reused refresh token."""

from concurrent.futures import ThreadPoolExecutor

from tests.support.gateway import bare, code_of, eventually
from tests.support.oauth import age
from tests.support.people import Person, link_in, mcp_source, sign_in


def test_an_expired_token_is_renewed_once_and_a_revoked_one_gets_the_link(serve):
    upstream = serve(bare())
    gateway = serve(mcp_source(upstream), "--workers", "2")
    ann = Person(gateway)
    name_there, back = sign_in(ann, upstream)
    ann.visitor.get(back)
    its_tokens = f"grant_id IN (SELECT id FROM grants WHERE operator = '{name_there}')"
    age(upstream, "tokens", where=its_tokens)

    def tokens_issued():
        return upstream.sql(f"SELECT count(*) FROM tokens WHERE {its_tokens}")[0][0]

    def call_at_once():
        with ThreadPoolExecutor(16) as pool:
            return {code_of(result) for result in pool.map(lambda _: ann.call("look"), range(16))}

    eventually(lambda: call_at_once() <= {None, "source_unavailable"} and tokens_issued() > 1)
    eventually(lambda: call_at_once() == {None})
    assert tokens_issued() == 2

    upstream.ok("DELETE", f"/operators/{name_there}")
    eventually(lambda: code_of(ann.call("look")) == "account_not_connected")  # The source caches tokens for a second.
    assert link_in(ann.call("look"))
