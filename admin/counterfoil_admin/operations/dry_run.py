"""Shows what rules would have done to a tool's recent calls. Nothing is changed, and nothing is sent."""

from collections import Counter
from dataclasses import replace
from datetime import datetime
from typing import Any, Literal

from pydantic import Field
from sqlalchemy import Connection

from counterfoil.catalog.policy import patch_overrides
from counterfoil.catalog.tool import Tool, ToolRecord
from counterfoil.errors import Problem
from counterfoil.rules.conditions import value_at
from counterfoil.rules.rules import PlacedRule, Rule, decide, rules_for
from counterfoil.storage import traces
from counterfoil.util import jsontext
from counterfoil.util.jsontext import JsonObject
from counterfoil.util.models import Input
from counterfoil.util.redaction import MASK
from counterfoil_admin.operations.base import Context, operation
from counterfoil_admin.operations.traces import Time, list_traces
from counterfoil_admin.operations.views import View

_BATCH_ROWS = 100

Outcome = Literal["deny", "approve", "pass", "unknown"]


class DryRun(Input):
    rules: list[Rule] | None = Field(
        default=None, description="In place of the tool's override rules. By default, its rules as they are."
    )
    since: Time | None = Field(default=None, description="An ISO 8601 time, or an age such as 7d.")
    limit: int = Field(default=200, ge=1, le=5000, description="How many of the newest calls to try.")


class TriedCall(View):
    id: str
    started_at: datetime | None
    client: str
    status: str | None = Field(description="What really came of it.")
    outcome: Outcome = Field(description="`unknown` if the trace lacks a value that a rule reads.")
    rule: dict[str, str] | None = Field(description="The rule that decided, as a trace's step shows it.")
    arguments: Any


class DryRunView(View):
    tool: str
    tried: int
    counts: dict[Outcome, int]
    items: list[TriedCall] = Field(description="Those that would not have passed, newest first.")


@operation("tools:write")
async def dry_run_rules(context: Context, name: str, body: DryRun) -> DryRunView:
    """Try rules on a tool's recent traces, and change nothing. This needs `traces:read` too."""
    list_traces.check_scopes(context)
    await context.node.sources.wait_briefly_for_tools()
    tool = context.node.catalog.require(name)

    def with_rules(tool: Tool) -> ToolRecord:
        patch = {"rules": [rule.model_dump(exclude_none=True) for rule in body.rules or ()]}
        return replace(tool.record, overrides=patch_overrides(tool.file_layer, tool.record.overrides, patch))

    if body.rules is not None:
        tool = context.node.catalog.preview(name, with_rules)

    def try_recent_calls(connection: Connection) -> list[TriedCall]:
        tried: list[TriedCall] = []
        cursor = None
        for _ in range(0, body.limit, _BATCH_ROWS):
            count = min(_BATCH_ROWS, body.limit - len(tried))
            batch, cursor = traces.page_traces(connection, {"tool": name, "since": body.since}, count, cursor)
            tried += [_try_call(tool, trace) for trace in batch if not trace["parent"]]
            if not cursor:
                break
        return tried

    await context.flush_writes()
    tried = await context.slow_read(try_recent_calls)
    counts: dict[Outcome, int] = {"deny": 0, "approve": 0, "pass": 0, "unknown": 0}
    counts |= Counter(call.outcome for call in tried)
    stopped = [call for call in tried if call.outcome != "pass"]
    return DryRunView(tool=name, tried=len(tried), counts=counts, items=stopped)


def _try_call(tool: Tool, trace: JsonObject) -> TriedCall:
    rules = rules_for(tool.rules, is_action=tool.policy.require_receipt)
    arguments = _source_arguments(tool, trace)
    outcome: Outcome = "unknown"
    ruling = None
    if arguments is not None and not any(_reads_masked(placed, arguments) for placed in rules):
        names = {name: trace[name] for name in ("client", "subject", "tool")}
        ruling = decide(rules, names | {"arguments": arguments})
        outcome = "pass" if not ruling or ruling.then == "allow" else ruling.then
    shown = {name: trace[name] for name in ("id", "started_at", "client", "status")}
    rule = ruling.as_step() if ruling else None
    return TriedCall(**shown, outcome=outcome, rule=rule, arguments=arguments if outcome != "pass" else None)


def _source_arguments(tool: Tool, trace: JsonObject) -> JsonObject | None:
    """Masked, as in a trace. None if they have expired, were cut short or are not valid."""
    stored = trace["source_arguments"] if trace["source_arguments"] is not None else trace["arguments"]
    if not isinstance(stored, dict) or stored.keys() == {"truncated", "bytes", "start"}:
        return None
    if trace["source_arguments"] is not None:
        return stored
    try:  # A refused call's trace has only the caller's.
        masked: JsonObject = tool.source_redaction.mask(tool.to_source(stored), set())
    except Problem:
        return None
    return masked


def _reads_masked(placed: PlacedRule, arguments: JsonObject) -> bool:
    condition = placed.rule.condition
    read = arguments if condition.reads_all_arguments else [value_at(arguments, path) for path in condition.paths]
    return MASK in jsontext.dumps(read)
