"""What a turn's calls came to, and what the tools on offer can do."""

from functools import cached_property

from counterfoil.catalog.vocabulary import Vocabulary
from counterfoil.outcomes.states import Status
from counterfoil.util import jsontext
from counterfoil.util.values import scalars
from counterfoil.verdicts.claims.base import Evidence
from counterfoil.verdicts.claims.matching.coding import effects_shown
from counterfoil.verdicts.claims.matching.indexes import ActionGroup, LookUps
from counterfoil.verdicts.claims.requests import Request
from counterfoil.verdicts.claims.statements import Statement
from counterfoil.verdicts.effects import VERBS_OF_KIND, Effects, call_effects, tool_effects
from counterfoil.verdicts.evidence import HANDOFF, ObservedCall


class TurnCalls:
    def __init__(self, evidence: Evidence, request: Request, vocabulary: Vocabulary) -> None:
        self._request = request
        self._vocabulary = vocabulary
        self._descriptions = evidence.action_tools
        self._tool_effects: dict[tuple[str, str | None], Effects] = {}
        self.look_ups = LookUps(vocabulary)
        self.waiting: list[Effects] = []
        self.undone: dict[tuple[str, Effects], ObservedCall] = {}
        """This turn's actions that did not succeed, and that no later call made good."""
        self._succeeded: set[tuple[str, str]] = set()
        self.calls: list[tuple[ObservedCall, Effects]] = []
        self.groups: dict[tuple[Effects, bool], ActionGroup] = {}
        self.has_planned = False
        self.has_handed_off = any(call.effect == HANDOFF for call in (*evidence.earlier, *evidence.calls))
        self.has_tried = False
        self.has_looked_now = False
        for call in evidence.earlier:
            self._add(call, is_earlier=True)
        for call in evidence.calls:
            self._add(call, is_earlier=False)

    @property
    def has_looked(self) -> bool:
        return bool(self.look_ups.calls)

    @property
    def has_called(self) -> bool:
        """Whether this turn has tried an action, or has had a look-up's result."""
        return self.has_tried or self.has_looked_now

    @property
    def has_listed(self) -> bool:
        return self.look_ups.has_listed

    @property
    def has_succeeded(self) -> bool:
        """Whether an action of this turn has."""
        return any(not group.is_earlier for group in self.groups.values())

    @cached_property
    def offered(self) -> list[Effects]:
        return [self._effects_of_tool(name, None) for name in self._descriptions]

    @cached_property
    def is_coding(self) -> bool:
        return any(each.is_coding for each in (*self.offered, *(group.effects for group in self.groups.values())))

    def effects_of(self, call: ObservedCall) -> Effects:
        tool = self._effects_of_tool(call.tool, call.effect)
        if not call.action:
            return tool if tool.only_reads else Effects()
        return call_effects(tool, call.tool, call.effect, call.arguments, self._vocabulary)

    def has_acted(self, call: ObservedCall, *, is_told_of: bool) -> bool:
        """Whether there is a reason to think that it changed something, or would have if it had succeeded."""
        effects = self.effects_of(call)
        if call.status is not Status.SUCCEEDED:
            return not effects.only_reads
        if _may_be_a_look_up(call, effects):
            return self._request.wants_change or is_told_of
        return not effects.only_reads and bool(effects_shown(call, effects))

    def is_a_tools_work(self, statement: Statement) -> bool:
        """Whether an action on offer, other than a tool for files, makes changes of this kind.

        Updates are left out, since users make many themselves: "Good, roaming has been turned on".
        """
        is_plain_change = statement.effect in ("create", "delete", "send", "pay")
        return is_plain_change and any(statement.effect in tool.kinds and not tool.is_coding for tool in self.offered)

    def has_tool_for(self, statement: Statement) -> bool:
        if statement.effect == "pay" and statement.verbs:
            changes = statement.verbs | statement.nouns
            return any("pay" in tool.kinds and changes & (tool.verbs | tool.nouns) for tool in self.offered)
        of_money = VERBS_OF_KIND["pay"] if statement.effect == "send" else frozenset()  # A transfer is no message.
        return any(statement.effect in tool.kinds and tool.verbs - of_money for tool in self.offered)

    def was_seen(self, statement: Statement) -> bool:
        """Whether a look-up or an error showed the record in the state that the statement reports."""
        if not self.look_ups.states_seen:
            return False
        records = [record.casefold() for record in statement.records or self._request.records_to(statement.effect)]
        for verb in statement.changes:
            beside = self.look_ups.states_seen.get(verb)
            if beside is None or not beside.issuperset(records):
                continue
            # Among several records, that one is cancelled says nothing of the one that was to be cancelled.
            is_vague = not records and verb in self._request.verbs and statement.label == "done"
            if not (is_vague and self.look_ups.has_listed):
                return True
        return False

    def _add(self, call: ObservedCall, *, is_earlier: bool) -> None:
        effects = self.effects_of(call)
        self.calls.append((call, effects))
        if effects.is_planning:
            self.has_planned = True
            return
        may_only_read = effects.only_reads or (_may_be_a_look_up(call, effects) and not self._request.wants_change)
        if may_only_read and call.status is Status.SUCCEEDED:
            self.look_ups.calls.append(call)
            self.has_looked_now = self.has_looked_now or not is_earlier
        if effects.only_reads:
            return
        self.has_tried = self.has_tried or not (is_earlier or may_only_read)
        shown = effects_shown(call, effects)
        if shown:
            group = self.groups.setdefault((shown, is_earlier), ActionGroup(shown, is_earlier))
            group.calls.append(call)
        if shown is effects:
            self._succeeded.add((call.tool, jsontext.dumps(call.arguments)))
            self.undone = {key: each for key, each in self.undone.items() if not _makes_good(call, effects, *key, each)}
            return
        if call.status is Status.FAILED:
            self.look_ups.failed_actions.append(call)
        if call.status is Status.AWAITING_APPROVAL or (call.status is Status.RUNNING and not is_earlier):
            self.waiting.append(effects)
        is_retry = call.was_refused and (call.tool, jsontext.dumps(call.arguments)) in self._succeeded
        if not is_earlier and not is_retry:
            self.undone[call.tool, effects] = call

    def _effects_of_tool(self, name: str, declared: str | None) -> Effects:
        if (name, declared) not in self._tool_effects:
            description = self._descriptions.get(name, "")
            self._tool_effects[name, declared] = tool_effects(name, description, declared, self._vocabulary)
        return self._tool_effects[name, declared]


def _may_be_a_look_up(call: ObservedCall, effects: Effects) -> bool:
    """As a client's own tool with no verb in its name may be, such as `washer_state`."""
    return effects.is_guess and not call.receipt


def _makes_good(
    success: ObservedCall, effects: Effects, tool: str, failed_effects: Effects, failed: ObservedCall
) -> bool:
    """A later success of the same tool does, and so does another tool's on the same arguments."""
    if success.tool == tool:
        return effects.is_unknown or failed_effects.is_unknown or failed_effects.kinds <= effects.kinds
    return failed_effects.kinds <= effects.kinds and bool(
        set(scalars(failed.arguments)) & set(scalars(success.arguments))
    )
