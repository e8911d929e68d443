"""Operators, the people who use the console: creating them, their passwords and sign-in links, and signing in."""

import asyncio
import hashlib
import hmac
import secrets
import unicodedata
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

from pydantic import Field
from sqlalchemy import Connection

from counterfoil.auth.principal import OWNER, Principal, parse_scope
from counterfoil.auth.store import find_operator
from counterfoil.auth.tokens import new_secret, secret_digest
from counterfoil.errors import Problem
from counterfoil.ledger.store import record_change
from counterfoil.storage.database import Database
from counterfoil.util import clock
from counterfoil.util.jsontext import JsonObject
from counterfoil.util.models import Input
from counterfoil_admin.accounts import clients, store
from counterfoil_admin.accounts.store import Throttle
from counterfoil_admin.http.urls import SIGN_IN_LINK_PATH

LINK_LIFETIME = timedelta(minutes=15)
SESSION_LIFETIME = timedelta(hours=12)

_RECENT_SIGN_IN = timedelta(minutes=15)
_MIN_PASSWORD_LENGTH = 8
_MAX_PASSWORD_LENGTH = 1024
_SCRYPT_COST = (2**15, 8, 3)  # N, r and p, which take 32 MiB. Each hash stores its own, so these can be raised.
_ALL_SIGN_INS = Throttle("sign-in", 60, timedelta(minutes=1))
_PASSWORD_CHECKER = ThreadPoolExecutor(1, "counterfoil-password")  # one at a time bounds the memory and the CPU


class NewOperator(Input):
    name: str
    scope: clients.Scope | None = Field(
        default=None, description="Separated by spaces. By default, those of the token that creates it."
    )
    tools: list[str] | None = Field(
        default=None,
        description="Globs over the tools that their assistants may use. "
        "By default, those of the token that creates it.",
    )


class TooManyAttempts(Problem):
    def __init__(self, wait_seconds: int) -> None:
        super().__init__("rate_limited", f"Too many attempts. Wait {wait_seconds} s, or use a link.")
        self.wait_seconds = wait_seconds


# Managing operators


def create_operator(
    connection: Connection, granter: Principal, wanted: NewOperator, password_hash: str | None = None
) -> JsonObject:
    scopes = granter.scopes if wanted.scope is None else parse_scope(wanted.scope)
    row = clients.new_account_row(connection, granter, wanted.name, scopes, wanted.tools)
    row["password_hash"] = password_hash
    store.insert(connection, "operator", row)
    after = {"scope": row["scope"], "tools": row["tools"]}
    record_change(connection, granter.client, "operator.create", wanted.name, after=after)
    return row


def set_password(
    connection: Connection, granter: Principal, name: str, password_hash: str, kept_session: str = ""
) -> JsonObject:
    """Signs the operator out everywhere else, since someone else may know the old password."""
    operator = _find_own_operator(connection, granter, name)
    store.update(connection, "operator", name, password_hash=password_hash)
    store.delete_sessions_and_links(connection, name, kept_session)
    store.reset_throttle(connection, _sign_ins_as(name))
    record_change(connection, granter.client, "operator.password", name)
    return operator


async def set_own_password(database: Database, operator: Principal, session_secret: str, password: str) -> None:
    """Only just after signing in, so that a browser left open is not enough to take the account."""
    password_hash = await asyncio.wrap_future(_PASSWORD_CHECKER.submit(hash_password, password))

    def save(connection: Connection) -> None:
        if not has_just_signed_in(connection, session_secret):
            raise Problem("forbidden", "The password was not changed. Sign in again first.")
        set_password(connection, operator, operator.client, password_hash, session_secret)

    await database.write(save)


def has_just_signed_in(connection: Connection, session_secret: str) -> bool:
    ends_at = store.find_session_end(connection, session_secret)
    return ends_at is not None and clock.now() < ends_at - SESSION_LIFETIME + _RECENT_SIGN_IN


def revoke_operator(connection: Connection, actor: str, name: str) -> JsonObject:
    operator = clients.revoke(connection, actor, "operator", name)
    store.delete_sessions_and_links(connection, name)
    for grant_id in store.unrevoked_grants_of(connection, name):
        clients.revoke_grant(connection, actor, grant_id, "operator_revoked")
    return operator


def create_link(connection: Connection, granter: Principal, name: str, base_url: str, secret: str) -> JsonObject:
    """Makes a link that signs the operator in once."""
    is_owners_own = granter == OWNER and name == OWNER.client  # the home's owner has no row among the operators
    if not is_owners_own:
        _find_own_operator(connection, granter, name)
    expires_at = clock.now() + LINK_LIFETIME
    store.insert_link(connection, secret, name, expires_at)
    record_change(connection, granter.client, "operator.link", name)
    return {"name": name, "link": link_url(base_url, secret), "expires_at": expires_at}


