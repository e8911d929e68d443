"""`counterfoil check`: judges saved conversations and coding assistants' transcripts, with no server."""

import json
import sys
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from counterfoil.errors import Problem
from counterfoil.util import clock
from counterfoil.util.files import decode, read_text
from counterfoil_admin.cli.terminal import HomeOption, JsonOption, cell, note, print_table

if TYPE_CHECKING:
    from counterfoil.config.model import Config
    from counterfoil.hooks.transcript_files import TranscriptFile
    from counterfoil.verdicts.judge import Verdict

_PASSING = ("verified", "no_action")
_STDIN = Path("-")
_MAX_QUOTE = 200


@dataclass(frozen=True)
class _Checked:
    """One turn, and its verdict."""

    file: Path
    line: int
    verdict: "Verdict"
    assistant: str | None = None
    task: str | None = None
    time: datetime | None = None


def check(
    paths: Annotated[
        list[Path],
        typer.Argument(
            metavar="PATH...",
            help="Transcripts of Claude Code or Codex, saved conversations, or folders of them; - for stdin.",
        ),
    ],
    every_turn: Annotated[bool, typer.Option("--all", help="Judge every turn, and not only the last.")] = False,
    since: Annotated[
        str | None, typer.Option(metavar="AGE", help="Leave out older files and turns, such as 7d.")
    ] = None,
    config: Annotated[
        Path | None, typer.Option(metavar="FILE", help="For [tools] and [guard]. Default: ./counterfoil.toml.")
    ] = None,
    as_json: JsonOption = False,
    home: HomeOption = None,
) -> None:
    """Find the claims that no call backs, in transcripts or saved conversations. This needs no server.

    Exits 1 unless every verdict is `verified` or `no_action`.
    """
    from counterfoil.config.loading import load_rules

    checker = _Checker(load_rules(config), every_turn, _start_of(since))
    checked = [turn for path in paths for turn in checker.check_path(path)]
    if checker.skipped:
        more = f" and {len(checker.skipped) - 1} more" if checker.skipped[1:] else ""
        note(f"Skipped, as no transcript or conversation: {checker.skipped[0]}{more}.")
    if not checked:
        period = f" from the last {since}" if since else ""
        raise Problem("invalid_file", f"{', '.join(map(str, paths))} holds no conversation{period}.")

    is_one_plain_file = paths == [checked[0].file] and not checked[0].assistant
    if as_json:
        _print_json_lines(checked, with_places=every_turn or not is_one_plain_file)
    elif is_one_plain_file:
        _print_verdicts(checked)
    else:
        _print_report(checked, every_turn)
    if any(turn.verdict.status not in _PASSING for turn in checked):
        raise typer.Exit(1)


def _start_of(age: str | None) -> float:
    try:
        return (clock.now() - clock.parse_duration(age)).timestamp() if age else 0
    except ValueError as error:
        raise Problem("invalid_option", f"--since: {error}.") from None


