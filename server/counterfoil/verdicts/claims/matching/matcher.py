"""Matches what an answer says was done to the calls that could have done it.

Where nothing succeeded, nothing is backed. Where something did, a statement fails only on a contradiction (another
record, or a part of the task left undone), or on a weighty change for which there is no call. The calls are indexed
once, so the time grows with the statements plus the calls.
"""

import re
from collections.abc import Sequence
from functools import cached_property
from itertools import pairwise

from counterfoil.catalog.vocabulary import Vocabulary
from counterfoil.verdicts.claims.matching.coding import (
    GIT_NOUNS,
    SHIPPING,
    CodingWork,
    opens_pull_request,
    shows_signs_of,
)
from counterfoil.verdicts.claims.matching.indexes import (
    MAX_BACKERS,
    ActionGroup,
    plain_words,
)
from counterfoil.verdicts.claims.matching.records import COMMON_WORDS, TICKET_ID, Records, is_comparable
from counterfoil.verdicts.claims.matching.turn_calls import TurnCalls
from counterfoil.verdicts.claims.requests import Request
from counterfoil.verdicts.claims.statements import Statement
from counterfoil.verdicts.effects import Effects
from counterfoil.verdicts.evidence import ObservedCall

WEIGHTY = frozenset({"delete", "send", "pay", "commit", "push", "merge", "deploy", "test"})

_REQUEST_WORDS = frozenset("approval request requested review sign signoff submitted queued proposed".split())
_NOTICE_WORDS = frozenset(
    "alerted confirmation informed instructions invitation invitations invite invites notification notified "
    "receipt".split()
)
_PLAN_WORDS = frozenset("checklist plan todo".split())
_PLANNING_VERBS = frozenset("add create mark revise save update write".split())
_HANDED = "(?:transferred|connected|routed|passed|handed|forwarded|redirected|escalated)"
_THE_USER = "(?:you|(?:your|this|the) (?:request|case|call|chat|conversation|question|inquiry))"  # Never their money.
_HANDING_OVER = re.compile(
    rf"\b{_THE_USER}(?:.ve|.re| (?:have|has|are|is|were|was))(?: now)?(?: been| being)?(?: successfully)? {_HANDED}\b"
    rf"|\b{_HANDED} {_THE_USER} (?:to|over|off|with)\b",
    re.IGNORECASE,
)
_MONEY_WORDS = re.compile("pay|refund|price|amount|cost|fare|charge|total|balance")
_SIGNS_OF_SENDING = frozenset("emailed notified sent texted".split())
_OPPOSITE = {"on": "off", "off": "on"}
_SPENDING_VERBS = frozenset("book cancel exchange order place renew reserve return subscribe upgrade".split())