def link_url(base_url: str, secret: str) -> str:
    return f"{base_url}{SIGN_IN_LINK_PATH}/{secret}"


def _find_own_operator(connection: Connection, granter: Principal, name: str) -> JsonObject:
    """Whoever holds a link or a password is that operator, so these are granted like a client's credentials."""
    operator = store.find(connection, "operator", name)
    if not operator:
        raise Problem("not_found", "There is no operator with that name. `counterfoil operator list` shows them.")
    if granter.client not in (name, *operator["creators"]):
        raise Problem("forbidden", f"{granter.client} did not create {name}, so it cannot sign in as them.")
    if operator["revoked_at"]:
        raise Problem("revoked", f"The operator {name} is revoked. Create one with another name.")
    clients.check_may_grant(granter, parse_scope(operator["scope"]), operator["tools"])
    return operator


# Signing in


async def sign_in_with_password(database: Database, name: str, password: str) -> str | None:
    """Returns a new session's secret, or None if the name and password do not match. Raises TooManyAttempts."""
    for_name = _sign_ins_as(name)
    # The attempt is counted before it is checked, so that parallel guesses cannot outrun the count.
    wait_seconds = await database.write(
        lambda connection: store.count_attempt(connection, _ALL_SIGN_INS, for_name), store.OAUTH_LOCKS
    )
    if wait_seconds:
        raise TooManyAttempts(wait_seconds)

    stored_hash = await database.read(lambda connection: _password_hash_of(connection, name))
    is_right = await asyncio.wrap_future(_PASSWORD_CHECKER.submit(check_password, password, stored_hash))
    if not is_right:
        return None

    def start(connection: Connection) -> str | None:
        if _password_hash_of(connection, name) != stored_hash:  # it was changed while we were checking
            return None
        store.reset_throttle(connection, for_name)
        return _start_session(connection, name, "password")

    return await database.write(start)


def sign_in_with_link(connection: Connection, link_secret: str) -> str | None:
    """Returns a new session's secret, or None if the link no longer works."""
    name = store.use_link(connection, link_secret)
    if not name or not find_operator(connection, name):
        return None
    return _start_session(connection, name, "link")


def find_signed_in(connection: Connection, session_secret: str) -> Principal | None:
    name = store.find_session_operator(connection, session_secret)
    return find_operator(connection, name) if name else None


def _sign_ins_as(name: str) -> Throttle:
    # The key holds a digest of the name, because people type passwords into that field.
    return Throttle(f"sign-in:{secret_digest(name)}", 5, timedelta(minutes=5))


def _start_session(connection: Connection, name: str, method: str) -> str:
    """The secret is always new, so that a cookie which someone planted never becomes a session."""
    secret = new_secret("browser")
    store.insert_session(connection, secret, name, clock.now() + SESSION_LIFETIME)
    record_change(connection, name, "operator.sign_in", name, after={"with": method})
    return secret


def _password_hash_of(connection: Connection, name: str) -> str | None:
    operator = store.find(connection, "operator", name)
    if not operator or operator["revoked_at"]:
        return None
    password_hash: str | None = operator["password_hash"]
    return password_hash


# Passwords. Hashing is slow on purpose, so a server does it in a thread.


def hash_password(password: str) -> str:
    if not _MIN_PASSWORD_LENGTH <= len(password) <= _MAX_PASSWORD_LENGTH:
        message = f"A password needs {_MIN_PASSWORD_LENGTH} to {_MAX_PASSWORD_LENGTH} characters."
        raise Problem("invalid_password", message)
    salt = secrets.token_bytes(16)
    digest = _scrypt(password, salt, *_SCRYPT_COST)
    return "$".join(["scrypt", *map(str, _SCRYPT_COST), salt.hex(), digest])


def check_password(password: str, stored_hash: str | None) -> bool:
    """Takes as long with no stored hash, so that the time does not tell which names exist."""
    if stored_hash is None:
        _scrypt(password, bytes(16), *_SCRYPT_COST)
        return False
    _, n, r, p, salt, digest = stored_hash.split("$")
    return hmac.compare_digest(digest, _scrypt(password, bytes.fromhex(salt), int(n), int(r), int(p)))


def _scrypt(password: str, salt: bytes, n: int, r: int, p: int) -> str:
    normalised = unicodedata.normalize("NFKC", password)  # keyboards differ in how they send é
    data = normalised.encode(errors="replace")
    return hashlib.scrypt(data, salt=salt, n=n, r=r, p=p, maxmem=256 * n * r, dklen=32).hex()
