"""The kinds of effect that SQL could have had, going by each statement's keywords."""

import re
from collections.abc import Iterator
from functools import lru_cache
from itertools import pairwise

UNKNOWN = "unknown"
"""Stands among the kinds for something that cannot be read, and so could have done anything."""
MAX_LENGTH = 20_000  # Longer SQL, or a longer shell command, is not read.

_START = re.compile(
    r"\s*+(?:--|/\*|\(|(?:select|with|insert|update|delete|drop|create|alter|truncate|merge|replace|grant|revoke|show"
    r"|explain|describe|begin|start transaction|call|exec|pragma)\b)",
    re.IGNORECASE,
)
_KINDS = {
    **dict.fromkeys(("DELETE", "DROP", "TRUNCATE", "REVOKE"), "delete"),
    **dict.fromkeys(("INSERT", "CREATE", "COPY"), "create"),
    **dict.fromkeys(("UPDATE", "ALTER", "MERGE", "REPLACE", "UPSERT", "GRANT"), "update"),
}
_CHANGES_NOTHING = frozenset("BEGIN COMMIT DESC DESCRIBE END RELEASE ROLLBACK SAVEPOINT SET SHOW START USE".split())
_QUERIES = frozenset("SELECT TABLE VALUES WITH".split())
# These name a change without making it: ON DELETE CASCADE, FOR UPDATE, FOR NO KEY UPDATE.
_BEFORE_A_MENTION = frozenset("FOR KEY ON".split())


def is_sql(text: str) -> bool:
    return bool(_START.match(text))


@lru_cache(maxsize=256)
def sql_kinds(sql: str) -> frozenset[str]:
    """Empty if it only reads, or is rolled back."""
    if len(sql) > MAX_LENGTH:
        return frozenset({UNKNOWN})
    kinds: set[str] = set()
    before_transaction: set[str] | None = None
    for statement in _statements(sql):
        kinds |= _statement_kinds(statement)
        if statement[0] in ("BEGIN", "START"):
            before_transaction = set(kinds)
        elif statement[0] in ("COMMIT", "END"):
            before_transaction = None
        elif statement[0] == "ROLLBACK" and "TO" not in statement and before_transaction is not None:
            kinds = before_transaction
            before_transaction = None
    return frozenset(kinds)


def _statements(sql: str) -> Iterator[list[str]]:
    """Each statement's first word, keywords and equals signs, in upper case."""
    from sqlparse import lexer, tokens  # Most gateways never see SQL.

    statement: list[str] = []
    for kind, text in lexer.tokenize(sql):  # type: ignore[no-untyped-call]
        is_first_word = not statement and kind in tokens.Name
        if kind in tokens.Error and text in "'\"":  # An unclosed quotation.
            yield [UNKNOWN]
            return
        if kind in tokens.Keyword or is_first_word or text == "=":
            statement.append(text.split()[0].upper())
        elif text == ";" and statement:
            yield statement
            statement = []
    if statement:
        yield statement


def _statement_kinds(statement: list[str]) -> set[str]:
    first = statement[0]
    if first == "EXPLAIN" and "ANALYZE" not in statement[1:5]:  # With ANALYZE, the statement is really run.
        return set()
    if first == "PRAGMA":
        return {"update"} if "=" in statement else set()
    if first in ("CREATE", "GRANT", "REVOKE"):  # A trigger's body or a privilege may name any other change.
        return {_KINDS[first]}
    if first == "SHOW":
        return set()

    changes = [word for before, word in pairwise(["", *statement]) if before not in _BEFORE_A_MENTION]
    kinds = {_KINDS[word] for word in changes if word in _KINDS}
    if first in _QUERIES:
        if {"INSERT", "UPDATE", "DELETE", "MERGE"}.isdisjoint(changes):
            return {"create"} if "INTO" in statement else set()  # Other keywords may be columns' names.
        return kinds
    if first == "INSERT" and "UPDATE" in statement:  # ON DUPLICATE KEY UPDATE
        kinds.add("update")
    if first in _KINDS or first in _CHANGES_NOTHING or first == "EXPLAIN":
        return kinds
    return {UNKNOWN}
