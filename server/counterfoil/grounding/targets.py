"""Which of an action's arguments name the record that it acts on."""

import re
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

from counterfoil.catalog import schemas
from counterfoil.catalog.behaviour import OPERATION_PARAMETERS
from counterfoil.catalog.vocabulary import built_in_vocabulary, singular
from counterfoil.grounding.ids import RECORD_NOUNS
from counterfoil.util.jsontext import JsonObject
from counterfoil.util.paths import EACH, ParameterPath
from counterfoil.util.redaction import is_id_field, words
from counterfoil.util.values import scalars

_NEW_VALUE_NAMES = frozenset(
    "action active amount body brightness comment content count data description enabled level message mode note "
    "position priority quantity reason replicas role setting state status temperature text value volume".split()
)
_SWITCH_WORDS = frozenset("on off true false yes no enable disable enabled disabled open closed".split())
_MINTED_WORDS = frozenset(
    "call correlation dedup dedupe deduplication external idempotency mutation new nonce op operation req "
    "request span trace".split()
)
_CREATING_VERBS = frozenset("add create insert put register save store upsert write".split())
_MOVES_MONEY = frozenset({"refund", "charge"})
_ANSWERS = frozenset("comment forward reply resend respond".split())
_ID_WORDS = frozenset("gid guid id identifier ids iid pk sid uid uuid uuids".split())
_REFERENCE_WORDS = frozenset("key no number reference".split())
CONSTANT_NOUNS = frozenset("color country currency language locale model timezone".split())
_FREE_FORM = frozenset("config content context meta metadata _meta plan settings steps todos".split())
_NO_ID = frozenset({"-1", "0", "none", "null"})
# Names that APIs take in place of an id, and Gmail's own labels.
_ALIAS = re.compile(
    r"|\*|@?(?:all|current|default|latest|me|primary|root|self)"
    r"|draft|important|inbox|sent|spam|starred|trash|unread|category_[a-z]+",
    re.IGNORECASE,
)


def record_named(tool: str, effect: str | None, schema: JsonObject, arguments: JsonObject) -> JsonObject:
    """The arguments that say which record a call changes, as against how."""
    if not _acts_on_one_record(tool, effect):
        return arguments  # a second message to a channel does not change the first
    ids = [name for name in arguments if is_id_parameter(tool, name, arguments[name]) and not is_minted(tool, name)]
    names = [name for name in ids if is_own_id(tool, name)]
    if not names:
        names = _without_new_values(tool, schema, arguments) if sets_a_state(tool, effect) else ids or list(arguments)
    return {name: arguments[name] for name in names}


@lru_cache(1024)
def _acts_on_one_record(tool: str, effect: str | None) -> bool:
    deletes = "delete" in built_in_vocabulary().tool_effects(tool, effect)
    return sets_a_state(tool, effect) or deletes or not _MOVES_MONEY.isdisjoint(words(tool))


def _without_new_values(tool: str, schema: JsonObject, arguments: JsonObject) -> list[str]:
    names = [name for name, value in arguments.items() if not _is_new_value(tool, name, value)]
    declared = [name for name in schemas.properties(schema) if name in names] or sorted(names, reverse=True)
    required = [name for name in declared if name in schemas.required(schema)] or declared
    if len(names) == len(arguments) and len(required) > 1:
        return required[:-1]  # the value comes last, as in deploy(service, version)
    return names


def sets_a_state(tool: str, effect: str | None) -> bool:
    """Whether one of its calls may undo another."""
    effects = built_in_vocabulary().tool_effects(tool, effect)
    return not effects or ("update" in effects and "send" not in effects)


def is_own_id(tool: str, parameter: str) -> bool:
    """`id` and `task_id` are update_task's own, and `assignee_id` is not."""
    nouns = [singular(word) for word in words(parameter) if word not in _ID_WORDS | _REFERENCE_WORDS | {"or"}]
    return not nouns or nouns[-1] in map(singular, words(tool))


def _is_new_value(tool: str, parameter: str, value: Any) -> bool:
    if isinstance(value, bool) or (isinstance(value, str) and value.lower() in _SWITCH_WORDS):
        return True
    last_word = words(parameter)[-1:]
    is_what_it_sets = "set" in words(tool) and last_word == words(tool)[-1:]
    return is_what_it_sets or not _NEW_VALUE_NAMES.isdisjoint(last_word)


