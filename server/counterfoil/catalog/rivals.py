"""Keeps a policy with the right tool when a new tool has a rival: another source's tool of the same name."""

import shlex
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from counterfoil.catalog.names import made_name
from counterfoil.catalog.policy.model import Policy, config_layers
from counterfoil.catalog.tool import Policies, Tool, ToolRecord, build_tool


@dataclass(frozen=True)
class Lineup:
    """This node's sources."""

    order: Sequence[str]
    """As in the config."""
    settled: Collection[str]
    """Those that have listed their tools, or have been found to be down."""

    def before(self, source: str) -> Sequence[str]:
        return self.order[: self.order.index(source)] if source in self.order else self.order


def must_wait(source: str, prefix: str, source_name: str, lineup: Lineup, policies: Policies) -> bool:
    """Whether the name brings a policy with it, and may yet go to a source that comes earlier in the config."""
    if all(earlier in lineup.settled for earlier in lineup.before(source)):
        return False
    own_layers = config_layers(policies, prefix + source_name)
    return own_layers != config_layers(policies, made_name(source, prefix, source_name))


def conceded_names(source: str, prefix: str, source_names: Collection[str], policies: Policies) -> set[str]:
    """The own names that the config expects to be taken, since it has a table for the tool's made name."""
    own_names = {prefix + source_name for source_name in source_names}
    made_names = {prefix + source_name: made_name(source, prefix, source_name) for source_name in source_names}
    return {own for own, made in made_names.items() if made in policies and made not in own_names}


def held(
    record: ToolRecord, prefix: str, stored: Iterable[ToolRecord], lineup: Lineup, policies: Policies
) -> Tool | None:
    """The new tool on hold, if it lacks a guard that may be meant for it."""
    tool = build_tool(record, policies)
    for rival in _rivals(record, prefix, stored, lineup):
        has_left = rival.source not in lineup.order
        # A table under the new name shows that the config was written with that name in mind.
        name = record.name if record.name in policies else rival.name
        overrides = rival.overrides if has_left else {}
        guarded = build_tool(replace(record, name=name, overrides=overrides), policies).policy
        if lost := lost_guards(guarded, tool.policy):
            advice = _after_leaving(record, rival, lost) if has_left else _after_overtaking(record, rival, lost)
            # A refused call is traced too, so it is masked as either policy asks.
            applied = tool.applied.model_copy(update={"redact": [*tool.applied.redact, *guarded.redact]})
            return replace(tool, applied=applied, blocked=advice)
    return None


def _rivals(record: ToolRecord, prefix: str, stored: Iterable[ToolRecord], lineup: Lineup) -> Iterator[ToolRecord]:
    own_name = prefix + record.source_name
    for other in stored:
        if other.source == record.source or other.source in lineup.before(record.source):
            continue
        has_its_name = other.name == own_name
        has_left = other.source not in lineup.order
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
        "fixed": not before.fixed.items() <= after.fixed.items(),
    }
    for field in ("require_approval", "require_receipt", "pin", "confirm", "failed_if", "grounds"):
        is_lost[field] = bool(getattr(before, field)) and not getattr(after, field)
    for field in ("grounded", "redact"):
        is_lost[field] = not set(getattr(before, field)) <= set(getattr(after, field))
    return sorted(field for field, lost in is_lost.items() if lost)


def _after_leaving(record: ToolRecord, rival: ToolRecord, lost: list[str]) -> str:
    return (
        f"it lacks the guards ({', '.join(lost)}) of {rival.name}, whose source {rival.source} has left the config. "
        f'If that source was renamed, set `renamed_from = "{rival.source}"` on {record.source} and reload. '
        f"If not, run `counterfoil sources forget {shlex.quote(rival.source)}`."
    )


def _after_overtaking(record: ToolRecord, rival: ToolRecord, lost: list[str]) -> str:
    return (
        f"its source comes first in the config, but {rival.source} already has the name {rival.name} "
        f"and that name's guards ({', '.join(lost)}). Check which tool they are meant for, "
        f"give this one a table [tools.{record.name}], even an empty one, and run `counterfoil sources reload`."
    )
