"""The paths that a file tool has shown to exist. A listing gives only names, and an action takes a whole path."""

import re
from collections.abc import Iterator
from typing import Any

from counterfoil.catalog.vocabulary import built_in_vocabulary, singular
from counterfoil.outcomes.reader import read_outcome
from counterfoil.outcomes.states import Status
from counterfoil.util import jsontext
from counterfoil.util.jsontext import JsonObject
from counterfoil.util.redaction import words
from counterfoil.util.values import text_of

MAX_PATH = 4096
MAX_DEPTH = 30

_FOLDER_NOUNS = frozenset({"dir", "directory", "folder"})
_PATH_WORDS = frozenset({"destination", "filename", "filepath", "path", *_FOLDER_NOUNS})
# A success of one of these says nothing of the path that it was given.
_DOUBTFUL_WORDS = frozenset("check exist find glob grep search".split())
# As the reference filesystem server lists a folder, with or without sizes.
_ENTRY = re.compile(r"^\[(?:FILE|DIR)\] (.+?)(?: +[0-9.]+ [KMGT]?B)? *$", re.MULTILINE)


def is_file_tool(tool: str) -> bool:
    return not {"file", *_FOLDER_NOUNS}.isdisjoint(map(singular, words(tool)))


def paths_shown(tool: str, arguments: JsonObject, result: JsonObject) -> Iterator[str]:
    """The path that a successful call read or wrote, and those of the entries that it listed there."""
    if not is_file_tool(tool) or not _DOUBTFUL_WORDS.isdisjoint(map(singular, words(tool))):
        return
    given = [value for name, value in arguments.items() if not _PATH_WORDS.isdisjoint(words(name[:60])[-1:])]
    paths = [path for path in given if isinstance(path, str) and 0 < len(path) <= MAX_PATH]
    if len(paths) != 1 or "delete" in built_in_vocabulary().tool_effects(tool):
        return
    text = text_of(result)
    first_line = text.lstrip()[:500].partition("\n")[0]
    if read_outcome({"content": [{"type": "text", "text": first_line}]}, tool, {}) is not Status.SUCCEEDED:
        return

    yield paths[0]
    if not _FOLDER_NOUNS.isdisjoint(words(tool)):
        folder = paths[0].rstrip("/")
        for name in (*_ENTRY.findall(text), *_tree_paths(jsontext.embedded(text), 0)):
            yield from (name, f"{folder}/{name}")


def _tree_paths(entries: Any, depth: int) -> Iterator[str]:
    """Each entry has a `name`, and a folder has `children`."""
    for entry in entries if isinstance(entries, list) and depth < MAX_DEPTH else ():
        if isinstance(entry, dict) and isinstance(entry.get("name"), str):
            yield entry["name"]
            yield from (f"{entry['name']}/{path}" for path in _tree_paths(entry.get("children"), depth + 1))
