"""The tools that this node serves now. They are in memory, so a call finds its tool without any I/O."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable, Collection
from datetime import datetime
from operator import attrgetter

from counterfoil.catalog import review
from counterfoil.catalog.mismatch import with_look_up_mismatches
from counterfoil.catalog.policy import Policies, config_layers
from counterfoil.catalog.tool import Tool, ToolRecord, build_tool
from counterfoil.errors import Problem, suggest
from counterfoil.util import clock
from counterfoil.util.jsontext import JsonObject

log = logging.getLogger(__name__)


class Catalog:
    """Only `CatalogSync` changes it, through `publish`."""

    def __init__(self) -> None:
        self._tools: dict[str, Tool] = {}
        self._policies: Policies = {}
        self._listing_changed = asyncio.Event()
        self.listing_version = 0
        """Rises whenever `listing` changes."""
        self.grounding_since: datetime | None = None
        """Since when some policy has had `grounded`. None while none has."""

    def get(self, name: str) -> Tool | None:
        return self._tools.get(name)

    def require(self, name: str) -> Tool:
        tool = self.get(name)
        if not tool:
            raise Problem("not_found", f"There is no tool {name[:100]!a}.{suggest(name, self._tools)}")
        return tool

    def all(self) -> list[Tool]:
        """In order of name, the disabled ones too."""
        return list(self._tools.values())

    def layers_for(self, may_use: Callable[[str], bool], name: str) -> list[JsonObject]:
        """The policy layers for a tool that a client runs itself. That may be one of ours, called through /mcp."""
        tool = self.get(name)
        if not tool or not may_use(name):
            return config_layers(self._policies, name)
        cleared: JsonObject = {} if tool.grounds_by_default else {"grounded": []}
        applied = tool.applied.model_dump(exclude_defaults=True, exclude={"rules"})
        return [cleared, applied | {"require_receipt": tool.policy.require_receipt, "effect": tool.effect}]

    async def changes(self) -> AsyncIterator[None]:
        """Yields after what callers can list has changed. A slow reader gets one notice for several changes."""
        changed = self._listing_changed
        while True:
            await changed.wait()
            changed = self._listing_changed
            yield

    def warnings(self) -> list[str]:
        return [*review.unused_policies(self._tools, self._policies), *review.warnings_about(self._tools)]

    def new_faults(self, sources: Collection[str], policies: Policies) -> list[str]:
        """What a config with these policies would break among the tools of these sources."""
        rebuilt = {name: build_tool(tool.record, policies) for name, tool in self._tools.items()}
        messages = []
        for name, tool in review.cross_checked(rebuilt, policies).items():
            if tool.source not in sources:
                continue
            for fault in tool.faults:
                is_new = fault not in self._tools[name].faults
                if is_new and fault.field not in tool.record.overrides:
                    messages.append(f"tools.{name}.{fault.message}")
        return messages

    def preview(self, name: str, edit: Callable[[Tool], ToolRecord]) -> Tool:
        """The tool as an admin's edit would leave it. Nothing is stored."""
        before = build_tool(self.require(name).record, self._policies)
        after = build_tool(edit(before), self._policies)
        self.check_edit(before, after)
        return after

    def check_edit(self, before: Tool, after: Tool) -> None:
        """Raises if an admin's new overrides bring a new fault."""
        if after.record.overrides in ({}, before.record.overrides):
            return  # Going back to the file's policy, or accepting a source's change, is allowed whatever it leaves.
        known_faults = [*before.faults, *review.look_up_faults(before, self._tools)]
        tools_after = self._tools | {after.name: after}
        for fault in (*after.faults, *review.look_up_faults(after, tools_after)):
            if fault not in known_faults:
                raise Problem(fault.code, fault.message)

    def publish(self, stored: list[Tool], held: list[Tool], policies: Policies) -> None:
        """Replaces all the tools. `held` are new ones that are on hold, and so not stored yet."""
        old_tools = self._tools
        old_listing = self.listing()
        by_name = {tool.name: tool for tool in sorted([*held, *stored], key=attrgetter("name"))}
        self._tools = with_look_up_mismatches(review.cross_checked(by_name, policies))
        self._policies = policies

        config_grounds = any(layer.get("grounded") for layer in policies.values())
        if config_grounds or any(tool.policy.grounded for tool in stored):
            self.grounding_since = self.grounding_since or clock.now()
        else:
            self.grounding_since = None

        for name, tool in self._tools.items():
            _log_new_problems(tool, old_tools.get(name))
        if self.listing() != old_listing:
            self.listing_version += 1
            self._listing_changed.set()
            self._listing_changed = asyncio.Event()

    def listing(self) -> list[JsonObject]:
        """The enabled tools, as they are advertised."""
        return [tool.advertised for tool in self._tools.values() if tool.policy.enabled]


def _log_new_problems(tool: Tool, before: Tool | None) -> None:
    if tool is before:
        return
    for problem in tool.problems:
        if not before or problem not in before.problems:
            log.warning("Tool %s: %s", tool.name, problem)
