"""Reads a session's journal and transcript when the assistant stops, and makes the reports that are to be judged."""

import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from counterfoil.errors import Problem
from counterfoil.hooks.assistants import Assistant
from counterfoil.hooks.events import Event, read_event
from counterfoil.hooks.journal import CUT_MARK, Journal, shortened
from counterfoil.hooks.reports import MAX_CALLS, MAX_TASK, TurnReport
from counterfoil.hooks.transcript_files import read_transcript
from counterfoil.hooks.turns import HookTurn, Judged, correct_calls, fill_from_transcript, read_turns
from counterfoil.util import jsontext
from counterfoil.verdicts.transcripts.sessions import MAX_EARLIER_CALLS, AssistantCall, Turn, as_direct_calls

JUDGED_EVENT = "counterfoil/judged"

_HAVE_TRANSCRIPTS = ("claude-code", "codex")
_WAIT_FOR_ANSWER_SECONDS = 1
_POLL_SECONDS = 0.1
_MAX_INTERRUPTED_TURNS = 5
_MAX_EARLIER_TEXT = 4000
_MAX_ANSWER = 200_000


def reports_from(journal: Journal, assistant: Assistant, session: str, client: str | None) -> list[TurnReport]:
    """The turn that has just stopped comes last. Before it come any that were interrupted, and so never stopped."""
    turns, saved_earlier = _wait_for_answer(journal, assistant)
    last_judged = max((index for index, turn in enumerate(turns[:-1]) if turn.judged), default=-1)
    interrupted = [index for index in range(last_judged + 1, len(turns) - 1) if turns[index].calls]
    about = {"assistant": assistant.name, "session": jsontext.scrub_text(session)[:200], "client": client}

    reports = []
    for index in (*interrupted[-_MAX_INTERRUPTED_TURNS:], len(turns) - 1):
        turn = turns[index]
        earlier: list[Turn] = [*saved_earlier, *turns[:index]]
        calls = _own_calls(assistant, [turn])
        earlier_calls = sorted(_own_calls(assistant, earlier), key=lambda call: call.ended_at or 0)
        kept_earlier = [_with_short_texts(call) for call in earlier_calls[-MAX_EARLIER_CALLS:]]
        is_whole = kept_earlier == earlier_calls and _shows_everything([*earlier, turn])
        fields = {
            "sent_at": time.time(),
            "task": turn.task and turn.task[:MAX_TASK],
            "calls": calls[-MAX_CALLS:],
            "answer": turn.answer if turn is turns[-1] and not turn.was_interrupted else None,
            "awaits_background": turn.awaits_background,
            "earlier_calls": kept_earlier,
            "earlier_tasks": [each.task or "" for each in earlier] if is_whole else None,
            "run": turn.open_run,
            "times_sent_back": turn.times_sent_back,
        }
        reports.append(TurnReport.parse(about | fields, "invalid_option"))
    return reports


def _wait_for_answer(journal: Journal, assistant: Assistant) -> tuple[list[HookTurn], list[Turn]]:
    """Where the stop event lacks the answer, it comes from the transcript or from another event, and either can lag."""
    deadline = time.monotonic() + _WAIT_FOR_ANSWER_SECONDS
    while True:
        entries = _read_entries(journal, assistant)
        turns = read_turns(entries)
        if not turns:
            raise Problem("storage_unavailable", "The session's events cannot be read back.")
        saved_earlier = _use_transcripts(turns, entries) if assistant.name in _HAVE_TRANSCRIPTS else []
        if turns[-1].has_answer or turns[-1].was_interrupted or time.monotonic() > deadline:
            return turns, saved_earlier
        time.sleep(_POLL_SECONDS)


def _read_entries(journal: Journal, assistant: Assistant) -> list[Event | Judged]:
    entries: list[Event | Judged] = []
    for recorded_at, raw in journal.read():
        if raw["hook_event_name"] == JUDGED_EVENT:
            entries.append(Judged(raw["run"], raw["was_sent_back"]))
        else:
            entries.append(read_event(assistant, recorded_at, jsontext.scrub(shortened(raw, _MAX_ANSWER))))
    return entries


def _use_transcripts(turns: list[HookTurn], entries: Sequence[Event | Judged]) -> list[Turn]:
    events = [entry for entry in entries if isinstance(entry, Event)]
    own_path = next((event.transcript for event in reversed(events) if not event.by_subagent), "")
    for path in {event.transcript for event in events if event.by_subagent} - {own_path}:
        correct_calls(turns, (call for turn in _saved_turns(path) for call in turn.calls))
    return fill_from_transcript(turns, _saved_turns(own_path))


def _saved_turns(path: str) -> list[Turn]:
    """The events alone will do if there is no transcript, or it cannot be read."""
    with suppress(OSError, ValueError):
        transcript = read_transcript(Path(path)) if Path(path).is_file() else None
        if transcript:
            return transcript.session.turns
    return []


def _own_calls(assistant: Assistant, turns: Sequence[Turn]) -> list[AssistantCall]:
    """Claude Code and Codex report a subagent's calls too, so what the subagent says of them is no evidence."""
    calls = [call for turn in turns for call in turn.calls if call.tool]
    if assistant.name in _HAVE_TRANSCRIPTS:
        return [call for call in calls if not call.delegates]
    return calls


def _with_short_texts(call: AssistantCall) -> AssistantCall:
    """An MCP call keeps its arguments, by which its record is found."""
    arguments = call.arguments if call.mcp_tool else shortened(call.arguments, _MAX_EARLIER_TEXT)
    return call.model_copy(update={"arguments": arguments, "result": shortened(call.result, _MAX_EARLIER_TEXT)})


def _shows_everything(turns: Sequence[Turn]) -> bool:
    """If a prompt or part of a result is missing, a value that is in none of them proves nothing."""
    is_cut = any(CUT_MARK.strip() in (call.result or "") for turn in turns for call in as_direct_calls(turn.calls))
    return not is_cut and all(turn.task is not None for turn in turns)
