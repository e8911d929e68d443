"""Pairs an action with the look-up that fetches its record, and says what shows that the record is deleted."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from counterfoil.catalog import schemas
from counterfoil.catalog.behaviour import RestFacts, rest_facts
from counterfoil.catalog.tool import Tool
from counterfoil.catalog.vocabulary import built_in_vocabulary, singular
from counterfoil.drafts.ids import path_arguments
from counterfoil.util.jsontext import JsonObject
from counterfoil.util.redaction import is_secret_name, words

_GONE = "check_status == `404` || check_status == `410`"
_FETCHING_VERBS = frozenset("describe fetch get read retrieve show view".split())
_FILLERS = frozenset("a an by detail id info one the".split())
_SAYS_DELETE = re.compile(r"delet|remov|destroy|eras|purg", re.IGNORECASE)
_MAY_STAY = re.compile(
    r"\b(?:archiv(?:es|ed|ing)\b|soft\b|mark(?:s|ed)?\b.{0,40}\bas\b|deactivat|asynchronous|background|queued"
    r"|scheduled for|eventually|cancel|reset|revert)",
    re.IGNORECASE,
)
# A delete's other arguments may say which part or version goes. These do not.
_HARMLESS_WORDS = frozenset("comment force match message note notify reason".split())
_CHANGES_THE_KIND = frozenset("dry hard permanent permanently soft validate".split())


@dataclass(frozen=True)
class Pair:
    look_up: Tool
    arguments: dict[str, str]
    """Each of the look-up's parameters, and the action's that gives its value."""

    def as_rule(self) -> JsonObject:
        arguments = {name: f"arguments.{_field(source)}" for name, source in self.arguments.items()}
        return {"tool": self.look_up.name, "arguments": arguments}


class NoConfirmation(Exception):
    """Its text says why none can be drafted, in a phrase."""


def find_pair(action: Tool, look_ups: Sequence[Tool]) -> Pair | None:
    facts = rest_facts(action.record.definition)
    for look_up in look_ups:
        other = rest_facts(look_up.record.definition)
        if bool(facts) != bool(other):
            continue
        arguments = _by_path(facts, other) if facts and other else _by_name(action, look_up)
        if arguments is None:
            continue
        declared = schemas.properties(look_up.source_schema)
        if facts:  # Such as an API's version, or the team that the record is in.
            shared = [name for name in declared if name in schemas.properties(action.source_schema)]
            arguments = {name: name for name in shared if name not in arguments.values()} | arguments
        supplied = {*arguments, *look_up.policy.fixed, *look_up.policy.defaults}
        has_all = supplied.issuperset(schemas.required(look_up.source_schema))
        if arguments and has_all and all(_fits(action, own, look_up, name) for name, own in arguments.items()):
            return Pair(look_up, {name: arguments[name] for name in declared if name in arguments})
    return None


def deleted_if(action: Tool, pair: Pair | None) -> str:
    """A rule that takes only 404, 410 or the schema's own flag. Raises NoConfirmation."""
    if not pair:
        raise NoConfirmation("no look-up fetches just that record")
    facts = rest_facts(action.record.definition)
    read = rest_facts(pair.look_up.record.definition)
    flags = read.deleted_if if read else _flags_in(pair.look_up.record.definition.get("outputSchema") or {})
    by_flag = [_flag_rule(name, value) for name, value in flags.items()]
    if not facts:
        if not by_flag:
            raise NoConfirmation("its look-up does not say what it returns for a deleted record")
        return " || ".join(by_flag)

    if not facts.path.rstrip("/").endswith("}"):
        raise NoConfirmation("it empties something that stays in place")
    description, _, _route = str(action.record.definition.get("description")).rpartition(f"{facts.method} /")
    about = " ".join([*words(action.record.source_name), description])
    may_stay = facts.may_stay or not _SAYS_DELETE.search(about) or _MAY_STAY.search(about)
    others = [name for name in schemas.properties(action.source_schema) if name not in pair.arguments.values()]
    if (may_stay and not by_flag) or not all(_is_harmless(action, name) for name in others):
        raise NoConfirmation("the record may still be there afterwards")
    return " || ".join([_GONE, *by_flag])


def _by_path(action: RestFacts, look_up: RestFacts) -> dict[str, str] | None:
    """A GET of the same path, whatever each calls its parameters."""

    def shape(facts: RestFacts) -> str:
        return re.sub(r"\{[^{}]*\}", "{}", facts.path).rstrip("/")

    if look_up.method != "GET" or shape(look_up) != shape(action):
        return None
    return dict(zip(path_arguments(look_up), path_arguments(action), strict=True))


def _by_name(action: Tool, look_up: Tool) -> dict[str, str] | None:
    """`get_task` for `delete_task`, if it needs only what the action must be given."""
    name = look_up.record.source_name
    if _FETCHING_VERBS.isdisjoint(words(name)) or _nouns(name) != _nouns(action.record.source_name):
        return None
    given = schemas.required(action.source_schema)
    needed = schemas.required(look_up.source_schema)
    return {each: each for each in needed} if set(needed) <= set(given) else None


def _nouns(name: str) -> list[str]:
    verbs = built_in_vocabulary().tool_verbs(name)
    return [word for word in words(name) if word not in verbs and singular(word) not in _FILLERS]


def _fits(action: Tool, own: str, look_up: Tool, name: str) -> bool:
    """Whether every value of the action's parameter has a type that the look-up's takes."""

    def type_of(tool: Tool, parameter: str) -> Any:
        declared = schemas.properties(tool.source_schema).get(parameter)
        return declared.get("type") if isinstance(declared, dict) else None

    given = type_of(action, own)
    taken = type_of(look_up, name)
    return taken in (None, given) or (given, taken) == ("integer", "number")


def _is_harmless(action: Tool, parameter: str) -> bool:
    said = words(parameter)
    is_flag = schemas.properties(action.source_schema)[parameter].get("type") == "boolean"
    is_option = said[:1] == ["opt"] or parameter in ("fields", "pretty") or is_secret_name(parameter)
    return _CHANGES_THE_KIND.isdisjoint(said) and (is_flag or is_option or not _HARMLESS_WORDS.isdisjoint(said))


def _flags_in(schema: JsonObject) -> dict[str, Any]:
    """As `RestFacts.deleted_if`, from a tool's output schema."""
    flags: dict[str, Any] = {}
    for name, declared in schemas.properties(schema).items():
        for node in schemas.branches(schema, [declared] if isinstance(declared, dict) else []):
            choices = node.get("enum") if name in ("status", "state") else None
            if words(name) in (["deleted"], ["is", "deleted"]) and node.get("type") == "boolean":
                flags[name] = True
            elif isinstance(choices, list):
                flags.update((name, choice) for choice in choices if str(choice).lower() == "deleted")
    return flags


def _flag_rule(name: str, value: Any) -> str:
    if value is None:
        return f"check.{_field(name)}"
    literal = f"'{value}'" if isinstance(value, str) and value.isalpha() else "`true`"
    return f"check.{_field(name)} == {literal}"


def _field(name: str) -> str:
    """As JMESPath spells it."""
    return name if name.isidentifier() and name.isascii() else json.dumps(name)
