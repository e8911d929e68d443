"""Finds the tools that match a text."""

from collections.abc import Sequence

from counterfoil.catalog import schemas
from counterfoil.catalog.tool import Tool
from counterfoil.storage.search import rank
from counterfoil.util.redaction import words

MAX_DESCRIPTION = 2000
MAX_QUERY = 4000


def rank_tools(tools: Sequence[Tool], query: str) -> list[str]:
    """The names of those that share a word with `query`, best first."""
    documents = []
    for tool in tools:
        description = (tool.advertised.get("description") or "")[:MAX_DESCRIPTION]
        parameters = " ".join(schemas.properties(tool.advertised["inputSchema"]))
        documents.append((" ".join(words(tool.name)), f"{description} {' '.join(words(parameters))}"))
    return [tools[index].name for index in rank(documents, query[:MAX_QUERY])]
