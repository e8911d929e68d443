"""The console's first page: what needs attention, and what the guards have stopped."""

import asyncio

from starlette.responses import Response

from counterfoil_admin.console.pages import PageRequest, console_page
from counterfoil_admin.http.messages import redirect
from counterfoil_admin.operations import activity, calls, sources, tools, traces
from counterfoil_admin.operations.views import Paging

# The codes of refusals and of failed verdicts, in words.
_REASONS = {
    "ungrounded_argument": "An id that nobody had given it",
    "unexpected_call": "Outside the task's contract",
    "call_in_progress": "A repeat of a call that was still running",
    "duplicate_call": "A repeat of a call that had just been made",
    "outcome_unknown": "A repeat of a call whose outcome is unknown",
    "idempotency_conflict": "A key used again for something else",
    "denied_by_rule": "Denied by a rule",
    "account_not_connected": "Its person had connected no account",
    "approval_denied": "Denied by an approver",
    "approval_expired": "Nobody approved it in time",
    "invalid_arguments": "Invalid arguments",
    "tool_disabled": "The tool is switched off",
    "definition_changed": "The tool's definition had changed",
    "config_mismatch": "The node's config or source differed from another node's",
    "rate_limited": "Over the rate limit",
    "unknown_tool": "No such tool",
    "unknown_run": "Its run had ended",
    "source_unavailable": "Its source was down",
    "storage_unavailable": "It could not be recorded",
    "unbacked_claim": "An answer claimed what no call backs",
    "stalled": "An answer promised a call that was never made",
    "missing_receipt": "The expected call was never made",
    "wrong_arguments": "Only other arguments were tried",
    "call_failed": "The expected call failed",
}


@console_page
async def show(page: PageRequest) -> Response:
    query = page.parse_query(activity.ActivityQuery)
    counts, ledger, undecided, source_list, troubled = await asyncio.gather(
        page.run_if_allowed(activity.get_activity, query),
        page.run_if_allowed(activity.get_ledger),
        page.run_if_allowed(calls.count_undecided),
        page.run_if_allowed(sources.list_sources, Paging(limit=1000)),
        page.run_if_allowed(tools.list_tools, tools.ToolQuery(troubled=True, limit=20)),
    )
    latest = await page.run_if_allowed(traces.list_traces, traces.TraceQuery(limit=1))
    return await page.render(
        "overview.html",
        period=query.period,
        activity=counts,
        ledger=ledger,
        undecided=undecided,
        sources=source_list.items if source_list else None,
        troubled=troubled.items if troubled else [],
        more_are_troubled=bool(troubled and troubled.next_cursor),
        is_empty=latest is not None and not latest.items,
        reasons=_REASONS,
        issuer=page.context.node.issuer,
    )


@console_page
async def reload(page: PageRequest) -> Response:
    await page.run_once(sources.reload_sources)
    return redirect("/console?done=reloaded")
