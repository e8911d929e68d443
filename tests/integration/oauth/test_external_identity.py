"""What is taken on trust from outside: redirect URIs, metadata documents, and an identity provider's tokens."""

import ssl
import time
import tomllib
from contextlib import closing, suppress
from datetime import timedelta

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

from counterfoil.config.model import Config, OAuthConfig
from counterfoil.errors import Problem
from counterfoil.util import clock
from counterfoil_admin.oauth import documents, fetching
from counterfoil_admin.oauth.identity import TokenVerifier, principal_from

from tests.support.oauth import CALLBACK
from tests.support.outside import IdentityProvider, WebSite

pytestmark = pytest.mark.anyio
PRIVATE = OAuthConfig(allow_private_addresses=True)
SUPPORTED = "token_endpoint_auth_methods_supported"


async def test_a_name_that_resolves_to_a_private_address_is_not_fetched(monkeypatch):
    async def resolve(_):
        return ["127.0.0.1"]

    monkeypatch.setattr(documents, "_resolve", resolve)
    monkeypatch.setattr(documents, "fetch_json", None)
    with pytest.raises(Problem, match="private address"):
        await documents.fetch_metadata("https://app.invalid/client.json", OAuthConfig())


def moved(handler):
    handler.send_response(302)
    handler.send_header("Location", "/elsewhere")
    handler.end_headers()


def dripping(handler):
    handler.send_response(200)
    handler.end_headers()
    with suppress(OSError):
        for _ in range(100):
            handler.wfile.write(b" ")
            time.sleep(0.02)


@pytest.mark.parametrize(
    ("page", "fault"),
    [
        ({"client_id": "https://a.example/other"}, "its own URL"),
        ({"token_endpoint_auth_method": "client_secret_basic"}, "public client"),
        ({"token_endpoint_auth_method": "private_key_jwt", SUPPORTED: ["private_key_jwt"]}, "public client"),
        ({"token_endpoint_auth_method": "private_key_jwt", SUPPORTED: "none"}, "public client"),
        ({"client_secret": "shared", SUPPORTED: ["none"]}, "public client"),
        ({"redirect_uris": ["data:/x"]}, "scheme data"),
        ({"padding": "x" * 20_000}, "larger than"),
        (moved, "HTTP 302"),
        (dripping, "did not arrive"),
    ],
)
async def test_a_faulty_metadata_document_is_refused(page, fault, monkeypatch):
    monkeypatch.setattr(fetching, "TIMEOUT_SECONDS", 0.2 if page is dripping else 30)
    with closing(WebSite()) as site:
        url = f"{site.url}/client"
        site.pages["/client"] = page if callable(page) else {"client_id": url, "redirect_uris": [CALLBACK]} | page
        with pytest.raises(Problem, match=fault):
            await documents.fetch_metadata(url, PRIVATE)
    assert "/elsewhere" not in str(site.requests)


async def test_a_fetch_goes_to_the_checked_address_and_verifies_the_name(tmp_path, monkeypatch):
    key, name = ec.generate_private_key(ec.SECP256R1()), x509.Name.from_rfc4514_string("CN=app.invalid")
    day = timedelta(days=1)
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, clock.now() - day, clock.now() + day)
    builder = builder.add_extension(x509.SubjectAlternativeName([x509.DNSName("app.invalid")]), False)
    (pem := tmp_path / "site.pem").write_bytes(
        builder.sign(key, hashes.SHA256()).public_bytes(Encoding.PEM)
        + key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption())
    )
    monkeypatch.setenv("SSL_CERT_FILE", str(pem))
    (tls := ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)).load_cert_chain(pem)
    with closing(WebSite(tls)) as site:
        site.pages["/client"] = {"ok": True}
        assert await fetching.fetch_json(f"https://app.invalid:{site.port}/client", 99, "127.0.0.1") == {"ok": True}
        with pytest.raises(fetching.FetchError):
            await fetching.fetch_json(f"https://other.invalid:{site.port}/client", 99, "127.0.0.1")
    assert site.requests == [(f"app.invalid:{site.port}", "/client")]


@pytest.fixture
def outside():
    with closing(IdentityProvider()) as outside:
        outside.seconds = 0
        outside.settings = Config.model_validate(tomllib.loads(outside.config())).identity
        outside.verify = TokenVerifier(outside.settings, lambda: outside.seconds).verify
        yield outside


async def refusal(outside, token):
    with pytest.raises(Problem) as caught:
        await outside.verify(token)
    return caught.value.code