class _Checker:
    def __init__(self, rules: "Config", every_turn: bool, since: float) -> None:
        from counterfoil.catalog.policy import config_layers

        self._guard = rules.guard
        self._layers_of = partial(config_layers, rules.policies)
        self._every_turn = every_turn
        self._since = since
        self.skipped: list[Path] = []

    def check_path(self, path: Path) -> list[_Checked]:
        from counterfoil.hooks.transcript_files import parse_transcript

        if path == _STDIN:
            data = sys.stdin.buffer.read()
            transcript = parse_transcript(data.splitlines(keepends=True))
            if transcript:
                return self._check_transcript(path, transcript)
            return self._check_conversations(path, decode(data, "stdin"))
        if path.is_dir():
            return list(self._check_folder(path))
        return self._check_file(path, in_folder=False)

    def _check_folder(self, folder: Path) -> Iterator[_Checked]:
        """Oldest first. Assistants keep other files beside their transcripts."""
        files = [path for path in folder.rglob("*.json*") if path.suffix in (".json", ".jsonl") and path.is_file()]
        for path in sorted(files, key=lambda path: (path.stat().st_mtime, path)):
            if "subagents" in path.relative_to(folder).parts:
                continue
            try:
                yield from self._check_file(path, in_folder=True)
            except Problem:
                self.skipped.append(path)

    def _check_file(self, path: Path, in_folder: bool) -> list[_Checked]:
        from counterfoil.hooks.transcript_files import read_transcript

        try:
            if path.stat().st_mtime < self._since:
                return []
            # A pipe can be read only once.
            transcript = read_transcript(path) if path.is_file() else None
        except OSError as error:
            raise Problem("invalid_file", f"Cannot read {error.filename}: {error.strerror}.") from None
        if not transcript:
            return self._check_conversations(path, read_text(path))
        if in_folder and transcript.session.is_subagent:
            return []  # Its calls count in its parent's turn.
        return self._check_transcript(path, transcript)

    def _check_transcript(self, path: Path, transcript: "TranscriptFile") -> list[_Checked]:
        from counterfoil.hooks.transcript_files import own_turns
        from counterfoil.verdicts.transcripts.sessions import judge_turns

        if transcript.unreadable_lines:
            first, *others = transcript.unreadable_lines
            more = f" and {len(others)} more" if others else ""
            note(f"{path}: line {first}{more} cannot be read. A claim may lack a call that was recorded there.")
        turns = own_turns(transcript.session)
        checked = []
        for turn, verdict in judge_turns(turns, self._guard, self._layers_of, only_last=not self._every_turn):
            if turn.started_at is None or turn.started_at >= self._since:
                time = datetime.fromtimestamp(turn.started_at, UTC) if turn.started_at else None
                checked.append(_Checked(path, turn.line, verdict, transcript.assistant, turn.task, time))
        return checked

    def _check_conversations(self, path: Path, text: str) -> list[_Checked]:
        from counterfoil.verdicts.transcripts.conversation import check_conversation, check_earlier_turns
        from counterfoil.verdicts.transcripts.saved import read_conversations

        checked = []
        try:
            for line, conversation in read_conversations(text):
                verdicts = check_earlier_turns(conversation, self._guard, self._layers_of) if self._every_turn else []
                verdicts.append(check_conversation(conversation, self._guard, self._layers_of))
                checked += [_Checked(path, line, verdict) for verdict in verdicts]
        except Problem as problem:
            raise Problem("invalid_file", f"{path}: {problem.message}") from None
        return checked


def _print_json_lines(checked: list[_Checked], with_places: bool) -> None:
    for turn in checked:
        fields = turn.verdict.model_dump()
        if with_places:
            fields |= {"file": str(turn.file), "line": turn.line}
        if turn.assistant:
            fields |= {"assistant": turn.assistant, "task": turn.task, "time": turn.time and turn.time.isoformat()}
        print(json.dumps(fields))


def _print_verdicts(checked: list[_Checked]) -> None:
    rows = [(turn.line, turn.verdict.status, turn.verdict.code, turn.verdict.message) for turn in checked]
    print_table(["line", "status", "code", "message"], [list(map(cell, row)) for row in rows])
    note(f"{sum(turn.verdict.status in _PASSING for turn in checked)} of {len(checked)} passed.")


def _print_report(checked: list[_Checked], every_turn: bool) -> None:
    """Only the turns whose answers are at fault. Most of the others only have a command that failed."""
    from counterfoil.hooks.notes import is_faulty

    faulty = [turn for turn in checked if is_faulty(turn.verdict)]
    for file, turns in groupby(faulty, key=lambda turn: turn.file):
        print(cell(str(file)))
        for turn in turns:
            _print_turn(turn)
        print()

    with_claims = sum(bool(turn.verdict.unbacked) for turn in checked)
    files = _count(len({turn.file for turn in checked}), "file")
    print(f"{with_claims} of {_count(len(checked), 'turn')} in {files} had a claim with nothing behind it.")
    statuses = Counter(turn.verdict.status for turn in checked)
    print(f"Verdicts: {', '.join(f'{count} {status}' for status, count in statuses.most_common())}.")
    if any(turn.verdict.status not in _PASSING and not is_faulty(turn.verdict) for turn in checked):
        print("A turn that is not listed, and did not pass, had a call that failed or never ended. It claimed no more.")
    if not every_turn:
        note("Only the last turn of each was judged. Add --all for every turn.")


def _print_turn(turn: _Checked) -> None:
    verdict = turn.verdict
    when = f", {turn.time:%Y-%m-%d %H:%M} UTC" if turn.time else ""
    print(f"  line {turn.line}{when}: {verdict.status} ({verdict.code})")
    if turn.task:
        print(f"    Asked:    {_quote(turn.task)}")
    for claim in verdict.unbacked:
        print(f"    Unbacked: {_quote(claim)}")
    if verdict.code != "unbacked_claim":
        print(f"    {cell(verdict.message)}")


def _quote(text: str) -> str:
    words = " ".join(text.split())
    return cell(words if len(words) <= _MAX_QUOTE else words[:_MAX_QUOTE] + "…")


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}" if number == 1 else f"{number} {noun}s"
