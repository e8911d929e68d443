"""What `counterfoil hook` does when the assistant stops: has the turn judged, by a server or else in this process."""

import os
import sys
import time
from collections.abc import Sequence
from contextlib import closing, suppress
from dataclasses import asdict
from functools import partial
from pathlib import Path

from counterfoil.cluster.node_files import running_configs
from counterfoil.errors import Problem
from counterfoil.home import Home
from counterfoil.hooks.assistants import Assistant
from counterfoil.hooks.journal import Journal, drop_old_events
from counterfoil.hooks.reporting import JUDGED_EVENT, reports_from
from counterfoil.hooks.reports import SERVER_SECONDS, TurnDecision, TurnReport
from counterfoil.hooks.turns import Judged
from counterfoil.util.jsontext import JsonObject
from counterfoil_admin.cli.remote import AdminApi, server_and_token


def end_turn(assistant: Assistant, session: str, journal: Journal, home: Path, options: JsonObject) -> JsonObject:
    """Returns the reply."""
    reports = reports_from(journal, assistant, session, options.get("client"))
    decision = _judge(reports, Home.locate(home), options)
    # If this cannot be written, the assistant is not sent back: nothing would count how often it had been.
    journal.append({"hook_event_name": JUDGED_EVENT, **asdict(Judged(decision.run, bool(decision.note)))})
    with suppress(OSError):
        drop_old_events(home)

    if decision.note:
        return assistant.send_back(decision.note)
    if decision.message:
        print(decision.message, file=sys.stderr)
        return assistant.tell_user(decision.message)
    return assistant.carry_on("stop")


def _judge(reports: Sequence[TurnReport], home: Home, options: JsonObject) -> TurnDecision:
    """Returns the decision on the last report. Those before it are turns that were interrupted."""
    url = options.get("url") or os.environ.get("COUNTERFOIL_URL")
    served_config = next(iter(running_configs(home).values()), None)
    if url or served_config:
        try:
            return _ask_server(reports, home, url)
        except Problem as problem:
            if url and problem.code != "unreachable":
                raise  # A wrong token must be noticed, or no turn would ever reach that server.
            print(f"counterfoil: the turn is judged without the server. {problem}", file=sys.stderr)
    given_config = Path(options["config"]) if options.get("config") else None
    return _judge_here(reports, home, served_config or given_config)


def _ask_server(reports: Sequence[TurnReport], home: Home, url: str | None) -> TurnDecision:
    api = AdminApi(*server_and_token(home, url), prefix="/v1", seconds=SERVER_SECONDS)
    for report in reports:
        body = report.model_dump() | {"sent_at": time.time()}
        answer = api.send("POST", "runs", "turns", body=body)
    return TurnDecision.model_validate(answer)


def _judge_here(reports: Sequence[TurnReport], home: Home, config_path: Path | None) -> TurnDecision:
    import asyncio

    from counterfoil.auth.principal import OWNER
    from counterfoil.catalog.catalog import Catalog
    from counterfoil.catalog.policy import config_layers
    from counterfoil.config.loading import find_config, load_config, load_rules
    from counterfoil.hooks.service import HookTurns
    from counterfoil.retention.store import drop_texts_stored_without_server
    from counterfoil.runs.lifecycle import Runs
    from counterfoil.storage.database import Database
    from counterfoil.telemetry import logs

    config = load_rules(config_path)
    with suppress(Problem):  # The assistant's environment may lack the variables of the sources.
        logs.hide(load_config(find_config(config_path)).secrets)
    keep = config.traces.keep_bodies

    async def judge(database: Database) -> TurnDecision:
        catalog = Catalog()
        runs = Runs(database, catalog, lambda: config, issuer="")
        turns = HookTurns(database, runs, catalog, config, partial(config_layers, config.policies), has_server=False)
        decisions = [await turns.judge(OWNER, report) for report in reports]
        with suppress(Problem, OSError):  # No server may ever run here to do this.
            await database.purge(partial(drop_texts_stored_without_server, keep=keep), vacuum=True)
            drop_old_events(home.path, keep.total_seconds())
        return decisions[-1]

    with closing(Database(home)) as database:
        return asyncio.run(judge(database))
