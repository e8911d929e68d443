"""Ranks short documents with SQLite's full-text search, in memory, whichever database the gateway uses."""

import re
import sqlite3
from collections.abc import Sequence
from contextlib import closing

TITLE_WEIGHT = 4


def rank(documents: Sequence[tuple[str, str]], query: str) -> list[int]:
    """Each document is a title and a text. Returns the indexes of those that match, best first by BM25."""
    terms = dict.fromkeys(re.findall(r"[^\W_]+", query.lower()))
    if not terms:
        return []
    any_term = " OR ".join(f'"{term}"' for term in terms)
    with closing(sqlite3.connect(":memory:")) as connection:
        connection.execute("CREATE VIRTUAL TABLE documents USING fts5(title, text, tokenize = 'porter unicode61')")
        rows = [(index, *document) for index, document in enumerate(documents)]
        connection.executemany("INSERT INTO documents (rowid, title, text) VALUES (?, ?, ?)", rows)
        select = "SELECT rowid FROM documents WHERE documents MATCH ? ORDER BY bm25(documents, ?, 1), rowid"
        return [index for (index,) in connection.execute(select, (any_term, TITLE_WEIGHT))]
