"""Sorts a session's events into turns, and fills their gaps from the assistant's transcript.

A turn ends when the assistant stops, unless it is then sent back: the correction belongs to the same turn. Assistants
mark turns by a prompt, by an id or by neither, and a correction can come with a prompt and an id of its own.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from counterfoil.hooks.events import Event
from counterfoil.verdicts.transcripts import claude_code
from counterfoil.verdicts.transcripts.sessions import AssistantCall, Turn, is_our_note


@dataclass(frozen=True)
class Judged:
    """The hook's own entry in the journal, after it has judged the latest turn."""

    run: str
    was_sent_back: bool


@dataclass
class HookTurn(Turn):
    has_stopped: bool = False
    was_interrupted: bool = False
    judged: list[Judged] = field(default_factory=list)
    earlier_answers: list[str] = field(default_factory=list)
    unpaired: list[Event] = field(default_factory=list)
    """Cursor's events whose call it may yet report a second time."""

    @property
    def open_run(self) -> str | None:
        """The run that is waiting for this turn's correction."""
        return self.judged[-1].run if self.judged and self.judged[-1].was_sent_back else None

    @property
    def times_sent_back(self) -> int:
        return sum(each.was_sent_back for each in self.judged)


def read_turns(entries: Iterable[Event | Judged]) -> list[HookTurn]:
    """The turn that stopped last comes last."""
    sorter = _Sorter()
    for entry in entries:
        sorter.add(entry)
    return sorter.turns


class _Sorter:
    def __init__(self) -> None:
        self.turns: list[HookTurn] = []
        self._between_turns: list[AssistantCall] = []
        """Calls that a subagent made in the background. They go to the turn that will tell of them."""

    def add(self, entry: Event | Judged) -> None:
        if isinstance(entry, Judged):
            self._add_judged(entry)
        elif entry.by_subagent:
            self._add_subagent_event(entry)
        elif entry.kind == "prompt":
            self._add_prompt(entry)
        elif entry.kind == "stop":
            self._add_stop(entry)
        elif entry.call:
            _add_call(self._turn_of(entry), entry, entry.call)
        elif entry.answer:
            _set_answer(self._turn_of(entry), entry.answer)

    @property
    def _working(self) -> HookTurn | None:
        return self.turns[-1] if self.turns and not self.turns[-1].has_stopped else None

    def _start(self) -> HookTurn:
        self.turns.append(HookTurn(calls=self._between_turns))
        self._between_turns = []
        return self.turns[-1]

    def _turn_of(self, event: Event) -> HookTurn:
        for turn in reversed(self.turns):
            if event.turn_id in turn.ids:
                return turn
        working = self._working
        turn = working if working and not (event.turn_id and working.ids) else self._start()
        turn.ids.update(filter(None, [event.turn_id]))
        return turn

    def _add_judged(self, judged: Judged) -> None:
        if not self.turns:
            return
        turn = self.turns[-1]
        turn.judged.append(judged)
        turn.earlier_answers += turn.texts
        turn.texts = []
        turn.has_answer = False

    def _add_subagent_event(self, event: Event) -> None:
        """A subagent's prompts and turns are its own. Only its calls count."""
        if not event.call:
            return
        is_correcting = self.turns and self.turns[-1].open_run
        calls = self.turns[-1].calls if self._working or is_correcting else self._between_turns
        calls.append(event.call)

    def _add_prompt(self, event: Event) -> None:
        prompt = event.prompt or ""
        working = self._working
        if is_our_note(prompt) and self.turns:
            turn = self.turns[-1]
            turn.has_stopped = False
        elif working and (event.turn_id in working.ids or claude_code.is_notification(prompt)):
            turn = working
        else:
            turn = self._start()
        turn.ids.update(filter(None, [event.turn_id]))

        if claude_code.is_notification(prompt):
            ended = claude_code.ended_in_background(prompt, (call for each in self.turns for call in each.calls))
            turn.calls += [ended] if ended else []
        elif not is_our_note(prompt):
            turn.add_task(prompt)

    def _add_stop(self, event: Event) -> None:
        turn = self._turn_of(event)
        self.turns = [*(each for each in self.turns if each is not turn), turn]
        if event.answer:
            _set_answer(turn, event.answer)
        if len(self.turns) > 1 and _is_correction(turn, event, self.turns[-2]):
            self.turns.pop()
            turn = _joined(self.turns[-1], turn)

        if turn.task is None and not is_our_note(event.prompt or ""):
            turn.task = event.prompt
        turn.has_stopped = True
        turn.was_interrupted = event.was_interrupted
        turn.awaits_background |= event.awaits_background


def _is_correction(turn: HookTurn, stop: Event, previous: HookTurn) -> bool:
    if turn.judged or not previous.judged:
        return False
    if stop.is_correction:
        return turn.task is None or bool(previous.open_run)
    if turn.task is not None or not previous.open_run:
        return False
    # Nothing says that it is one, or that it is not. An assistant that only repeats itself must not go round for ever.
    if stop.prompt:
        return stop.prompt == previous.task
    return turn.texts == previous.earlier_answers[-1:] and not turn.ids


