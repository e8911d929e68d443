"""Sets up the MCP SDK's OAuth client, which signs people in at a source and refreshes their tokens."""

from collections.abc import Callable
from functools import partial
from urllib.parse import quote, urlsplit

from mcp.client.oauth import (
    AuthContext,
    AuthorizationServerMetadata,
    OAuthApp,
    RegisteredClient,
    ServerSettings,
    StoreKey,
)

from counterfoil.config.model import OAuthClient
from counterfoil.per_user import store
from counterfoil.sources.base import SignIn
from counterfoil.storage.database import Database


def new_oauth_app(database: Database, settings_for: Callable[[str], ServerSettings | None]) -> OAuthApp:
    """`settings_for` takes a source's name, which is what the SDK is given as the `account`."""

    async def look_up_settings(context: AuthContext) -> ServerSettings | None:
        return settings_for(context.account or "")

    return OAuthApp("Counterfoil", store=_DatabaseStore(database), server_settings=look_up_settings)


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
