"""Finds out when this node cannot enforce a tool's stored revision, because its config or its source differs.

Nodes share one database, and a receipt names the revision that the call was checked against. So such a node refuses
the tool's calls.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from counterfoil.catalog import schemas
from counterfoil.catalog.policy import Policies
from counterfoil.catalog.tool import Offer, Tool, ToolRecord, build_tool, offered

OTHER_CONFIG = (
    "this node's config gives it another policy than the stored revision has. "
    "Give every node the same config, then run `counterfoil sources reload`."
)
OTHER_SOURCE = (
    "this node's source does not offer it as the stored revision defines it. "
    "Give every node the same version and config of the source, then run `counterfoil sources reload`."
)


@dataclass(frozen=True)
class Listing:
    """What one of this node's own sources last listed."""

    offers: Mapping[str, Offer]
    """By the source's name for the tool."""
    is_whole: bool
    """False if the source may have more tools, since its listing was cut short."""

    def lacks(self, source_name: str) -> bool:
        return self.is_whole and source_name not in self.offers


NOT_LISTED_YET = Listing({}, is_whole=False)


def is_as_offered(record: ToolRecord, offer: Offer) -> bool:
    return record.listed and record.definition == offer.definition and record.declared == offer.declared


def listing_conflicts(stored: Tool, listing: Listing, policies: Policies) -> bool:
    """Whether this node's source lacks the tool, or offers it with other parameters or guards.

    Wording alone is no conflict unless it is pinned, since a description may hold a host name or a time.
    """
    if stored.blocked or not stored.record.listed:
        return False
    offer = listing.offers.get(stored.record.source_name)
    if not offer:
        return listing.is_whole
    if is_as_offered(stored.record, offer):
        return False
    own = build_tool(offered(stored.record, offer, policies), policies)
    has_other_policy = own.policy != stored.policy or own.grounds_by_default != stored.grounds_by_default
    return bool(own.blocked) or has_other_policy or _parameters(own) != _parameters(stored)


def with_look_up_mismatches(tools: dict[str, Tool]) -> dict[str, Tool]:
    """An action must not be sent if its read-back would then be refused, or be held without its preview."""
    checked = dict(tools)
    for name, tool in tools.items():
        for rule in (tool.policy.confirm, tool.policy.preview):
            if tool.mismatch or not rule or not rule.tool:
                continue
            look_up = tools.get(rule.tool)
            if look_up and look_up.mismatch:
                checked[name] = replace(tool, mismatch=f"it needs the look-up {look_up.name}, and {look_up.mismatch}")
    return checked


def _parameters(tool: Tool) -> tuple[set[object], set[str]]:
    """All of them, and the required ones."""
    return set(schemas.parameter_paths(tool.source_schema)), set(schemas.required(tool.source_schema))
