"""Ranks tools by how well they match a request.

1. Each word of the request adds to a tool's score once: by BM25, for itself or for the best of its synonyms.
2. A tool loses if it is of another kind than was asked for, as a delete is for a question.
3. A tool that the request names comes first.
"""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence

from counterfoil.catalog import schemas
from counterfoil.search import wording
from counterfoil.storage.search import TextIndex
from counterfoil.util.jsontext import JsonObject

MAX_DESCRIPTION = 2000
MAX_QUERY = 4000

_FIELD_WEIGHTS = (1.0, 0.7, 0.5, 0.3)  # The name, the description's first sentence, the rest of it, the parameters.
_SYNONYM_WEIGHT = 0.7
_OTHER_KIND_WEIGHT = 0.5
_FEW_CHOICES = 12

_SENTENCE_END = re.compile(r"\.\s|\n")
_MARKUP = re.compile(r"https?://\S+|</?\w+>")


class ToolIndex:
    def __init__(self, definitions: Sequence[JsonObject]) -> None:
        """Takes tools as they are advertised. This is slow enough to belong in a thread."""
        self._names: list[str] = [definition["name"] for definition in definitions]
        texts = [_fields_of(definition) for definition in definitions]
        # An index for each field, or a long description would count against a match in the name.
        self._fields = [TextIndex([fields[number] for fields in texts]) for number in range(len(_FIELD_WEIGHTS))]
        self._kinds = [
            wording.kind_of_tool(name, opening, is_read_only=bool(tool.get("annotations", {}).get("readOnlyHint")))
            for tool, (name, opening, *_) in zip(definitions, texts, strict=True)
        ]

    def rank(self, query: str) -> list[str]:
        """The names of the tools that match, best first. A query with no words matches all."""
        query = query[:MAX_QUERY]
        terms = wording.terms_of(query)
        if not terms:
            return list(self._names)

        # 1.
        scores: defaultdict[int, float] = defaultdict(float)
        counted = set(terms)  # "Show and list" must not count twice for `get`.
        for term in terms:
            synonyms = wording.synonyms_of(term) - counted
            counted |= synonyms
            best = self._scores(term)
            for synonym in synonyms:
                for position, score in self._scores(synonym).items():
                    best[position] = max(best.get(position, 0), score * _SYNONYM_WEIGHT)
            for position, score in best.items():
                scores[position] += score

        # 2.
        wanted_kinds = wording.kinds_wanted(query, terms)
        for position in scores:
            if self._kinds[position] not in wanted_kinds:
                scores[position] *= _OTHER_KIND_WEIGHT

        # 3.
        named = self._named_in(query)
        best_first = sorted(scores.keys() | named, key=lambda each: (each not in named, -scores[each], each))
        return [self._names[position] for position in best_first]

    def _scores(self, phrase: str) -> dict[int, float]:
        scores: defaultdict[int, float] = defaultdict(float)
        for field, weight in zip(self._fields, _FIELD_WEIGHTS, strict=True):
            for position, score in field.scores(phrase).items():
                scores[position] += score * weight
        return scores

    def _named_in(self, query: str) -> set[int]:
        """A name of one word, such as `search`, counts only if it is the whole query."""
        written = {token.lower() for token in re.findall(r"[\w-]+", query) if len(wording.split(token)) > 1}
        written.add(query.strip().lower())
        return {position for position, name in enumerate(self._names) if name.lower() in written}


def _fields_of(definition: JsonObject) -> list[str]:
    description = _MARKUP.sub(" ", (definition.get("description") or "")[:MAX_DESCRIPTION]).strip()
    opening, *rest = _SENTENCE_END.split(description, maxsplit=1)
    title = (definition.get("title") or "")[:MAX_DESCRIPTION]
    parameters = " ".join(_parameter_words(definition["inputSchema"]))[:MAX_DESCRIPTION]
    texts = (definition["name"], opening if title in opening else f"{title} {opening}", "".join(rest), parameters)
    return [" ".join(wording.split(text)) for text in texts]


def _parameter_words(schema: JsonObject) -> Iterator[str]:
    """Their names, and the values of those that have only a few, such as a status."""
    for name, declared in schemas.properties(schema).items():
        yield name
        choices = declared.get("enum") if isinstance(declared, dict) else None
        if isinstance(choices, list) and len(choices) <= _FEW_CHOICES:
            yield from (choice for choice in choices if isinstance(choice, str))
