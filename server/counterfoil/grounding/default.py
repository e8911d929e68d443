"""Where the gateway sees all that the model saw, an action's ids must be grounded with no policy written."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property

from counterfoil.catalog import schemas
from counterfoil.catalog.policy import Policy
from counterfoil.grounding import targets, values
from counterfoil.grounding.ids import values_in
from counterfoil.grounding.values import Given
from counterfoil.util.jsontext import JsonObject, leaves
from counterfoil.util.paths import ParameterPath, format_path
from counterfoil.util.values import scalars

_PADDED_NUMBER = re.compile(r"0+([0-9]+)|[a-z]+[-_]?([0-9]{3,})")
_EXAMPLE = re.compile(r"0{4,}[0-9]{1,2}|12345(?:6|67|678|6789)?")


@dataclass(frozen=True)
class DefaultGrounding:
    definitions: Mapping[str, JsonObject]
    """Of the tools that the model was offered, by name."""
    user_text: str
    may_be_abridged: bool = False
    """Saved conversations often leave out their tools' parameters."""

    def also_defining(self, definitions: Mapping[str, JsonObject]) -> "DefaultGrounding":
        """For tools that the model has found by searching."""
        return replace(self, definitions={**definitions, **self.definitions})

    def needed(
        self, tool: str, policy: Policy, arguments: JsonObject, *, has_failed: bool = False
    ) -> list[tuple[str, str]]:
        """As `grounding.needed`. Nobody asked for this check, so it leaves out more that a reader could have known."""
        definition = self.definitions.get(tool, {})
        found = []
        for path, value in targets.existing_ids(tool, definition, policy.effect, arguments):
            if value in values.supplied(policy, path) or self._was_typed(value):
                continue
            if self._is_defined(value, definition):
                continue
            # The missing definition may have had the value, so it takes a record changed by an id that is no example.
            if self._is_missing(definition, path) and (has_failed or _EXAMPLE.fullmatch(value)):
                continue
            found.append((format_path(path), value))
        return found

    def _is_missing(self, definition: JsonObject, path: ParameterPath) -> bool:
        schema = definition.get("parameters")
        return self.may_be_abridged and not (isinstance(schema, dict) and schemas.locate(schema, path[:1]))

    def _was_typed(self, value: str) -> bool:
        """People type ids loosely: in lower case, or with no `#`, prefix or leading zeros."""
        bare = value.casefold().lstrip("#")
        number = _PADDED_NUMBER.fullmatch(bare)
        return bare in self._typed or bool(number and (number[1] or number[2]) in self._typed)

    def _is_defined(self, value: str, definition: JsonObject) -> bool:
        is_small_number = value.isdigit() and len(value) < 4  # other tools' limits and examples are full of those
        return value in (_values_in(definition) if is_small_number else self._defined)

    @cached_property
    def _typed(self) -> Given:
        return Given(self.user_text.casefold())

    @cached_property
    def _defined(self) -> set[str]:
        return _values_in(list(self.definitions.values()))


def _values_in(definition: object) -> set[str]:
    """In its descriptions and its choices, and not in a bound such as `"minimum": 1`."""
    texts = [leaf for leaf in leaves(definition) if isinstance(leaf, str)]
    return {value for text in texts for value in values_in(text)} | set(scalars(_choices(definition)))


def _choices(node: object) -> list[object]:
    if isinstance(node, list):
        return [choice for item in node for choice in _choices(item)]
    if not isinstance(node, dict):
        return []
    own = [node[keyword] for keyword in ("enum", "const", "default", "examples") if keyword in node]
    return own + _choices(list(node.values()))
