"""Scores short texts with SQLite's full-text search, in memory, whichever database the gateway uses."""

import sqlite3
import threading
import weakref
from collections.abc import Sequence


class TextIndex:
    """Words match by their English stems. Any thread may use it."""

    def __init__(self, texts: Sequence[str]) -> None:
        self._lock = threading.Lock()
        self._connection = sqlite3.connect(":memory:", check_same_thread=False)
        weakref.finalize(self, self._connection.close)

        # FTS5 gives no weight to a word that half of all texts have, as "task" may be in a tracker's tools.
        # So there are as many more that no phrase matches. They are as long, since BM25 goes by the mean length.
        padding = ["\ue000 " * len(text.split()) for text in (*texts, "")]
        with self._connection as connection:
            connection.execute("CREATE VIRTUAL TABLE texts USING fts5(text, tokenize = 'porter unicode61')")
            connection.executemany("INSERT INTO texts (rowid, text) VALUES (?, ?)", enumerate([*texts, *padding]))

    def scores(self, phrase: str) -> dict[int, float]:
        """The BM25 score of each text that has the phrase, which is letters and digits, by its position."""
        with self._lock:
            found = self._connection.execute("SELECT rowid, -rank FROM texts WHERE texts MATCH ?", (f'"{phrase}"',))
            return dict(found)
