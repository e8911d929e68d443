"""The checks of `counterfoil doctor`. They need no server: sources are started against a scratch copy of the home."""

import asyncio
import logging
import stat
import tempfile
from dataclasses import dataclass, field, replace
from importlib.util import find_spec
from pathlib import Path
from typing import Literal

from counterfoil.catalog.review import unused_policies
from counterfoil.cluster.node_files import public_url_of
from counterfoil.config.loading import EXAMPLE, LoadedConfig, find_config, load_config
from counterfoil.config.model import ModelApi
from counterfoil.drafts.policies import as_toml, draft_policies
from counterfoil.errors import Problem
from counterfoil.home import Home
from counterfoil.node import Node
from counterfoil.notices.messages import write_message
from counterfoil.notices.receivers import Receiver
from counterfoil.notices.sending import NotDelivered, new_client, send
from counterfoil.receipts.keys import Keys
from counterfoil.storage.engine import create_engine, transaction
from counterfoil.storage.keyring import missing_keys
from counterfoil.storage.migrate import known_revisions, stored_revision
from counterfoil.telemetry import logs
from counterfoil.util import clock
from counterfoil_admin.http.urls import DEFAULT_URL
from counterfoil_admin.operations import store
from counterfoil_admin.setup.scratch import DOWNLOAD_SECONDS, scratch_node


@dataclass(frozen=True)
class Finding:
    level: Literal["ok", "warning", "failed"]
    about: str
    message: str


@dataclass
class _HomeReport:
    findings: list[Finding] = field(default_factory=list)
    tool_settings: store.ToolSettings = field(default_factory=dict)
    encrypted_signing_keys: str | None = None
    has_usable_keys: bool = False


def diagnose(home: Home, config: Path | None, *, sends_test_notice: bool = False) -> tuple[list[Finding], str]:
    """Returns the findings, and suggested policies as TOML. Nothing in the home is changed."""
    report = _check_home(home)
    try:
        loaded = load_config(find_config(config))
    except Problem as problem:
        return [Finding("failed", "config", problem.message), *report.findings], ""
    if loaded.path == EXAMPLE:
        findings = [Finding("ok", "config", "There is none, so the example tracker is served.")]
    else:
        findings = [Finding("ok", "config", f"{loaded.path} is valid.")]
    findings += report.findings
    findings += [Finding("warning", "config", warning) for warning in loaded.warnings]

    logging.disable()  # what a gateway would log about its sources is reported as findings
    with tempfile.TemporaryDirectory() as folder:
        if report.has_usable_keys:  # the stored overrides can be read only with the home's own keys
            scratch = Home(Path(folder), keys_file=home.keys, keys_text=home.keys_text)
            tool_settings = report.tool_settings
        else:
            scratch = Home(Path(folder))
            tool_settings = {}
        gateway_findings, suggested = asyncio.run(_check_gateway(scratch, loaded, tool_settings))
    findings += gateway_findings
    if sends_test_notice:
        findings += asyncio.run(_send_test_notices(loaded.config.notify, public_url_of(home) or DEFAULT_URL))
    masked = [replace(finding, message=logs.masked(finding.message)) for finding in findings]
    return masked, logs.masked(suggested)


def strict_faults(loaded: LoadedConfig) -> list[str]:
    """For `config check --strict`: what shows only once the sources have listed their tools. No home is needed."""

    async def check(scratch: Home) -> list[str]:
        async with scratch_node(scratch, loaded, patience_seconds=DOWNLOAD_SECONDS) as node:
            tools = {tool.name: tool for tool in node.catalog.all()}
            faults = [
                f"The source {each.name} is down: {each.last_error}."
                for each in node.sources.all()
                if each.state != "up"
            ]
            faults += [f"Tool {name}: {problem}" for name, tool in tools.items() for problem in tool.problems]
            return faults + unused_policies(tools, loaded.config.policies)

    logging.disable()
    with tempfile.TemporaryDirectory() as folder:
        return [logs.masked(fault) for fault in asyncio.run(check(Home(Path(folder))))]


async def _send_test_notices(receivers: list[Receiver], issuer: str) -> list[Finding]:
    if not receivers:
        return [Finding("failed", "notify", "The config has no [[notify]].")]
    findings = []
    async with await new_client() as http:
        for receiver in receivers:
            about = f"notify {receiver.name}"
            try:
                await send(receiver, write_message(clock.new_id("notice"), "test", "", {}, clock.now(), issuer), http)
                findings.append(Finding("ok", about, "It took a test notice."))
            except NotDelivered as fault:
                findings.append(Finding("failed", about, f"A test notice was not delivered: {fault}."))
    return findings