def created_ids(tool: str, arguments: JsonObject) -> list[str]:
    """Those that the caller chose for a new record. Once the call has succeeded, they are real."""
    if not may_create(tool):
        return []
    return list(scalars([value for name, value in arguments.items() if is_id_field(name) and is_own_id(tool, name)]))


def existing_ids(
    tool: str, definition: JsonObject, effect: str | None, arguments: JsonObject
) -> Iterator[tuple[ParameterPath, str]]:
    """For an action that changes or deletes a record: each id in its arguments that must be an existing record's."""
    operation = _operation(arguments)
    if not changes_a_record(tool, definition, effect, operation):
        return
    creates = may_create(tool) and not operation
    for path, value in _id_arguments(tool, arguments, ()):
        name = str(path[-1])
        is_own = is_own_id(tool, name)
        if is_minted(tool, name) or (creates and is_own) or CONSTANT_NOUNS.intersection(words(name)):
            continue
        for text in scalars(value):
            clears_it = not is_own and text.casefold() in _NO_ID
            if not clears_it and not _ALIAS.fullmatch(text.strip()):
                yield path, text


def _operation(arguments: JsonObject) -> str | None:
    """The verb in an argument such as `action="delete"`."""
    for name, value in arguments.items():
        if name in OPERATION_PARAMETERS and isinstance(value, str):
            return _first_verb(value)
    return None


def _first_verb(text: str) -> str | None:
    return built_in_vocabulary().verb_of("".join(words(text[:40])[:1]))


def changes_a_record(tool: str, definition: JsonObject, effect: str | None, operation: str | None) -> bool:
    vocabulary = built_in_vocabulary()
    if not effect and (_MOVES_MONEY.intersection(words(tool)) or _ANSWERS.intersection(vocabulary.tool_verbs(tool))):
        return True
    # Where the name does not say, as with manage_task, its description may.
    described = _first_verb(str(definition.get("description") or ""))
    effects = vocabulary.tool_effects(tool, effect or operation) or vocabulary.effects.get(described or "", ())
    if effects:
        return "update" in effects or "delete" in effects
    annotations = definition.get("annotations")
    return isinstance(annotations, dict) and annotations.get("destructiveHint") is True


def may_create(tool: str) -> bool:
    """Whether the record's own id may be a new one."""
    is_for_a_part = "to" in words(tool)  # add_to_list
    return not is_for_a_part and bool(_CREATING_VERBS.intersection(words(tool)))


def _id_arguments(tool: str, value: Any, path: ParameterPath) -> Iterator[tuple[ParameterPath, Any]]:
    if isinstance(value, list):
        for item in value:
            yield from _id_arguments(tool, item, (*path, EACH))
    elif isinstance(value, dict):
        for name, item in value.items():
            is_new = _CREATING_VERBS.intersection(words(name[:60])[:1]) or name.startswith("new")  # createSlide
            if is_id_parameter(tool, name, item):
                yield (*path, name), item
            elif name.lower() not in _FREE_FORM and not is_new:
                yield from _id_arguments(tool, item, (*path, name))


def is_id_parameter(tool: str, name: str, value: Any) -> bool:
    """A `number` or a `key` is an id for update_issue, and not for set_volume, a phone or a cache."""
    name_words = words(name[-60:])
    if not name_words:
        return False
    if name_words[-1] in _ID_WORDS or name_words[0] == "id" or name_words[-3:] == ["id", "or", "key"]:
        return "type" not in name_words
    if name_words[-1] not in _REFERENCE_WORDS:
        return False
    nouns = RECORD_NOUNS.intersection(map(singular, words(tool))) - {"contact", "account", "card", "room"}
    if len(name_words) == 1:
        return bool(nouns) and isinstance(value, int)
    return name_words[-2] in nouns


def is_minted(tool: str, parameter: str) -> bool:
    """Whether the caller makes this id up, as it does a request id. But cancel_request's is a record's."""
    tool_words = set(map(singular, words(tool)))
    if tool_words & {"approve", "deny", "reject"}:
        tool_words.add("request")
    return bool(_MINTED_WORDS.intersection(words(parameter)) - tool_words)
