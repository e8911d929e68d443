"""Drafts each tool's policy, and writes drafts as TOML."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from counterfoil.catalog.behaviour import rest_facts
from counterfoil.catalog.tool import Tool
from counterfoil.catalog.vocabulary import READ, built_in_vocabulary
from counterfoil.drafts import ids
from counterfoil.drafts.read_backs import NoConfirmation, deleted_if, find_pair
from counterfoil.util import toml
from counterfoil.util.jsontext import JsonObject
from counterfoil.util.paths import format_path
from counterfoil.util.redaction import words

LEGEND = """\
grounded         Refuses an id that no tool's result has shown to the agent.
confirm          Reads the record back, and reports success only if it is gone.
preview          Shows the real record to whoever approves the call.
require_approval Holds each call until a person approves it. Remove its # to ask for that."""


@dataclass
class Draft:
    """Only what a tool's policy does not have yet."""

    tool: str
    fields: JsonObject = field(default_factory=dict)
    offers_approval: bool = False
    look_up: JsonObject | None = None
    """For a destructive tool: the look-up that fetches its record, as `preview` would name it."""
    gaps: list[str] = field(default_factory=list)
    """What could not be worked out for a destructive tool, and why."""

    @property
    def guards(self) -> bool:
        return "grounded" in self.fields or "confirm" in self.fields


def draft_policies(tools: Sequence[Tool]) -> list[Draft]:
    """Deletes come first. One draft may depend on another, which turns an action that only reads into a look-up."""
    usable = sorted(filter(_is_usable, tools), key=lambda tool: not tool.deletes)
    look_ups: defaultdict[str, list[Tool]] = defaultdict(list)
    for tool in usable:
        if not tool.policy.require_receipt or _only_reads(tool):
            look_ups[tool.source].append(tool)
    drafts = [_draft(tool, look_ups[tool.source]) for tool in usable]
    # A config would read `${` as a variable.
    return [draft for draft in drafts if (draft.fields or draft.gaps) and "${" not in str(draft.fields)]


def draft_for(tool: Tool, tools: Sequence[Tool]) -> Draft:
    """One that can be applied alone."""
    same_source = [each for each in tools if each.source == tool.source and _is_usable(each)]
    return _draft(tool, [each for each in same_source if not each.policy.require_receipt])


def as_toml(drafts: Sequence[Draft]) -> str:
    tables = []
    for draft in drafts:
        lines = [toml.line(name, value) for name, value in draft.fields.items()]
        if draft.offers_approval:
            lines.append("# require_approval = true")
        tables.append("\n".join([f"[tools.{draft.tool}]", *lines]))
    return "\n\n".join(tables)


def _draft(tool: Tool, look_ups: Sequence[Tool]) -> Draft:
    draft = Draft(tool.name)
    policy = tool.policy
    if _only_reads(tool):
        draft.fields["require_receipt"] = False
    if not tool.has_effect:
        return draft

    is_destructive = tool.deletes or tool.is_unguarded
    if not policy.grounded and tool.grounds_by_default:
        paths = ids.record_parameters(tool) if ids.changes_a_record(tool) else []
        if paths and ids.can_be_looked_up(tool, look_ups):
            draft.fields["grounded"] = [format_path(path) for path in paths]
        elif is_destructive:
            reason = "no look-up shows its id" if paths else "no parameter names a record that must exist"
            draft.gaps.append(f"No `grounded`, because {reason}")
    if not is_destructive:
        return draft

    pair = find_pair(tool, look_ups)
    draft.look_up = pair.as_rule() if pair else None
    if tool.deletes and not policy.confirm:
        try:
            rule = deleted_if(tool, pair)
            draft.fields["confirm"] = {"that": rule} | (pair.as_rule() if pair else {})
        except NoConfirmation as why:
            draft.gaps.append(f"No `confirm`, because {why}")
    if pair and not policy.preview:
        draft.fields["preview"] = pair.as_rule()
    draft.offers_approval = not policy.require_approval
    return draft


def _only_reads(tool: Tool) -> bool:
    """It is an action only for want of a hint. A POST that gets a token or a link has made one."""
    is_by_default = "require_receipt" not in {*tool.configured, *tool.record.overrides}
    is_issuing = rest_facts(tool.record.definition) and {"token", "url", "link"}.intersection(words(tool.name))
    if not tool.policy.require_receipt or not is_by_default or is_issuing:
        return False
    return tool.effect == READ and not _ends_in_an_action(tool.record.source_name)


def _ends_in_an_action(name: str) -> bool:
    """As `find_replace` does, and `get_order` does not."""
    vocabulary = built_in_vocabulary()
    return any(word in vocabulary.effects and word not in vocabulary.nounlike for word in words(name)[-1:])


def _is_usable(tool: Tool) -> bool:
    return tool.policy.enabled and not tool.blocked