def _check_home(home: Home) -> _HomeReport:
    report = _HomeReport()
    try:
        revision = stored_revision(home)
        if revision is None:
            place = "at COUNTERFOIL_DATABASE_URL" if home.database_url else f"in {home.path}"
            message = f"There is none {place} yet. It is made, with its keys, at the first start."
            report.findings.append(Finding("ok", "database", message))
            return report
        _check_database(home, revision, report)
    except Problem as problem:
        report.findings.append(Finding("failed", "database", str(problem)))
        if home.database_url and not home.has_keys:
            return report  # without the database, there is no telling whether it needs any
    keys = _check_keys(home, report.encrypted_signing_keys)
    report.has_usable_keys = keys.level == "ok"
    report.findings += [keys, *_check_permissions(home)]
    return report


def _check_database(home: Home, revision: str, report: _HomeReport) -> None:
    name = "PostgreSQL" if home.database_url else home.database
    engine = create_engine(home)
    try:
        with transaction(engine, writes=False) as connection:
            damage = None if home.database_url else store.find_sqlite_damage(connection)
            if damage:
                raise Problem("invalid_home", f"{name} is damaged ({damage}). Restore it from a backup.")
            if revision != known_revisions()[-1]:
                message = f"{name} is in format {revision}, and is migrated at the next start."
            else:
                report.tool_settings = store.read_tool_settings(connection)
                report.encrypted_signing_keys = store.encrypted_signing_keys(connection)
                state = "answers" if home.database_url else "is sound"
                message = f"{name} {state}. `counterfoil audit verify` checks its ledger."
    finally:
        engine.dispose()
    report.findings.append(Finding("ok", "database", message))


def _check_keys(home: Home, encrypted_signing_keys: str | None) -> Finding:
    try:
        if not home.has_keys:
            raise missing_keys(home)
        keys = Keys(home)
        stored = keys.decrypt(encrypted_signing_keys) if encrypted_signing_keys else []
        newest = keys.merged_with(stored)[0]
    except Problem as problem:
        return Finding("failed", "keys", problem.message)
    return Finding("ok", "keys", f"Receipts are signed with {newest['jwk']['kid']}.")


def _check_permissions(home: Home) -> list[Finding]:
    findings = []
    for path in (home.database, home.keys):
        if not path.exists() or not path.stat().st_mode & (stat.S_IRWXG | stat.S_IRWXO):
            continue
        # Keys outside the home are often a mounted secret, whose mode the user cannot choose.
        is_own_keys = path == home.keys and path.parent == home.path
        message = f"Others can read {path}. Run chmod 600 on it."
        findings.append(Finding("failed" if is_own_keys else "warning", "permissions", message))
    return findings


async def _check_gateway(
    scratch: Home, loaded: LoadedConfig, tool_settings: store.ToolSettings
) -> tuple[list[Finding], str]:
    findings = []
    async with scratch_node(scratch, loaded, tool_settings) as node:
        tools = node.catalog.all()
        for source in node.sources.all():
            if source.state == "up":
                count = sum(tool.source == source.name for tool in tools)
                findings.append(Finding("ok", f"source {source.name}", f"It is up, with {count} tools."))
                findings += [
                    Finding("warning", f"source {source.name}", f"It cannot serve {each}.") for each in source.skipped
                ]
            else:
                findings.append(Finding("failed", f"source {source.name}", f"It is down: {source.last_error}."))
        for tool in tools:
            for problem in tool.problems:
                findings.append(Finding("failed" if tool.blocked else "warning", f"tool {tool.name}", problem))
        findings += [
            Finding("warning", "policies", warning) for warning in node.warnings() if warning not in loaded.warnings
        ]
        findings += await _check_model(node)
    return findings, as_toml([draft for draft in draft_policies(tools) if draft.fields])


async def _check_model(node: Node) -> list[Finding]:
    config = node.loaded.config.model
    if not config:
        return []
    findings = []
    if config.local and find_spec("transformers"):  # loading it could mean a large download
        findings.append(Finding("ok", "model", "The extra `local` is installed. The model was not loaded."))
    elif config.local:
        findings.append(Finding("failed", "model", '[model] local needs the extra: pip install ".[local]".'))
    elif config.base_url:
        findings.append(await _check_model_server(node, "chat_completions", "model"))
    if config.messages:
        findings.append(await _check_model_server(node, "messages", "model.messages"))
    if config.responses:
        findings.append(await _check_model_server(node, "responses", "model.responses"))
    return findings


async def _check_model_server(node: Node, api: ModelApi, table: str) -> Finding:
    try:
        models = await node.chat.models(api, ask=True)
    except Problem as problem:
        return Finding("failed", table, problem.message)
    return Finding("ok", table, f"Its server lists {len(models)} models.")