async def test_only_a_genuine_current_token_for_us_is_accepted(outside):
    assert (await outside.verify(outside.token(aud=["other", "counterfoil"])))["sub"] == "ada"
    outside.pages["/keys"]["keys"].append({"kty": "oct", "k": "eHh4" * 11, "kid": "shared"})
    outside.seconds += 301
    for token in (
        outside.token(algorithm="none"),
        outside.token("x" * 33, "HS256", "shared"),
        outside.token(ec.generate_private_key(ec.SECP256R1())),
        outside.token(aud="counterfoil-other"),
        outside.token(aud=None),
        outside.token(iss=f"{outside.url}/"),
        outside.token(exp=None),
        outside.token(exp=int(time.time()) - 60),
        outside.token(nbf=int(time.time()) + 60),
        *("a.b", "é.é.é", "W10.e30.", "e30.e30.", "MQ.MQ.MQ"),
    ):
        assert await refusal(outside, token) == "invalid_token"


ACCESS_TOKENS = {
    "RFC 9068": {"typ_header": "application/at+JWT"},
    "Keycloak": {"typ": "Bearer", "azp": "counterfoil", "nonce": "n"},
    "Cognito": {"token_use": "access"},
    "Entra, for a user": {"scp": "use", "azp": "counterfoil"},
    "Entra, for a service": {"roles": ["use"], "azp": "counterfoil", "azpacr": "1"},
    "Okta": {"cid": "an-app", "auth_time": 1},
    "for another client": {"azp": "an-app"},
    "for a resource": {"aud": "api://counterfoil"},
    "no iat": {"iat": None},
}
OTHER_TOKENS = {
    "Entra, with no nonce": {"name": "Ada", "tid": "tenant"},
    "nonce": {"nonce": "n", "scope": "openid gateway.use"},
    "at_hash": {"at_hash": "h", "client_id": "counterfoil"},
    "c_hash": {"c_hash": "h", "aud": "api://counterfoil"},
    "azp": {"azp": "counterfoil"},
    "two audiences": {"aud": ["an-app", "counterfoil"], "azp": "an-app"},
    "Keycloak": {"typ": "ID", "scope": "openid"},
    "Keycloak, to refresh": {"typ": "Refresh", "scope": "gateway.use"},
    "Cognito": {"token_use": "id", "typ_header": "at+jwt"},
    "logout": {"typ_header": "logout+jwt", "client_id": "an-app"},
}


async def test_only_access_tokens_count(outside):
    settings = outside.settings.model_copy(update={"audience": ["counterfoil", "api://counterfoil"]})
    provider = TokenVerifier(settings)

    async def why_refused(claims):
        try:
            await provider.verify(outside.token(**{"iat": int(time.time()), "groups": ["platform"]} | claims))
        except Problem as problem:
            return problem.message
        return ""

    assert [name for name, claims in ACCESS_TOKENS.items() if await why_refused(claims)] == []
    assert [name for name, claims in OTHER_TOKENS.items() if "access token" not in await why_refused(claims)] == []


async def test_keys_are_cached_follow_rotation_and_outlast_a_short_outage(outside):
    old = outside.token()
    await outside.verify(old)
    outside.rotate("second")
    await outside.verify(old)
    assert {await refusal(outside, outside.token(kid=str(number))) for number in range(5)} == {"invalid_token"}
    assert len(outside.requests) == 2
    outside.seconds += 10
    await outside.verify(outside.token())
    assert await refusal(outside, old) == "invalid_token"
    outside.pages.clear()
    outside.seconds += 600
    await outside.verify(outside.token())
    outside.seconds += 3600
    assert await refusal(outside, outside.token()) == "identity_unavailable"


async def test_discovery_must_name_the_issuer_unless_the_keys_are_given(outside):
    outside.pages["/.well-known/openid-configuration"]["issuer"] = "https://other.example"
    assert await refusal(outside, outside.token()) == "identity_unavailable"
    await TokenVerifier(outside.settings.model_copy(update={"jwks_url": f"{outside.url}/keys"})).verify(outside.token())


def test_only_mapped_claims_grant_scopes(outside):
    def scopes(**claims):
        return principal_from({"sub": "ada", **claims}, outside.settings, "").scopes

    assert scopes(scope="mcp access:write", groups="not platform", realm_access=["roles"]) == set()
    assert scopes(scope="openid gateway.use", groups=[{}, "platform"]) == {"mcp", "tools:read", "traces:read"}
    assert scopes(realm_access={"roles": ["approver"]}) == {"calls:decide"}
    with pytest.raises(Problem, match="needs a name"):
        scopes(sub="")