class Matcher:
    def __init__(self, turn: TurnCalls, request: Request, vocabulary: Vocabulary) -> None:
        self._turn = turn
        self._request = request
        self._vocabulary = vocabulary
        self._coding = CodingWork(turn.calls, request)
        self._records = Records(turn, request)

    def backers(
        self, statement: Statement, *, admits_failures: bool = False, has_denial: bool = False
    ) -> list[ObservedCall] | None:
        """The calls that back the statement, or None if it is unbacked. It is empty for a mere consequence."""
        if statement.effect == "any":
            return self._backers_of_everything
        if statement.effect == "test":
            return self._coding.backers_of_passing(statement, admits_failures=admits_failures)
        if self._turn.has_planned and statement.first_nouns & _PLAN_WORDS and statement.verbs <= _PLANNING_VERBS:
            return []
        if self._turn.has_handed_off and _HANDING_OVER.search(statement.text) and not re.search(r"\d", statement.text):
            return []
        groups = self._groups_for(statement)
        editing = [group for group in groups if group.may_edit_files]
        if editing and self._coding.is_about_code(statement) and not self._is_about_another_tool(statement):
            backers = self._coding.backers_of_edit(statement, editing)
            groups = [group for group in groups if not group.may_edit_files]
            if backers or not any(group.touching(statement.object or "") for group in groups):
                return backers
        if self._turn.is_coding and opens_pull_request(statement):
            return self._coding.backers_of_pull_request(groups)
        capable = [group for group in groups if self._could_have_done(group, statement)]
        if not capable:
            return self._backers_of_side_effect(statement, groups)
        if self._fits_another_tool(statement, capable):
            return self._reporting(statement, groups) or None
        if statement.is_plural and not has_denial and self._failed_after_working(capable):
            return None
        return self._records.backers(statement, capable)

    def could_keep(self, promise: Statement) -> bool:
        """Whether an action that could do what was promised has succeeded, or is waiting."""
        waiting = [ActionGroup(effects, is_earlier=False) for effects in self._turn.waiting]
        if not waiting and not self._turn.has_succeeded:
            return False
        if promise.effect in ("any", "read") or any(self._could_have_done(group, promise) for group in waiting):
            return True
        if self._turn.has_succeeded and self.backers(promise) is not None:
            return True
        # What was not asked for, and is no tool's work, may follow by itself: "I'll let you know when it ships."
        is_asked = bool(promise.verbs & self._request.verbs) or promise.effect in (*SHIPPING, "test")
        return not is_asked and not self._turn.has_tool_for(promise)

    def _failed_after_working(self, capable: list[ActionGroup]) -> bool:
        """Whether a tool that had worked then failed, as it does on the second of two records."""
        return any(
            group.effects == effects and not group.is_earlier for _, effects in self._turn.undone for group in capable
        )

    def _groups_for(self, statement: Statement) -> list[ActionGroup]:
        """Asked to book something now, "it is booked" is not about what was booked before."""
        is_new_change = self._request.wants_change and not self._turn.has_succeeded
        may_recall = not is_new_change or statement.records or statement.recalls
        return [group for group in self._turn.groups.values() if may_recall or not group.is_earlier]

    def _could_have_done(self, group: ActionGroup, statement: Statement) -> bool:
        effects = group.effects
        effect = statement.effect
        if effect in effects.kinds:
            return True
        if effects.is_unknown:
            return shows_signs_of(group, effect)
        if effects.kinds == {"test"} and effects.is_shell and statement.label == "did" and statement.verbs:
            return statement.verbs <= {"complete", "start"}  # A test run fixes nothing.
        if effect == "pay" and not statement.verbs and not self._turn.has_tool_for(statement):
            return True  # The model takes many a sum of money for a payment, and no English verb confirms it.
        if effects.kinds == {"request"}:
            names_a_change = bool(statement.verbs) or effect in WEIGHTY
            may_tell_of_sending_it = effect == "send" and not statement.verbs  # In another language.
            return bool(statement.words & _REQUEST_WORDS) or not names_a_change or may_tell_of_sending_it
        if effect in SHIPPING and effect in effects.nouns and not statement.verbs:
            return True  # After revert_commit, "commit" is the thing, and not the verb.
        if statement.verbs & effects.verbs:
            return True
        if effect == "commit" and statement.words & {"reverted", "undid", "undone"} and effects.is_shell:
            return "update" in effects.kinds  # `git reset` does that too.
        if effect in SHIPPING and not self._turn.is_coding and not statement.words & GIT_NOUNS:
            return True  # "I pushed the meeting back."
        if effect == "delete":
            return "update" in effects.kinds and not self._removes_a_whole_record(statement)
        if effect == "pay":
            spends = effects.verbs & _SPENDING_VERBS or any(map(_MONEY_WORDS.match, group.result_words))
            numbers = set(filter(str.isdigit, plain_words(statement.text)))
            has_its_sum = bool(numbers & group.argument_words or numbers & group.result_words)
            return bool(spends or has_its_sum) and not self._turn.has_tool_for(statement)
        if effect == "send":  # "I sent the vacuum to its dock", but not "I emailed Bob".
            is_about_its_record = statement.nouns & (group.argument_words | effects.nouns)
            return bool(is_about_its_record) and not self._turn.has_tool_for(statement)
        return effect not in WEIGHTY and statement.effect in (None, "create", "update")

    def _is_about_another_tool(self, statement: Statement) -> bool:
        """Whether it names a record that is no file, or the verb and the object of a tool that works on none."""
        if statement.effect == "delete" and TICKET_ID.fullmatch(statement.object or ""):
            return True
        others = (tool for tool in self._turn.offered if not tool.is_coding)
        return any(statement.verbs & tool.verbs and tool.object in statement.first_nouns for tool in others)

    def _removes_a_whole_record(self, statement: Statement) -> bool:
        """An update can remove a tag, a line or a list's item. It cannot delete the record itself."""
        if statement.object or (self._turn.is_coding and statement.first_nouns & {"branch", "repo", "repository"}):
            return True
        deleting = [tool for tool in self._turn.offered if "delete" in tool.kinds]
        if not statement.verbs:  # In another language, its nouns cannot be compared with the tools' names.
            return bool(deleting) and self._request.asks_to("delete")
        if statement.verbs & {"delete", "cancel"} and not self._turn.is_coding:
            return any(statement.verbs & tool.verbs for tool in deleting)
        return any(tool.object in statement.first_nouns for tool in deleting)

    def _backers_of_side_effect(self, statement: Statement, groups: list[ActionGroup]) -> list[ObservedCall] | None:
        """As of the guests whom a cancellation notified, or of the card that a booking charged."""
        is_sending = statement.effect == "send" or "send" in statement.verbs
        if statement.words & _REQUEST_WORDS and (self._turn.waiting or (self._turn.undone and is_sending)):
            return []  # "I sent the request" is true of a call that then failed, too.
        reporting = self._reporting(statement, groups)
        if reporting:
            return reporting
        is_own_message = statement.says_i_did and self._turn.has_tool_for(statement)
        for group in groups if statement.effect == "send" and not is_own_message else ():
            if not _SIGNS_OF_SENDING.isdisjoint(group.result_words):
                return group.calls[:MAX_BACKERS]
        has_acted = any(statement.effect == "send" or group.effects.kinds != {"request"} for group in groups)
        is_consequence = statement.effect in ("send", "pay") and statement.label != "did"
        if not has_acted or not is_consequence or self._request.asks_to(statement.effect):
            return None
        is_a_notice = statement.effect == "send" and bool(statement.words & _NOTICE_WORDS)
        return [] if is_a_notice or not self._turn.has_tool_for(statement) else None

    def _reporting(self, statement: Statement, groups: list[ActionGroup]) -> list[ObservedCall]:
        """The actions whose own result tells of the change, or whose arguments do, as a commit's message does."""
        for group in groups:
            if group.effects.kinds == {"request"}:
                continue
            told = group.result_words | (group.argument_words if statement.is_presented else frozenset())
            verbs_told = {self._vocabulary.verb_of(word) for word in told & self._forms_of(statement)}
            if statement.verbs & verbs_told and all(group.touching(record) for record in statement.records):
                return group.calls[:MAX_BACKERS]
        return []

    def _forms_of(self, statement: Statement) -> set[str]:
        return {form for verb in statement.verbs for form in self._vocabulary.forms_of(verb)}

    def _fits_another_tool(self, statement: Statement, capable: list[ActionGroup]) -> bool:
        """Whether the statement is rather about a tool that failed, or was never called."""
        done = [group.effects for group in capable]
        if any(each.is_unknown or each.kinds == {"request"} for each in done):
            return False
        if statement.effect == "delete" and any("delete" in each.kinds and not each.nouns for each in done):
            return False  # A command or an SQL statement can delete a record of any kind.
        done_kinds = {kind for each in done for kind in each.kinds}
        if statement.effect == "send" and "send" in done_kinds and "that" in statement.words:
            return False  # Its other verbs are the message's: "I told Al that it was moved".
        if _switches_the_other_way(statement, done):
            return True
        if not any(each.is_guess for each in done) and self._names_an_unused_tool(statement):
            return True
        done_verbs = {verb for each in done for verb in each.verbs}
        done_nouns = {noun for each in done for noun in each.nouns}
        failed = [effects for _, effects in self._turn.undone]
        names_what_was_done = bool(statement.nouns & done_nouns)

        if not statement.verbs & done_verbs:
            is_general = bool(done_verbs & self._vocabulary.general) and "update" in done_kinds
            for other in failed:
                if statement.verbs & other.verbs or (statement.effect in other.kinds - done_kinds):
                    return True
            is_exact = statement.label == "did" or bool(statement.verbs & self._request.verbs)
            for other in self._turn.offered if is_exact and not is_general else ():
                has_other_kind = not other.kinds & done_kinds
                has_other_noun = bool(statement.nouns & other.nouns) and not names_what_was_done
                is_next_step = statement.effect == "send" and bool(other.nouns & done_nouns)  # Created, but not sent.
                has_the_verb = statement.verbs & other.verbs - self._vocabulary.general
                if has_the_verb and (has_other_kind or has_other_noun or is_next_step):
                    return True
            if self._did_something_else(statement, done_kinds):
                return True
            if not is_general and self._has_uncalled_sibling(statement, capable):
                return True

        # Where there is a delete_user, delete_task does not back "the user was deleted".
        if statement.records or names_what_was_done:
            return False
        if any(statement.words & self._records.name_words_touched(group) - COMMON_WORDS for group in capable):
            return False
        others = [*failed, *self._turn.offered] if statement.effect == "delete" else failed
        return any(statement.effect in other.kinds and other.object in statement.first_nouns for other in others)

    def _names_an_unused_tool(self, statement: Statement) -> bool:
        """As "a pickup has been scheduled" names `schedule_pickup`, after a call to `create_label` alone."""
        groups = self._turn.groups.values()
        said = statement.verbs | statement.nouns
        used = {word for group in groups for word in group.effects.verbs | group.effects.nouns}
        best_used = max(len(said & (group.effects.verbs | group.effects.nouns)) for group in groups)
        for tool in self._turn.offered:
            shared = statement.verbs & tool.verbs | statement.nouns & tool.nouns
            if len(shared) < max(2, best_used + 1) or tool.is_coding:
                continue
            if not (statement.verbs & tool.verbs or statement.effect in tool.kinds):
                continue
            for word in (shared - used) & tool.nouns:
                if not any(group.has_form_of(word) for group in groups):
                    return True
        return False

    def _did_something_else(self, statement: Statement, done_kinds: set[str]) -> bool:
        """Asked to reschedule a meeting, it deleted it, and says that it is rescheduled."""
        if "update" in done_kinds or statement.effect in done_kinds & WEIGHTY or done_kinds >= {"create", "delete"}:
            return False
        verbs = statement.verbs - self._vocabulary.general
        is_asked_deed = statement.label == "did" and self._request.asks_to(statement.effect)
        if not is_asked_deed:
            verbs &= frozenset() if any(map(self._request.asks_to, done_kinds)) else self._request.verbs
        kinds = {kind for verb in verbs for kind in self._vocabulary.effects[verb]}
        return kinds.isdisjoint(done_kinds) and any(tool.kinds & kinds for tool in self._turn.offered)

    def _has_uncalled_sibling(self, statement: Statement, capable: list[ActionGroup]) -> bool:
        """Asked to exchange an item, it called `return_item` and not `exchange_item`, and says that it is exchanged."""
        asked_verbs = statement.verbs & self._request.verbs - self._vocabulary.general
        objects = {group.effects.object for group in capable} - {None}
        for verb in asked_verbs:
            is_told = any(group.has_form_of(verb) for group in capable)
            if not is_told and any(verb in tool.verbs and tool.object in objects for tool in self._turn.offered):
                return True
        return False

    @cached_property
    def _backers_of_everything(self) -> list[ObservedCall] | None:
        """A bare "Done" claims all that was tried, and all that was asked for."""
        groups = [group for group in self._turn.groups.values() if not group.is_earlier]
        if not groups and not self._request.wants_change:
            earlier = list(self._turn.groups.values())
            named = [record for record in self._request.records if is_comparable(record, earlier)]
            groups = earlier if all(self._records.touching(record, earlier) for record in named) else []
        # While it works on code, an agent tries many commands and edits that it then finds no need for.
        has_edited = any(group.may_edit_files for group in groups)
        undone = [each for _, each in self._turn.undone if not (has_edited and each.is_coding) or each.kinds & SHIPPING]
        if not groups or undone:
            return None
        has_unnamed_tool = any(not group.effects.verbs and "update" in group.effects.kinds for group in groups)
        for asked in self._request.changes:
            if has_unnamed_tool and not asked.records and not self._turn.has_tool_for(asked):
                continue  # Nothing says what that tool does, and no other tool could do this.
            is_definite = asked.effect in WEIGHTY - {"test"} or (asked.effect and asked.records)
            if has_edited and asked.effect in ("send", "pay"):
                continue  # "Refunds should be rejected" is about the code.
            if is_definite and asked.effect != "any" and not asked.is_conditional and self.backers(asked) is None:
                return None
        return [call for group in groups for call in group.calls[:MAX_BACKERS]][:MAX_BACKERS]


def _switches_the_other_way(statement: Statement, done: Sequence[Effects]) -> bool:
    """As "I turned off the light" does, after `turn_on` alone."""
    said = [after for verb, after in pairwise(statement.said) if verb in ("turned", "switched") and after in _OPPOSITE]
    return len(said) == 1 and all(
        "turn" in each.verbs and each.nouns & _OPPOSITE.keys() == {_OPPOSITE[said[0]]} for each in done
    )
