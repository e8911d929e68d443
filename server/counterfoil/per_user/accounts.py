"""Connects and disconnects people's accounts, and finds the one that a call is to be made with."""

import re
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property, partial
from typing import TYPE_CHECKING
from urllib.parse import urlencode

from counterfoil.auth.principal import OUTSIDE
from counterfoil.config.model import Config
from counterfoil.errors import Problem, Refusal
from counterfoil.per_user import store
from counterfoil.per_user.store import StoredAccount
from counterfoil.sources.base import Account, AccountRefused, NotSent, SignIn
from counterfoil.sources.sources import Sources
from counterfoil.sources.supervisor import Source
from counterfoil.storage.database import Database
from counterfoil.util import clock
from counterfoil.util.jsontext import JsonObject

if TYPE_CHECKING:
    from counterfoil.per_user.oauth import OAuthTokens

ACCOUNTS_PATH = "/console/accounts"
CALLBACK_PATH = f"{ACCOUNTS_PATH}/callback"
MAX_KEY_LENGTH = 8000


class Accounts:
    def __init__(self, database: Database, sources: Sources, config: Callable[[], Config], issuer: str) -> None:
        self._database = database
        self._sources = sources
        self._config = config
        self._issuer = issuer

    @cached_property
    def _oauth(self) -> "OAuthTokens":
        from counterfoil.per_user.oauth import OAuthTokens  # Most configs need no OAuth client.

        return OAuthTokens(self._database, self.sources, self._issuer + CALLBACK_PATH)

    # For calls

    async def for_call(self, source: Source, person: str | None) -> Account:
        """Refreshes an access token that is about to expire. Raises `account_not_connected`, or NotSent."""
        if person is None:
            raise _not_a_person(source.name)
        address = _sign_in_of(source).address
        stored = await self._database.read(partial(store.find_account, person=person, source=source.name))
        if not stored:
            raise self._not_connected(source.name, person, "has not connected their account")
        if (stored.address, stored.provider) != (address, self._provider_of(person)):
            raise self._not_connected(source.name, person, "must connect their account again")
        if stored.key is not None:
            return Account(stored.id, person, address, stored.key)
        token = await self._access_token(stored.source, person, address)
        return Account(stored.id, person, address, token, is_oauth=True)

    async def after_refusal(self, source: str, account: Account) -> Refusal | NotSent:
        """What to tell a caller whose key or token the source has refused. The call is never sent again by itself."""
        if not account.is_oauth:
            return self._not_connected(source, account.person, "has a key that is refused (HTTP 401)")
        try:
            await self._access_token(source, account.person, account.address, rejected=account.key)
        except (Refusal, NotSent) as fault:
            return fault
        return NotSent("it refused the account's access token, which has now been renewed")

    def tag_of(self, person: str) -> str:
        """Names a person in a link. It opens nothing: the page compares it with whoever is signed in."""
        kind = "idp" if person.startswith(OUTSIDE) else "operator"
        return f"{kind}-{self._database.keys.fingerprint(['person', person])[:16]}"

    async def _access_token(self, source: str, person: str, address: str, rejected: str | None = None) -> str:
        token = await self._oauth.access_token(source, person, address, rejected)
        if token is None:
            raise self._not_connected(source, person, "must sign in again")
        return token

    def _not_connected(self, source: str, person: str, why: str) -> Refusal:
        link = f"{self._issuer}{ACCOUNTS_PATH}?{urlencode({'source': source, 'for': self.tag_of(person)})}"
        message = (
            f"The user {why} at {source}. Nothing was done. Give them this link, and call again once they have "
            f"connected. Never ask them for a key or a password. {link}"
        )
        return Refusal("account_not_connected", message)

    # For the page. `person` must be whoever is signed in there.

    def sources(self) -> list[Source]:
        return [source for source in self._sources.all() if source.config.per_user]

    async def list_for(self, person: str) -> list[JsonObject]:
        return await self._database.read(partial(store.accounts_of, person=person))

    async def connect_with_key(self, source_name: str, person: str, pasted: str) -> None:
        source, sign_in = self._require(source_name)
        key = _read_key(pasted)
        stored = self._new_account(source_name, person, sign_in, key)
        try:
            await source.try_account(Account(stored.id, person, stored.address, key))
        except AccountRefused:
            raise Problem("invalid_request", f"{source_name} refused that key, so it was not saved.") from None
        except NotSent as fault:
            raise Problem(
                "source_unavailable", f"The key was not saved: {source_name} is unavailable ({fault})."
            ) from None
        earlier = await self._database.read(partial(store.find_account, person=person, source=source_name))
        await self._database.write(partial(store.save_account, account=stored))
        if earlier:
            await self._delete_tokens(earlier)

    async def start_sign_in(self, source_name: str, person: str, browser: str) -> str:
        """Returns the URL at which the person signs in. Only the browser with this secret can finish."""
        _, sign_in = self._require(source_name)
        if not sign_in.has_oauth:
            raise Problem("invalid_request", f"{source_name} has no `oauth` in the config. Paste a key.")
        return await self._oauth.start_sign_in(source_name, person, sign_in.address, browser)

    async def finish_sign_in(self, callback_url: str, person: str, browser: str) -> None:
        finished = await self._oauth.finish_sign_in(callback_url, person, browser)
        if finished.repeated:  # The page was reloaded, perhaps after the account was disconnected.
            return
        source, _ = self._require(finished.account or "")
        stored = self._new_account(source.name, person, SignIn(finished.server_url), key=None)
        await self._database.write(partial(store.save_account, account=stored))
        with suppress(Refusal, NotSent):  # A call will report it. This is for a source that must list its tools.
            await source.try_account(await self.for_call(source, person))

    async def disconnect(self, account_id: str, actor: str) -> JsonObject | None:
        """Deletes the key or tokens, and asks the source to revoke the tokens. None if there is no such account."""
        deleted = await self._database.write(partial(store.delete_account, actor=actor, account_id=account_id))
        if not deleted:
            return None
        shown, stored = deleted
        await self._delete_tokens(stored)
        return shown

    async def disconnect_all(self, person: str, actor: str, source: str | None = None) -> None:
        for account in await self.list_for(person):
            if source in (None, account["source"]):
                await self.disconnect(account["id"], actor)

    async def _delete_tokens(self, account: StoredAccount) -> None:
        if account.key is None:
            await self._oauth.delete(account)

    def _new_account(self, source: str, person: str, sign_in: SignIn, key: str | None) -> StoredAccount:
        account_id = clock.new_id("account", clock.now())
        return StoredAccount(account_id, person, source, sign_in.address, self._provider_of(person), key)

    def _provider_of(self, person: str) -> str:
        identity = self._config().identity
        if not identity or not person.startswith(OUTSIDE):
            return ""
        return f"{identity.issuer} {identity.name_claim}"

    def _require(self, name: str) -> tuple[Source, SignIn]:
        source = next((source for source in self.sources() if source.name == name), None)
        if not source:
            raise Problem("not_found", "There is no source with that name at which people connect accounts.")
        try:
            return source, _sign_in_of(source)
        except NotSent as fault:
            raise Problem("source_unavailable", f"{name} is unavailable: {fault}. Try again later.") from None


def _sign_in_of(source: Source) -> SignIn:
    if not source.sign_in:
        raise NotSent(source.last_error or "it is not running")
    return source.sign_in


def _not_a_person(source: str) -> Refusal:
    message = (
        f"{source} acts with each person's own account, and this token belongs to no person. Nothing was done. "
        "The user must connect this assistant by signing in, and not with a token that was made for it."
    )
    return Refusal("account_not_connected", message)


def _read_key(pasted: str) -> str:
    """People copy the spaces around a key, and often its scheme too."""
    key = re.sub(r"(?i)^(?:bearer|token) +", "", pasted.strip())
    if not re.fullmatch(rf"[!-~]{{1,{MAX_KEY_LENGTH}}}", key):
        raise Problem(
            "invalid_request", f"A key is 1 to {MAX_KEY_LENGTH} ASCII characters, with no space. Copy it again."
        )
    return key
