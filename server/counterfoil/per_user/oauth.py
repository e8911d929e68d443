"""Sets up the MCP SDK's OAuth client, which signs people in at a source and refreshes their tokens."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from urllib.parse import quote, urlsplit

from mcp.client.oauth import (
    AuthContext,
    AuthorizationRequiredError,
    AuthorizationResult,
    AuthorizationServerMetadata,
    OAuthApp,
    OAuthError,
    PreRegistrationRequiredError,
    RegisteredClient,
    ServerSettings,
    StoreKey,
    UserAuth,
)

from counterfoil.config.model import OAuthClient
from counterfoil.errors import Problem
from counterfoil.per_user import store
from counterfoil.per_user.store import StoredAccount
from counterfoil.sources.base import NotSent, SignIn
from counterfoil.sources.supervisor import Source
from counterfoil.storage.database import Database

log = logging.getLogger(__name__)


class OAuthTokens:
    """The SDK is given a source's name as the `account`."""

    def __init__(self, database: Database, sources: Callable[[], list[Source]], callback_url: str) -> None:
        self._sources = sources
        self._callback_url = callback_url
        self._app = OAuthApp("Counterfoil", store=_DatabaseStore(database), server_settings=self._settings_for)

    async def access_token(self, source: str, person: str, address: str, rejected: str | None) -> str | None:
        """None if the person must sign in again. Raises NotSent."""
        try:
            return await self._auth(source, person, address).get_access_token(rejected_token=rejected)
        except AuthorizationRequiredError:
            return None
        except OAuthError as error:
            raise NotSent(f"the account's access token could not be renewed: {error}") from None

    async def start_sign_in(self, source: str, person: str, address: str, browser: str) -> str:
        with _oauth_errors(source):
            started = await self._auth(source, person, address).start_authorization(session_id=browser)
        return started.url

    async def finish_sign_in(self, callback_url: str, person: str, browser: str) -> AuthorizationResult:
        with _oauth_errors("the source"):
            return await self._app.finish_authorization(callback_url, user_id=person, session_id=browser)

    async def delete(self, account: StoredAccount) -> None:
        try:
            await self._auth(account.source, account.person, account.address).delete_tokens()
        except OAuthError as error:  # No call can use them, since the account has gone.
            log.warning("The tokens of account %s could not be deleted: %s", account.id, error)

    def _auth(self, source: str, person: str, address: str) -> UserAuth:
        return self._app.auth(address, user_id=person, account=source)

    async def _settings_for(self, context: AuthContext) -> ServerSettings | None:
        for source in self._sources():
            if source.name == context.account and source.sign_in:
                return server_settings(source.name, source.config.oauth, source.sign_in, self._callback_url)
        return None


@contextmanager
def _oauth_errors(source: str) -> Iterator[None]:
    try:
        yield
    except PreRegistrationRequiredError:
        message = f"{source} takes only registered applications. Paste a key, or have an admin set its `oauth`."
        raise Problem("invalid_request", message) from None
    except OAuthError as error:
        code = "forbidden" if error.reason in ("wrong_user", "wrong_session") else "invalid_request"
        cause = f" ({error.__cause__})" if isinstance(error.__cause__, ValueError) else ""
        raise Problem(code, f"Signing in at {source} did not work. {error}{cause}.") from None


def server_settings(source: str, oauth: OAuthClient | None, sign_in: SignIn, callback_url: str) -> ServerSettings:
    """Each authorization server gets its own redirect URI, so that none can pass off another's code as its own."""
    redirect_uri = f"{callback_url}/{quote(source, safe='')}"
    if not oauth:  # The SDK registers a client, with whichever authorization server the source names.
        return ServerSettings(redirect_uri=f"{redirect_uri}/{{issuer_hash}}")

    parts = urlsplit(sign_in.token_url or sign_in.address)
    issuer = oauth.issuer or f"{parts.scheme}://{parts.netloc}"
    metadata = None
    without: dict[str, str | None] = {}
    if sign_in.token_url:
        metadata = AuthorizationServerMetadata(
            issuer=issuer,
            authorization_endpoint=sign_in.authorization_url,
            token_endpoint=sign_in.token_url,
            code_challenge_methods_supported=("S256",),
        )
        without = {"resource": None}  # MCP requires this parameter, and some REST APIs refuse it.
    return ServerSettings(
        client=RegisteredClient(
            issuer=issuer, client_id=oauth.client_id, client_secret=oauth.client_secret, metadata=metadata
        ),
        scopes=oauth.scope.split() or None,
        redirect_uri=redirect_uri,
        allow_fixed_redirect_uri=True,
        authorization_params=without,
        token_params=without,
    )


class _DatabaseStore:
    """The SDK locks a refresh through `compare_and_set`, so only one node ever spends a refresh token."""

    def __init__(self, database: Database) -> None:
        self._database = database

    async def get(self, key: StoreKey, /) -> str | None:
        return await self._database.read(partial(store.find_oauth_value, key=str(key)))

    async def compare_and_set(self, key: StoreKey, expected: str | None, value: str | None, ttl: int | None, /) -> bool:
        swap = partial(store.swap_oauth_value, key=str(key), expected=expected, value=value, seconds=ttl)
        return await self._database.write(swap, [f"oauth {key}"])
