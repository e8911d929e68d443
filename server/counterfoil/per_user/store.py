"""Connected accounts, and the OAuth tokens behind them. Each encrypted value names its row, so it cannot be moved."""

from dataclasses import dataclass, field
from datetime import timedelta
from typing import Literal

import sqlalchemy as sa

from counterfoil.ledger.store import record_change
from counterfoil.storage import paging
from counterfoil.storage.engine import keys_of, upsert
from counterfoil.storage.tables import accounts, oauth_values
from counterfoil.util import clock
from counterfoil.util.jsontext import JsonObject

Method = Literal["key", "oauth"]
_SHOWN = accounts.c["id", "person", "source", "method", "connected_at"]


@dataclass(frozen=True)
class StoredAccount:
    id: str
    person: str
    source: str
    address: str
    provider: str
    """The identity provider that the person is of, if any. Another provider may use the same name for someone else."""
    key: str | None = field(repr=False)
    """None if they signed in with OAuth."""


def find_account(connection: sa.Connection, person: str, source: str) -> StoredAccount | None:
    query = sa.select(accounts.c.content).where(accounts.c.person == person, accounts.c.source == source)
    encrypted = connection.scalar(query)
    if not encrypted:
        return None
    account = StoredAccount(**keys_of(connection).decrypt(encrypted))
    return account if (account.person, account.source) == (person, source) else None


def save_account(connection: sa.Connection, account: StoredAccount) -> None:
    """Replaces the one that the person had at that source."""
    method: Method = "oauth" if account.key is None else "key"
    connection.execute(
        accounts.delete().where(accounts.c.person == account.person, accounts.c.source == account.source)
    )
    row = {
        "id": account.id,
        "person": account.person,
        "source": account.source,
        "method": method,
        "content": keys_of(connection).encrypt(vars(account)),
        "connected_at": clock.now(),
    }
    connection.execute(accounts.insert(), row)
    after = {"person": account.person, "source": account.source, "method": method}
    record_change(connection, account.person, "account.connect", account.id, after=after)


def delete_account(connection: sa.Connection, actor: str, account_id: str) -> tuple[JsonObject, StoredAccount] | None:
    """Returns it as `list_accounts` showed it, and as it was stored."""
    row = paging.row(connection, accounts.select().where(accounts.c.id == account_id))
    if not row:
        return None
    connection.execute(accounts.delete().where(accounts.c.id == account_id))
    record_change(
        connection, actor, "account.disconnect", account_id, before={name: row[name] for name in ("person", "source")}
    )
    return row, StoredAccount(**keys_of(connection).decrypt(row.pop("content")))


def accounts_of(connection: sa.Connection, person: str) -> list[JsonObject]:
    return paging.rows(connection, sa.select(*_SHOWN).where(accounts.c.person == person).order_by(accounts.c.source))


def page_accounts(
    connection: sa.Connection, count: int, cursor: str | None, search: str | None
) -> tuple[list[JsonObject], str | None]:
    query = sa.select(*_SHOWN).where(paging.mentions(search or "", *accounts.c["id", "person", "source"]))
    return paging.page(connection, query, accounts.c.id, count, cursor)


def find_oauth_value(connection: sa.Connection, key: str) -> str | None:
    is_current = oauth_values.c.expires_at.is_(None) | (oauth_values.c.expires_at > clock.now())
    encrypted = connection.scalar(sa.select(oauth_values.c.content).where(oauth_values.c.key == key, is_current))
    if not encrypted:
        return None
    content = keys_of(connection).decrypt(encrypted)
    value: str | None = content["value"] if content["key"] == key else None
    return value


def swap_oauth_value(
    connection: sa.Connection, key: str, expected: str | None, value: str | None, seconds: int | None
) -> bool:
    """Stores `value` only if the stored one is `expected`. None stands for no value."""
    if find_oauth_value(connection, key) != expected:
        return False
    if value is None:
        connection.execute(oauth_values.delete().where(oauth_values.c.key == key))
        return True
    row = {
        "key": key,
        "content": keys_of(connection).encrypt({"key": key, "value": value}),
        "expires_at": None if seconds is None else clock.now() + timedelta(seconds=seconds),
    }
    connection.execute(upsert(connection, oauth_values, "content", "expires_at"), row)
    return True
