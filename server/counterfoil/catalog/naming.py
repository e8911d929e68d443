"""Chooses the names under which tools are advertised.

A tool gets its own name, after its source's prefix. If that is taken or not valid, it gets a generated one, such as
`github_search`. Policies go by name, so when two sources have a tool of one name, a policy could reach the wrong one.
The rules here prevent that: a new tool waits for earlier sources to list theirs, and is put on hold if it lacks a guard
that may be meant for it.
"""

import hashlib
import re
import shlex
from collections.abc import Collection, Container, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import count

from counterfoil.catalog.policy import Policies, Policy, config_layers, is_valid_name
from counterfoil.catalog.tool import Tool, ToolRecord, build_tool
from counterfoil.util import jsontext

MAX_GENERATED_NAME = 48  # This leaves room for the prefix that an assistant adds.
_HASH_LENGTH = 8


def choose_name(source: str, prefix: str, source_name: str, taken: Container[str]) -> str:
    return next(name for name in _candidates(source, prefix, source_name) if is_valid_name(name) and name not in taken)


def generated_name(source: str, prefix: str, source_name: str) -> str:
    """What a tool is called if its own name is taken."""
    return choose_name(source, prefix, source_name, taken={prefix + source_name})


def choose_names(source: str, prefix: str, source_names: Iterable[str], taken: set[str]) -> dict[str, str]:
    """By the source's name for each tool."""

    def loses_own_name(source_name: str) -> bool:
        return choose_name(source, prefix, source_name, taken) != prefix + source_name

    given = set(taken)
    names = {}
    # Those that can keep their own name go first, so that no generated name takes it.
    for source_name in sorted(source_names, key=loses_own_name):
        names[source_name] = choose_name(source, prefix, source_name, given)
        given.add(names[source_name])
    return names


def kept_name(old: str, new: str, own: str, configured: Container[str]) -> str:
    """Which name a tool keeps, if it got one before its source was renamed and one after."""
    if old in configured:
        return old
    if new == own or new in configured:
        return new
    return old


def _candidates(source: str, prefix: str, source_name: str) -> Iterator[str]:
    yield prefix + source_name
    generated = re.sub(r"[^A-Za-z0-9_-]+", "_", f"{source}_{source_name}")
    if len(generated) <= MAX_GENERATED_NAME:
        yield generated
    shortened = generated[: MAX_GENERATED_NAME - _HASH_LENGTH - 1]
    for attempt in count():
        digest = hashlib.sha256(jsontext.dumps([source, source_name, attempt]).encode()).hexdigest()
        yield f"{shortened}_{digest[:_HASH_LENGTH]}"


@dataclass(frozen=True)
class SourceOrder:
    """This node's sources. If two want the same name, the one that comes first gets it."""

    names: Sequence[str]
    """As in the config."""
    started: Collection[str]
    """Those that have listed their tools, or have been found to be down."""

    def before(self, source: str) -> Sequence[str]:
        if source not in self.names:
            return self.names
        return self.names[: self.names.index(source)]


def must_wait(source: str, prefix: str, source_name: str, sources: SourceOrder, policies: Policies) -> bool:
    """Whether the name brings a policy with it, and may yet go to a source that comes earlier in the config."""
    if all(earlier in sources.started for earlier in sources.before(source)):
        return False
    own_layers = config_layers(policies, prefix + source_name)
    return own_layers != config_layers(policies, generated_name(source, prefix, source_name))


def names_left_for_others(source: str, prefix: str, source_names: Collection[str], policies: Policies) -> set[str]:
    """The own names that the config expects another source to take, since it has a table for the generated name."""
    own_names = {prefix + source_name for source_name in source_names}
    left = set()
    for source_name in source_names:
        generated = generated_name(source, prefix, source_name)
        if generated in policies and generated not in own_names:
            left.add(prefix + source_name)
    return left


def hold_if_unguarded(
    record: ToolRecord, prefix: str, stored: Iterable[ToolRecord], sources: SourceOrder, policies: Policies
) -> Tool | None:
    """The new tool on hold, if a stored tool of the same name has a guard that may be meant for this one."""
    tool = build_tool(record, policies)
    for other in _same_named(record, prefix, stored, sources):
        has_left = other.source not in sources.names
        # A table under the new name shows that the config was written with that name in mind.
        name = record.name if record.name in policies else other.name
        overrides = other.overrides if has_left else {}
        guarded = build_tool(replace(record, name=name, overrides=overrides), policies).policy
        lost = lost_guards(guarded, tool.policy)
        if not lost:
            continue
        advise = _advice_if_source_left if has_left else _advice_if_name_taken
        return replace(tool.also_masking(guarded.redact), blocked=advise(record, other, lost))
    return None


def _same_named(
    record: ToolRecord, prefix: str, stored: Iterable[ToolRecord], sources: SourceOrder
) -> Iterator[ToolRecord]:
    """The stored tools, of later or removed sources, whose policy may be meant for this one."""
    own_name = prefix + record.source_name
    for other in stored:
        if other.source == record.source or other.source in sources.before(record.source):
            continue
        has_its_name = other.name == own_name
        has_left = other.source not in sources.names
        is_namesake = other.source_name == record.source_name
        # Under its own name, only an equal definition suggests that it is the same tool with another prefix.
        may_be_the_same = record.name != own_name or other.definition == record.definition
        if has_its_name or (has_left and is_namesake and may_be_the_same):
            yield other


def lost_guards(before: Policy, after: Policy) -> list[str]:
    """The fields in which the second policy protects less than the first."""
    is_lost = {
        "enabled": after.enabled and not before.enabled,
        "repeat": before.repeat == "guard" and after.repeat != "guard",
        "rate_limit": before.rate_limit not in (None, "none") and after.rate_limit in (None, "none"),
        "rules": any(rule not in after.rules for rule in before.rules if rule.then != "allow"),
        "fixed": not before.fixed.items() <= after.fixed.items(),
    }
    for field in ("require_approval", "require_receipt", "pin", "confirm", "failed_if", "grounds"):
        is_lost[field] = bool(getattr(before, field)) and not getattr(after, field)
    for field in ("grounded", "redact"):
        is_lost[field] = not set(getattr(before, field)) <= set(getattr(after, field))
    return sorted(field for field, lost in is_lost.items() if lost)


def _advice_if_source_left(record: ToolRecord, other: ToolRecord, lost: list[str]) -> str:
    return (
        f"it lacks the guards ({', '.join(lost)}) of {other.name}, whose source {other.source} has left the config. "
        f'If that source was renamed, set `renamed_from = "{other.source}"` on {record.source} and reload. '
        f"If not, run `counterfoil sources forget {shlex.quote(other.source)}`."
    )


def _advice_if_name_taken(record: ToolRecord, other: ToolRecord, lost: list[str]) -> str:
    return (
        f"its source comes first in the config, but {other.source} already has the name {other.name} "
        f"and that name's guards ({', '.join(lost)}). Check which tool they are meant for, "
        f"give this one a table [tools.{record.name}], even an empty one, and run `counterfoil sources reload`."
    )
