"""`counterfoil init`: starts the sources, asks for their tools, and writes a config with drafted policies."""

import asyncio
import logging
import os
import tempfile
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from counterfoil.catalog.tool import Tool
from counterfoil.config.loading import load_config
from counterfoil.drafts.policies import LEGEND, Draft, as_toml, draft_policies
from counterfoil.errors import Problem, listed
from counterfoil.home import Home
from counterfoil.sources.mcp.per_user import NEEDS_ACCOUNT
from counterfoil.telemetry import logs
from counterfoil.util import toml
from counterfoil.util.jsontext import JsonObject
from counterfoil_admin.setup.finding import Found, NewSource, find_sources
from counterfoil_admin.setup.scratch import DOWNLOAD_SECONDS, scratch_node

MANY_TOOLS = 100
MAX_NAMED = 12


@dataclass(frozen=True)
class _Listing:
    tools: list[Tool]
    faults: dict[str, list[str]]
    """By source: why it is down, or what it cannot serve."""
    secrets: frozenset[str]
    needs_account: bool
    """A `per_user` source lists its tools only to someone who has connected an account."""


def init(given: Sequence[str], output: Path, options: JsonObject) -> str:
    """Returns a report for the user. No tool is called, and no file is overwritten."""
    if output.exists() or output.is_symlink():
        raise _already_there(output)
    if not output.absolute().parent.is_dir():
        raise Problem("invalid_option", f"The folder of {output} does not exist.")
    logging.disable()  # what a gateway would log about its sources is in the report
    found = asyncio.run(find_sources(given, options))
    with tempfile.TemporaryDirectory() as folder:
        listing = asyncio.run(_list_tools(found, Path(folder)))
    if not listing.tools and not listing.needs_account:
        reasons = " ".join(f"{name}: {fault}." for name, faults in listing.faults.items() for fault in faults)
        raise Problem("source_unavailable", logs.masked(f"No source has any tool, so nothing was written. {reasons}"))

    drafts = draft_policies(listing.tools)
    text = _config_text(found, output.absolute().parent, [draft for draft in drafts if draft.fields or draft.gaps])
    _write_new(output, text, is_private=any(secret in text for secret in listing.secrets))
    return logs.masked(_report(output, found, listing, drafts))


async def _list_tools(found: Found, folder: Path) -> _Listing:
    # A document is enough to list its tools, even if its server is not known yet.
    sources = [replace(each, fields=each.fields | _stand_ins(each), to_fill_in={}) for each in found.sources]
    config = folder / "counterfoil.toml"
    config.write_text(_config_text(replace(found, sources=sources), folder, []), encoding="utf-8")
    loaded = load_config(config)
    async with scratch_node(Home(folder / "home"), loaded, patience_seconds=DOWNLOAD_SECONDS) as node:
        faults = {}
        for source in node.sources.all():
            down = [] if source.state == "up" else [f"it did not start ({source.last_error})"]
            faults[source.name] = down + [f"it cannot serve {each}" for each in source.skipped]
        needs_account = any(source.last_error == NEEDS_ACCOUNT for source in node.sources.all())
        return _Listing(node.catalog.all(), faults, loaded.secrets, needs_account)


def _stand_ins(source: NewSource) -> dict[str, str]:
    return {"base_url": source.to_fill_in["base_url"]} if "base_url" in source.to_fill_in else {}


def _config_text(found: Found, folder: Path, drafts: Sequence[Draft]) -> str:
    parts = [toml.comment("Drafted by `counterfoil init`. Check it with `counterfoil doctor`.")]
    if found.imports:
        about = toml.comment(
            "The MCP servers in these files. They are read at each start, so leave the servers in them."
        )
        parts.append(f"{about}\n{toml.line('import', [_relative(path, folder) for path in found.imports])}")
    about = toml.comment("Older look-ups are deleted. Actions are kept, unless you also set keep_actions.")
    parts.append(f"[traces]\n{about}\n{toml.line('keep_lookups', '90d')}")
    for source in found.sources:
        fields = dict(source.fields)
        if "://" not in fields.get("openapi", "://"):
            fields["openapi"] = _relative(Path(fields["openapi"]), folder)
        lines = [f"[sources.{source.name}]", *(toml.line(name, value) for name, value in fields.items())]
        lines += [toml.comment(toml.line(name, value)) for name, value in source.to_fill_in.items()]
        parts.append("\n".join(lines))
    if drafts:
        parts += [toml.comment(LEGEND), as_toml(drafts)]
    return "\n\n".join(parts) + "\n"


def _relative(path: Path, folder: Path) -> str:
    """If it is in the config's folder, so that the two can move together."""
    return str(path.relative_to(folder) if path.is_relative_to(folder) else path)


def _write_new(path: Path, text: str, *, is_private: bool) -> None:
    try:
        descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600 if is_private else 0o666)
    except FileExistsError:
        raise _already_there(path) from None
    with os.fdopen(descriptor, "w", encoding="utf-8") as file:
        file.write(text)


def _already_there(path: Path) -> Problem:
    advice = "Give another name with --output, or run `counterfoil doctor` to get drafts for that config."
    return Problem("already_exists", f"{path} exists already, and is left as it is. {advice}")


def _report(output: Path, found: Found, listing: _Listing, drafts: Sequence[Draft]) -> str:
    tools = {tool.name: tool for tool in listing.tools}
    counts = [f"{name} ({sum(tool.source == name for tool in tools.values())} tools)" for name in listing.faults]
    lines = [f"Wrote {output}, with {', '.join(counts)}."]

    def having(field: str) -> list[str]:
        return [draft.tool for draft in drafts if field in draft.fields]

    guarded = {
        "A made-up id is refused": having("grounded"),
        "The delete is read back": having("confirm"),
        "Marked as look-ups": having("require_receipt"),
    }
    lines += ["", "Guarded:", "  Every action gets a receipt, and is not sent twice."]
    lines += [f"  {what}: {listed(names, MAX_NAMED)}." for what, names in guarded.items() if names]

    gaps = _gaps(found, listing, drafts)
    if gaps:
        lines += ["", "Could not work out:", *(f"  {gap}" for gap in gaps)]
    if len(tools) > MANY_TOOLS:
        lines += ["", f"{len(tools)} tools are many for a prompt. Narrow them with `include`, or use `tool_search`."]
    return "\n".join(lines)


def _gaps(found: Found, listing: _Listing, drafts: Sequence[Draft]) -> list[str]:
    gaps = list(found.notes)
    if listing.needs_account:
        gaps.append(f"Policies, because {NEEDS_ACCOUNT}. The console drafts them after that.")
    gaps += [f"{source.name}: {advice}." for source in found.sources for advice in source.advice]
    for name, faults in listing.faults.items():
        gaps += [f"{name}: {fault}." for fault in faults[:MAX_NAMED]]
        if len(faults) > MAX_NAMED:
            gaps.append(f"{name}: `counterfoil doctor` lists {len(faults) - MAX_NAMED} more.")

    by_gap: defaultdict[str, list[str]] = defaultdict(list)
    for draft in drafts:
        for gap in draft.gaps:
            by_gap[gap].append(draft.tool)
    gaps += [f"{gap}: {listed(names, MAX_NAMED)}." for gap, names in by_gap.items()]

    guarded = {draft.tool for draft in drafts if draft.guards}
    unguarded = [tool.name for tool in listing.tools if tool.is_unguarded and tool.name not in guarded]
    if unguarded:
        gaps.append(f"Still unguarded, so consider approval: {listed(unguarded, MAX_NAMED)}.")
    return gaps
