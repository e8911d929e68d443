"""Signs a person in at the identity provider. That opens their own accounts page, and nothing else of the console.

The person is read from an access token, exactly as for their calls. An ID token may name them differently.
"""

import hmac
import secrets
from datetime import timedelta

import httpx2
from starlette.requests import Request
from starlette.responses import Response

from counterfoil.config.model import IdentityConfig
from counterfoil.errors import Problem
from counterfoil.per_user.accounts import ACCOUNTS_PATH
from counterfoil.util import clock
from counterfoil.util.jsontext import JsonObject
from counterfoil_admin.console import sessions
from counterfoil_admin.console.pages import html_errors
from counterfoil_admin.http.messages import redirect
from counterfoil_admin.oauth.fetching import FetchError
from counterfoil_admin.oauth.identity import TokenVerifier, discover, principal_from, scopes_to_ask

CALLBACK_PATH = f"{ACCOUNTS_PATH}/signed-in"
LIFETIME = timedelta(minutes=30)

_TOKEN_SECONDS = 15
_STARTED_COOKIE = "signing_in"
_PERSON_COOKIE = "person"


def is_set_up(request: Request) -> bool:
    identity = request.app.state.node.loaded.config.identity
    return bool(identity and identity.client_id)


def signed_in(request: Request) -> str | None:
    person: str | None = _read_cookie(request, _PERSON_COOKIE).get("person")
    return person


async def start_sign_in(request: Request, target: str) -> Response:
    from authlib.integrations.httpx_client import AsyncOAuth2Client

    identity = _identity(request)
    url = await _endpoint(identity, "authorization_endpoint")
    verifier = secrets.token_urlsafe(48)
    scope = " ".join(["openid", *scopes_to_ask(identity, ["mcp"])])
    async with AsyncOAuth2Client(
        identity.client_id, scope=scope, redirect_uri=_redirect_uri(request), code_challenge_method="S256"
    ) as client:
        location, state = client.create_authorization_url(url, code_verifier=verifier, **_audience(identity))
    response = redirect(location)
    sessions.set_session_cookie(request, response, sessions.browser_secret(request))
    _write_cookie(request, response, _STARTED_COOKIE, {"state": state, "verifier": verifier, "target": target})
    return response


@html_errors
async def finish_sign_in(request: Request) -> Response:
    identity = _identity(request)
    started = _read_cookie(request, _STARTED_COOKIE)
    state = request.query_params.get("state", "")
    if not started or not hmac.compare_digest(state.encode(), started["state"].encode()):
        raise Problem("forbidden", "This sign-in has expired, or began in another browser. Open your link again.")
    if "code" not in request.query_params:
        reason = request.query_params.get("error", "no code")[:100]
        raise Problem("forbidden", f"The identity provider did not sign you in ({reason}).")

    token = await _redeem(request, identity, request.query_params["code"], started["verifier"])
    claims = await TokenVerifier(identity).verify(token)
    principal = principal_from(claims, identity, audience="")
    response = redirect(started["target"])
    sessions.delete_cookie(request, response, _STARTED_COOKIE)
    _write_cookie(request, response, _PERSON_COOKIE, {"person": principal.person})
    return response


async def _redeem(request: Request, identity: IdentityConfig, code: str, verifier: str) -> str:
    from authlib.common.errors import AuthlibBaseError
    from authlib.integrations.httpx_client import AsyncOAuth2Client

    url = await _endpoint(identity, "token_endpoint")
    try:
        async with AsyncOAuth2Client(
            identity.client_id, identity.client_secret, redirect_uri=_redirect_uri(request), timeout=_TOKEN_SECONDS
        ) as client:
            granted = await client.fetch_token(
                url, grant_type="authorization_code", code=code, code_verifier=verifier, **_audience(identity)
            )
        return str(granted["access_token"])
    except (AuthlibBaseError, httpx2.HTTPError, KeyError, TypeError, ValueError) as error:
        reason = str(getattr(error, "error", None) or type(error).__name__)[:100]
        raise Problem("identity_unavailable", f"The identity provider gave no token ({reason}).") from None


def _identity(request: Request) -> IdentityConfig:
    if not is_set_up(request):
        message = "People cannot sign in here through the identity provider until an admin sets [identity] client_id."
        raise Problem("forbidden", message)
    identity: IdentityConfig = request.app.state.node.loaded.config.identity
    return identity


async def _endpoint(identity: IdentityConfig, name: str) -> str:
    try:
        return await discover(identity.issuer, name)
    except FetchError as error:
        raise Problem("identity_unavailable", f"The identity provider's metadata {error}.") from None


def _audience(identity: IdentityConfig) -> JsonObject:
    """An MCP client asks for its token in the same way (RFC 8707)."""
    audience = identity.audience[0]
    return {"resource": audience} if audience.startswith(("https://", "http://")) else {}


def _redirect_uri(request: Request) -> str:
    return f"{request.app.state.node.issuer}{CALLBACK_PATH}"


def _write_cookie(request: Request, response: Response, name: str, values: JsonObject) -> None:
    content = values | {"scope": _scope_of(request, name), "expires": (clock.now() + LIFETIME).timestamp()}
    sessions.set_cookie(request, response, name, sessions.database_of(request).keys.encrypt(content), LIFETIME)


def _read_cookie(request: Request, name: str) -> JsonObject:
    """Empty unless we wrote it lately, under this name, for this browser and provider."""
    cookie = sessions.get_cookie(request, name)
    if not cookie.isascii() or not is_set_up(request):
        return {}
    try:
        content = sessions.database_of(request).keys.decrypt(cookie)
    except Problem:
        return {}
    is_ours = isinstance(content, dict) and content.get("scope") == _scope_of(request, name)
    return content if is_ours and content["expires"] > clock.now().timestamp() else {}


def _scope_of(request: Request, name: str) -> str:
    identity = _identity(request)
    scope = ["cookie", name, identity.issuer, identity.name_claim, sessions.browser_secret(request)]
    return sessions.database_of(request).keys.fingerprint(scope)
