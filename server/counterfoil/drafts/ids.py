"""Which of a tool's parameters name a record that must exist already, and so can be `grounded`."""

import re
from collections.abc import Sequence

from counterfoil.catalog import schemas
from counterfoil.catalog.behaviour import RestFacts, rest_facts
from counterfoil.catalog.tool import Tool
from counterfoil.catalog.vocabulary import built_in_vocabulary, singular
from counterfoil.grounding import targets
from counterfoil.grounding.files import is_file_tool
from counterfoil.util.paths import EACH, ParameterPath
from counterfoil.util.redaction import words

MAX_DEPTH = 3

_NAME_WORDS = frozenset("email key login name slug username".split())
_LINK_ENDS = frozenset("from source target to".split())
_FILE_PARAMETERS = frozenset("file filename filepath path source src".split())
# Each of these may make the record that it names.
_MAY_CREATE = frozenset("ensure init replace set star follow subscribe".split())


def changes_a_record(tool: Tool) -> bool:
    name = tool.record.source_name
    facts = rest_facts(tool.record.definition)
    if tool.deletes or (facts and facts.method == "PATCH"):
        return True
    if not tool.has_effect or targets.may_create(name) or not _MAY_CREATE.isdisjoint(words(name)):
        return False
    if facts:
        return "update" in built_in_vocabulary().tool_effects(name, tool.effect)
    return targets.changes_a_record(name, tool.record.definition, tool.effect, None)


def record_parameters(tool: Tool) -> list[ParameterPath]:
    """Only the record's own. A look-up seldom repeats the id of its parent, which the user may just have typed."""
    facts = rest_facts(tool.record.definition)
    schema = tool.source_schema
    candidates = [path for path in schemas.parameter_paths(schema) if len(path) <= MAX_DEPTH and _is_free(tool, path)]
    in_path = path_arguments(facts) if facts else []
    if facts and in_path and (facts.path.rstrip("/").endswith("}") or not _own_ids(tool, candidates, in_path)):
        # A POST to a name, as in /tags/{name}, may create what it names.
        is_addressed = facts.path.rstrip("/").endswith("}") and facts.method != "POST"
        is_own = tool.deletes or is_addressed or _is_id(tool, (in_path[-1],))
        return [path for path in candidates if path == (in_path[-1],) and is_own]

    own = _own_ids(tool, candidates, in_path)
    required = [path for path in candidates if _is_required(tool, path)]
    ids = [path for path in required if _is_id(tool, path)]
    names = [path for path in required if _is_name(tool, path)]
    return own or names or ids


def path_arguments(facts: RestFacts) -> list[str]:
    return re.findall(r"\{([^{}]*)\}", facts.path)


def can_be_looked_up(tool: Tool, look_ups: Sequence[Tool]) -> bool:
    """If no look-up could show its id, `grounded` would refuse every call."""
    facts = rest_facts(tool.record.definition)
    if not facts:
        return bool(look_ups)
    before_id = facts.path.rpartition("{")[0] or facts.path
    collection = [singular(word) for word in words(re.sub(r"\{[^{}]*\}", "", before_id))][-1:]
    return any(collection and collection[0] in _subjects(look_up) for look_up in look_ups)


def _subjects(look_up: Tool) -> set[str]:
    facts = rest_facts(look_up.record.definition)
    return set(map(singular, words(f"{look_up.record.source_name} {facts.path if facts else ''}")))


def _own_ids(tool: Tool, candidates: Sequence[ParameterPath], in_path: Sequence[str]) -> list[ParameterPath]:
    """A bare `id` inside an object belongs to that object, which may be new."""
    name = tool.record.source_name
    ids = [path for path in candidates if _is_id(tool, path) and path[0] not in in_path]
    own = [path for path in ids if targets.is_own_id(name, str(path[-1]))]
    return [path for path in own if len(path) == 1 or (tool.deletes and _is_required(tool, path))]


def _is_id(tool: Tool, path: ParameterPath) -> bool:
    name = tool.record.source_name
    parameter = str(path[-1])
    is_made_up = targets.is_minted(name, parameter) or targets.CONSTANT_NOUNS.intersection(words(parameter))
    return targets.is_id_parameter(name, parameter, 0) and not is_made_up


def _is_name(tool: Tool, path: ParameterPath) -> bool:
    """Such as `entityNames`, or a file's `path`. In an update, a name is more often the new value."""
    name = tool.record.source_name
    said = [singular(word) for word in words(str(path[-1]))]
    if is_file_tool(name):
        is_new = not {"new", "destination", "dest", "to", "target"}.isdisjoint(said)
        return not _FILE_PARAMETERS.isdisjoint(said[-1:]) and not is_new and "repo" not in said
    if not tool.deletes:
        return False
    is_end_of_link = len(path) > 1 and len(said) == 1 and said[0] in _LINK_ENDS
    return is_end_of_link or not _NAME_WORDS.isdisjoint(said[-1:])


def _is_free(tool: Tool, path: ParameterPath) -> bool:
    """Whether the caller writes it, as a string or an integer or a list of those, with no choices to pick from."""
    root = tool.source_schema
    if str(path[0]) in (*tool.policy.fixed, *tool.policy.defaults):
        return False
    nodes = schemas.branches(root, schemas.locate(root, path))
    nodes += schemas.branches(root, schemas.below(nodes, EACH))
    if any(node.keys() & {"enum", "const", "default"} and node.get("default", 0) is not None for node in nodes):
        return False
    types = {name for node in nodes for name in _types_of(node)}
    return not any("properties" in node for node in nodes) and types.isdisjoint(("boolean", "object"))


def _is_required(tool: Tool, path: ParameterPath) -> bool:
    root = tool.source_schema
    for depth, step in enumerate(path):
        holders = schemas.branches(root, schemas.locate(root, path[:depth]))
        if step is not EACH and not any(step in schemas.required(holder) for holder in holders):
            return False
    return True


def _types_of(node: dict[str, object]) -> list[object]:
    declared = node.get("type")
    return declared if isinstance(declared, list) else [declared]