def _joined(turn: HookTurn, correction: HookTurn) -> HookTurn:
    turn.calls += correction.calls
    turn.ids |= correction.ids
    turn.texts = correction.texts
    turn.has_answer = correction.has_answer
    turn.awaits_background |= correction.awaits_background
    return turn


def _set_answer(turn: Turn, answer: str) -> None:
    turn.texts = [answer]
    turn.has_answer = True


def _add_call(turn: HookTurn, event: Event, call: AssistantCall) -> None:
    turn.awaits_background |= event.awaits_background
    twin = next((other for other in turn.unpaired if _are_one_call(event, other)), None)
    if not twin or not twin.call:
        # An event comes twice if the hook is in two settings files.
        if not any(_is_repeat(call, other) for other in turn.calls):
            turn.calls.append(call)
            turn.unpaired += [event] if event.reported_as else []
        return

    turn.unpaired.remove(twin)
    generic, specific = (call, twin.call) if event.reported_as == "generic" else (twin.call, call)
    # Only the generic event has a command's exit code, and only the specific one has a whole MCP result.
    has_whole_result = specific.mcp_tool and (specific.is_error or not generic.is_error)
    turn.calls[turn.calls.index(twin.call)] = specific if has_whole_result else generic


def _is_repeat(call: AssistantCall, other: AssistantCall) -> bool:
    return call.id == other.id and call.model_copy(update={"ended_at": other.ended_at}) == other


def _are_one_call(event: Event, other: Event) -> bool:
    if not event.call or not other.call or event.reported_as == other.reported_as:
        return False
    return _identity(event.call) == _identity(other.call)


def _identity(call: AssistantCall) -> object:
    if call.mcp_tool:
        return call.mcp_tool, call.arguments
    if call.tool in ("Write", "Edit"):
        return "edit", call.arguments.get("file_path") or call.arguments.get("path")
    return call.tool, call.arguments.get("command")


# What a transcript adds


def fill_from_transcript(turns: list[HookTurn], saved: Sequence[Turn]) -> list[Turn]:
    """Completes the last of `turns`. Returns the saved turns before it, with only the calls that no event reported.

    Codex's events have no exit code, and it sends none for an MCP call that failed. The hook may also have been added
    in the middle of a session.
    """
    while saved and len(turns) > 1 and _was_added_to(turns[-2], turns[-1], saved[-1]):
        added = turns.pop()
        added.calls = [*turns[-1].calls, *added.calls]
        added.ids |= turns.pop().ids
        added.task = saved[-1].task
        turns.append(added)
    turn = turns[-1]
    correct_calls(turns, (call for each in saved for call in each.calls))
    reported = {call.id for each in turns for call in each.calls}

    def unreported(saved_turn: Turn) -> list[AssistantCall]:
        # One with no result may only be lagging.
        return [call for call in saved_turn.calls if call.id not in reported and call.result is not None]

    earlier = list(saved)
    if earlier and _is_same_turn(turn, earlier[-1]):
        same = earlier.pop()
        turn.calls = sorted([*unreported(same), *turn.calls], key=lambda call: call.ended_at or 0)
        turn.task = same.task if turn.task is None else turn.task
        turn.awaits_background |= same.awaits_background
        if not turn.has_answer and same.answer and same.answer not in turn.earlier_answers:
            _set_answer(turn, same.answer)
    return [Turn(task=each.task, calls=unreported(each)) for each in earlier]


def correct_calls(turns: Iterable[Turn], saved_calls: Iterable[AssistantCall]) -> None:
    """A transcript's result is what the model was told, and has the gateway's id for the call."""
    by_id = {call.id: call for call in saved_calls if call.result is not None}
    for turn in turns:
        turn.calls = [_corrected(call, by_id.get(call.id)) for call in turn.calls]


def _corrected(call: AssistantCall, saved: AssistantCall | None) -> AssistantCall:
    if not saved or saved.tool != call.tool:
        return call
    update = {"result": saved.result, "is_error": saved.is_error}
    return call.model_copy(update=update | saved.model_dump(include={"gateway_call", "receipt"}, exclude_none=True))


def _was_added_to(previous: HookTurn, turn: HookTurn, saved: Turn) -> bool:
    """What the user types while the assistant is working can come as a prompt with an id of its own."""
    if previous.has_stopped or not previous.task or not turn.task or not saved.task:
        return False
    return saved.task.endswith(f"{previous.task.strip()}\n{turn.task.strip()}")


def _is_same_turn(turn: HookTurn, saved: Turn) -> bool:
    """A transcript lags, so its last turn may be the one before."""
    if turn.ids and saved.ids:
        return bool(turn.ids & saved.ids)
    if {call.id for call in turn.calls} & {call.id for call in saved.calls}:
        return True
    if saved.answer and turn.answer:
        return saved.answer.strip() in (text.strip() for text in (turn.answer, *turn.earlier_answers))
    if turn.task is not None:
        return turn.task.strip() == (saved.task or "").strip()
    return True
