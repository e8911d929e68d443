"""Reads the transcript files of Claude Code and Codex, together with those of their subagents."""

import glob
import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path

from counterfoil.errors import Problem
from counterfoil.hooks.journal import shortened
from counterfoil.util import jsontext
from counterfoil.util.jsontext import JsonObject
from counterfoil.verdicts.transcripts import claude_code, codex
from counterfoil.verdicts.transcripts.sessions import AssistantCall, SavedSession, Turn

_LINES_TO_RECOGNISE = 50
_MAX_SUBAGENT_DEPTH = 5


@dataclass(frozen=True)
class TranscriptFile:
    assistant: str
    session: SavedSession
    unreadable_lines: list[int]
    """Without the last line, which is often still being written."""


def read_transcript(path: Path, depth: int = 0) -> TranscriptFile | None:
    """None if it is no assistant's transcript. Raises OSError."""
    with path.open("rb") as file:
        transcript = parse_transcript(file)
    if not transcript or depth >= _MAX_SUBAGENT_DEPTH:
        return transcript
    for subagent_path in _subagent_files(path, transcript):
        subagent = read_transcript(subagent_path, depth + 1)
        if subagent:
            _add_subagent(transcript.session, subagent.session)
    return transcript


def parse_transcript(raw_lines: Iterable[bytes]) -> TranscriptFile | None:
    """A line at a time, since a file can have many megabytes."""
    lines = _parsed(raw_lines)
    first_lines = list(islice(lines, _LINES_TO_RECOGNISE))
    reader: claude_code.Reader | codex.Reader
    if any(line and codex.is_line(line) for _, line in first_lines):
        assistant = "codex"
        reader = codex.Reader()
    elif any(line and claude_code.is_line(line) for _, line in first_lines):
        assistant = "claude-code"
        reader = claude_code.Reader()
    else:
        return None

    unreadable = []
    number = 0
    for number, line in chain(first_lines, lines):
        if line is None:
            unreadable.append(number)
            continue
        try:
            reader.add(number, line)
        except (
            AttributeError,
            LookupError,
            Problem,
            TypeError,
            ValueError,
        ):  # A field is not as expected.
            unreadable.append(number)
    return TranscriptFile(assistant, reader.session, [each for each in unreadable if each != number])


def own_turns(session: SavedSession) -> list[Turn]:
    """Those in which the assistant did or said something. Where a subagent's calls are known, its word is dropped."""
    turns = [turn for turn in session.turns if turn.calls or turn.texts]
    for turn in turns if session.shows_subagents else ():
        turn.calls = [call for call in turn.calls if not call.delegates]
    return turns


def _parsed(raw_lines: Iterable[bytes]) -> Iterator[tuple[int, JsonObject | None]]:
    """Each line that is not blank, with its number. None stands for one that is not a JSON object."""
    for number, raw in enumerate(raw_lines, start=1):
        if raw.isspace():
            continue
        try:
            line = json.loads(jsontext.scrub_wire(raw).removeprefix(b"\xef\xbb\xbf"))
        except (ValueError, RecursionError):
            line = None
        yield number, shortened(line) if isinstance(line, dict) else None


def _subagent_files(path: Path, transcript: TranscriptFile) -> list[Path]:
    ids = [each for each in dict.fromkeys(transcript.session.subagent_ids) if "/" not in each]
    if transcript.assistant == "claude-code":
        beside = [path.with_name(f"agent-{each}.jsonl") for each in ids]  # Where older versions put them.
        return [*sorted((path.with_suffix("") / "subagents").rglob("agent-*.jsonl")), *filter(Path.is_file, beside)]

    found = []
    for each in ids:
        pattern = f"rollout-*-{glob.escape(each)}.jsonl"
        # They are in a folder for each day, as YEAR/MONTH/DAY.
        found += list(path.parent.glob(pattern)) or list(path.parent.glob(f"../../../[0-9]*/[0-9]*/[0-9]*/{pattern}"))
    return found


def _add_subagent(session: SavedSession, subagent: SavedSession) -> None:
    if not session.turns:
        return
    session.shows_subagents = True
    # A subagent may start with a copy of its parent's history.
    known = {call.id for turn in session.turns for call in turn.calls}
    for call in (call for turn in subagent.turns for call in turn.calls):
        if call.id in known or call.result is None:
            continue
        calls = _turn_at(session.turns, call).calls
        later = (index for index, other in enumerate(calls) if (other.ended_at or 0) > (call.ended_at or 0))
        calls.insert(next(later, len(calls)), call)


def _turn_at(turns: list[Turn], call: AssistantCall) -> Turn:
    """The turn during which a subagent's call ended or, with no times to go by, the last that had a subagent."""
    started = [turn for turn in turns if turn.started_at and call.ended_at and turn.started_at < call.ended_at]
    delegating = [turn for turn in turns if any(each.delegates for each in turn.calls)]
    return (started or delegating or turns)[-1]
