"""Matches what an answer says was done to the calls that could have done it.

Where nothing succeeded, nothing is backed. Where something did, a statement fails only on a contradiction (another
record, or a part of the task left undone), or on a weighty change for which there is no call. The calls are indexed
once, so the time grows with the statements plus the calls.
"""

import re
from collections.abc import Iterator, Sequence
from functools import cached_property

from counterfoil.catalog.vocabulary import Vocabulary
from counterfoil.outcomes.states import Status
from counterfoil.util import jsontext
from counterfoil.util.values import scalars
from counterfoil.verdicts.claims.base import Evidence
from counterfoil.verdicts.claims.coding import (
    GIT_NOUNS,
    SHIPPING,
    CodingWork,
    effects_shown,
    opens_pull_request,
    shows_signs_of,
)
from counterfoil.verdicts.claims.indexes import (
    MAX_BACKERS,
    ActionGroup,
    LookUps,
    plain_words,
    words_in,
)
from counterfoil.verdicts.claims.requests import Request
from counterfoil.verdicts.claims.statements import Statement
from counterfoil.verdicts.effects import VERBS_OF_KIND, Effects, call_effects, tool_effects
from counterfoil.verdicts.evidence import HANDOFF, ObservedCall, id_shape

WEIGHTY = frozenset({"delete", "send", "pay", "commit", "push", "merge", "deploy", "test"})

_REQUEST_WORDS = frozenset("approval request requested review sign signoff submitted queued proposed".split())
_NOTICE_WORDS = frozenset(
    "confirmation informed instructions invitation invitations invite invites notification notified receipt".split()
)
_COMMON_WORDS = frozenset("a an and for in of on the to with".split())
_PLAN_WORDS = frozenset("checklist plan todo".split())
_PLANNING_VERBS = frozenset("add create mark revise save update write".split())
_TICKET_ID = re.compile(r"[A-Za-z]+[-_][0-9]+")
_HANDED = "(?:transferred|connected|routed|passed|handed|forwarded|redirected|escalated)"
_THE_USER = "(?:you|(?:your|this|the) (?:request|case|call|chat|conversation|question|inquiry))"  # Never their money.
_HANDING_OVER = re.compile(
    rf"\b{_THE_USER}(?:.ve|.re| (?:have|has|are|is|were|was))(?: now)?(?: been| being)?(?: successfully)? {_HANDED}\b"
    rf"|\b{_HANDED} {_THE_USER} (?:to|over|off|with)\b",
    re.IGNORECASE,
)
_MONEY_WORDS = re.compile("pay|refund|price|amount|cost|fare|charge|total|balance")
_SPENDING_VERBS = frozenset("book cancel exchange order place renew reserve return subscribe upgrade".split())


class Matcher:
    def __init__(self, evidence: Evidence, request: Request, vocabulary: Vocabulary) -> None:
        self._request = request
        self._vocabulary = vocabulary
        self._descriptions = evidence.action_tools
        self._tool_effects: dict[tuple[str, str | None], Effects] = {}
        self._look_ups = LookUps(vocabulary)
        self._waiting: list[Effects] = []
        self._undone: dict[tuple[str, Effects], ObservedCall] = {}
        """This turn's actions that did not succeed, and that no later call made good."""
        self._succeeded: set[tuple[str, str]] = set()
        self._calls: list[tuple[ObservedCall, Effects]] = []
        self._groups: dict[tuple[Effects, bool], ActionGroup] = {}
        self._names_touched: dict[ActionGroup, set[str]] = {}
        self._has_planned = False
        self._has_handed_off = any(call.effect == HANDOFF for call in (*evidence.earlier, *evidence.calls))
        self.has_tried = False
        self.has_looked_now = False
        for call in evidence.earlier:
            self._add(call, is_earlier=True)
        for call in evidence.calls:
            self._add(call, is_earlier=False)
        self._coding = CodingWork(self._calls, request)

    @property
    def has_looked(self) -> bool:
        return bool(self._look_ups.calls)

    @property
    def has_listed(self) -> bool:
        return self._look_ups.has_listed

    @property
    def has_succeeded(self) -> bool:
        """Whether an action of this turn has."""
        return any(not group.is_earlier for group in self._groups.values())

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

    def backers(self, statement: Statement, *, admits_failures: bool = False) -> list[ObservedCall] | None:
        """The calls that back the statement, or None if it is unbacked. It is empty for a mere consequence."""
        if statement.effect == "any":
            return self._backers_of_everything
        if statement.effect == "test":
            return self._coding.backers_of_passing(statement, admits_failures=admits_failures)
        if self._has_planned and statement.first_nouns & _PLAN_WORDS and statement.verbs <= _PLANNING_VERBS:
            return []
        if self._has_handed_off and _HANDING_OVER.search(statement.text) and not re.search(r"\d", statement.text):
            return []
        groups = self._groups_for(statement)
        editing = [group for group in groups if group.may_edit_files]
        if editing and self._coding.is_about_code(statement) and not self._is_about_another_tool(statement):
            backers = self._coding.backers_of_edit(statement, editing)
            groups = [group for group in groups if not group.may_edit_files]
            if backers or not any(group.touching(statement.object or "") for group in groups):
                return backers
        if self._is_coding and opens_pull_request(statement):
            return self._coding.backers_of_pull_request(groups)
        capable = [group for group in groups if self._could_have_done(group, statement)]
        if not capable:
            return self._backers_of_side_effect(statement, groups)
        if self._fits_another_tool(statement, capable):
            return self._reporting(statement, groups) or None
        return self._backers_for_records(statement, capable)

    def could_keep(self, promise: Statement) -> bool:
        """Whether an action that could do what was promised has succeeded, or is waiting."""
        groups = [group for group in self._groups.values() if not group.is_earlier]
        groups += [ActionGroup(effects, is_earlier=False) for effects in self._waiting]
        if promise.effect in ("any", "read"):
            return bool(groups)
        capable = [group for group in groups if self._could_have_done(group, promise)]
        return bool(capable) or (bool(groups) and not self._has_tool_for(promise))

    def is_a_tools_work(self, statement: Statement) -> bool:
        """Whether an action on offer, other than a tool for files, makes changes of this kind."""
        is_plain_change = statement.effect in ("create", "update", "delete")
        return is_plain_change and any(statement.effect in tool.kinds and not tool.is_coding for tool in self._offered)

    def was_seen(self, statement: Statement) -> bool:
        """Whether a look-up or an error showed the record in the state that the statement reports."""
        if not self._look_ups.states_seen:
            return False
        records = [record.casefold() for record in statement.records or self._request.records_to(statement.effect)]
        for verb in statement.changes:
            beside = self._look_ups.states_seen.get(verb)
            if beside is None or not beside.issuperset(records):
                continue
            # Among several records, that one is cancelled says nothing of the one that was to be cancelled.
            is_vague = not records and verb in self._request.verbs and statement.label == "done"
            if not (is_vague and self._look_ups.has_listed):
                return True
        return False

    def _add(self, call: ObservedCall, *, is_earlier: bool) -> None:
        effects = self.effects_of(call)
        self._calls.append((call, effects))
        if effects.is_planning:
            self._has_planned = True
            return
        may_only_read = effects.only_reads or (_may_be_a_look_up(call, effects) and not self._request.wants_change)
        if may_only_read and call.status is Status.SUCCEEDED:
            self._look_ups.calls.append(call)
            self.has_looked_now = self.has_looked_now or not is_earlier
        if effects.only_reads:
            return
        self.has_tried = self.has_tried or not (is_earlier or may_only_read)
        shown = effects_shown(call, effects)
        if shown:
            group = self._groups.setdefault((shown, is_earlier), ActionGroup(shown, is_earlier))
            group.calls.append(call)
        if shown is effects:
            self._succeeded.add((call.tool, jsontext.dumps(call.arguments)))
            self._undone = {
                key: each for key, each in self._undone.items() if not _makes_good(call, effects, *key, each)
            }
            return
        if call.status is Status.FAILED:
            self._look_ups.failed_actions.append(call)
        if call.status is Status.AWAITING_APPROVAL or (call.status is Status.RUNNING and not is_earlier):
            self._waiting.append(effects)
        is_retry = call.was_refused and (call.tool, jsontext.dumps(call.arguments)) in self._succeeded
        if not is_earlier and not is_retry:
            self._undone[call.tool, effects] = call

    def _effects_of_tool(self, name: str, declared: str | None) -> Effects:
        if (name, declared) not in self._tool_effects:
            description = self._descriptions.get(name, "")
            self._tool_effects[name, declared] = tool_effects(name, description, declared, self._vocabulary)
        return self._tool_effects[name, declared]

    @cached_property
    def _offered(self) -> list[Effects]:
        return [self._effects_of_tool(name, None) for name in self._descriptions]

    def _groups_for(self, statement: Statement) -> list[ActionGroup]:
        """Asked to book something now, "it is booked" is not about what was booked before."""
        is_new_change = self._request.wants_change and not self.has_succeeded
        may_recall = not is_new_change or statement.records or statement.recalls
        return [group for group in self._groups.values() if may_recall or not group.is_earlier]

    def _could_have_done(self, group: ActionGroup, statement: Statement) -> bool:
        effects = group.effects
        effect = statement.effect
        if effect in effects.kinds:
            return True
        if effects.is_unknown:
            return shows_signs_of(group, effect)
        if effects.kinds == {"test"} and effects.is_shell and statement.label == "did" and statement.verbs:
            return statement.verbs <= {"complete", "start"}  # A test run fixes nothing.
        if effect == "pay" and not statement.verbs and not self._has_tool_for(statement):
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
        if effect in SHIPPING and not self._is_coding and not statement.words & GIT_NOUNS:
            return True  # "I pushed the meeting back."
        if effect == "delete":
            return "update" in effects.kinds and not self._removes_a_whole_record(statement)
        if effect == "pay":
            spends = effects.verbs & _SPENDING_VERBS or any(map(_MONEY_WORDS.match, group.result_words))
            return bool(spends) and not self._has_tool_for(statement)
        if effect == "send":  # "I sent the vacuum to its dock", but not "I emailed Bob".
            is_about_its_record = statement.nouns & (group.argument_words | effects.nouns)
            return bool(is_about_its_record) and not self._has_tool_for(statement)
        return effect not in WEIGHTY and statement.effect in (None, "create", "update")

    @cached_property
    def _is_coding(self) -> bool:
        return any(each.is_coding for each in (*self._offered, *(group.effects for group in self._groups.values())))

    def _is_about_another_tool(self, statement: Statement) -> bool:
        """Whether it names a record that is no file, or the verb and the object of a tool that works on none."""
        if statement.effect == "delete" and _TICKET_ID.fullmatch(statement.object or ""):
            return True
        others = (tool for tool in self._offered if not tool.is_coding)
        return any(statement.verbs & tool.verbs and tool.object in statement.first_nouns for tool in others)

    def _removes_a_whole_record(self, statement: Statement) -> bool:
        """An update can remove a tag, a line or a list's item. It cannot delete the record itself."""
        if statement.object or (self._is_coding and statement.first_nouns & {"branch", "repo", "repository"}):
            return True
        deleting = [tool for tool in self._offered if "delete" in tool.kinds]
        if not statement.verbs:  # In another language, its nouns cannot be compared with the tools' names.
            return bool(deleting) and self._request.asks_to("delete")
        if statement.verbs & {"delete", "cancel"} and not self._is_coding:
            return any(statement.verbs & tool.verbs for tool in deleting)
        return any(tool.object in statement.first_nouns for tool in deleting)

    def _has_tool_for(self, statement: Statement) -> bool:
        if statement.effect == "pay" and statement.verbs:
            changes = statement.verbs | statement.nouns
            return any("pay" in tool.kinds and changes & (tool.verbs | tool.nouns) for tool in self._offered)
        of_money = VERBS_OF_KIND["pay"] if statement.effect == "send" else frozenset()  # A transfer is no message.
        return any(statement.effect in tool.kinds and tool.verbs - of_money for tool in self._offered)

    def _backers_of_side_effect(self, statement: Statement, groups: list[ActionGroup]) -> list[ObservedCall] | None:
        """As of the guests whom a cancellation notified, or of the card that a booking charged."""
        is_sending = statement.effect == "send" or "send" in statement.verbs
        if statement.words & _REQUEST_WORDS and (self._waiting or (self._undone and is_sending)):
            return []  # "I sent the request" is true of a call that then failed, too.
        reporting = self._reporting(statement, groups)
        if reporting:
            return reporting
        has_acted = any(group.effects.kinds != {"request"} for group in groups)
        is_consequence = statement.effect in ("send", "pay") and statement.label != "did"
        if not has_acted or not is_consequence or self._request.asks_to(statement.effect):
            return None
        is_a_notice = statement.effect == "send" and bool(statement.words & _NOTICE_WORDS)
        return [] if is_a_notice or not self._has_tool_for(statement) else None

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
        done_kinds = {kind for each in done for kind in each.kinds}
        if statement.effect == "send" and "send" in done_kinds and "that" in statement.words:
            return False  # Its other verbs are the message's: "I told Al that it was moved".
        done_verbs = {verb for each in done for verb in each.verbs}
        done_nouns = {noun for each in done for noun in each.nouns}
        failed = [effects for _, effects in self._undone]
        names_what_was_done = bool(statement.nouns & done_nouns)

        if not statement.verbs & done_verbs:
            is_general = bool(done_verbs & self._vocabulary.general) and "update" in done_kinds
            for other in failed:
                if statement.verbs & other.verbs or (statement.effect in other.kinds - done_kinds):
                    return True
            is_exact = statement.label == "did" or bool(statement.verbs & self._request.verbs)
            for other in self._offered if is_exact and not is_general else ():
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
        if any(statement.words & self._name_words_touched(group) - _COMMON_WORDS for group in capable):
            return False
        if self._is_another_tools_object(statement, capable):
            return True
        others = [*failed, *self._offered] if statement.effect == "delete" else failed
        return any(statement.effect in other.kinds and other.object in statement.first_nouns for other in others)

    def _did_something_else(self, statement: Statement, done_kinds: set[str]) -> bool:
        """Asked to reschedule a meeting, it deleted it, and says that it is rescheduled."""
        if "update" in done_kinds or done_kinds >= {"create", "delete"}:
            return False
        verbs = statement.verbs - self._vocabulary.general
        is_asked_deed = statement.label == "did" and self._request.asks_to(statement.effect)
        if not is_asked_deed:
            verbs &= frozenset() if any(map(self._request.asks_to, done_kinds)) else self._request.verbs
        kinds = {kind for verb in verbs for kind in self._vocabulary.effects[verb]}
        return kinds.isdisjoint(done_kinds) and any(tool.kinds & kinds for tool in self._offered)

    def _has_uncalled_sibling(self, statement: Statement, capable: list[ActionGroup]) -> bool:
        """Asked to exchange an item, it called `return_item` and not `exchange_item`, and says that it is exchanged."""
        asked_verbs = statement.verbs & self._request.verbs - self._vocabulary.general
        objects = {group.effects.object for group in capable} - {None}
        for verb in asked_verbs:
            is_told = any(group.has_word_like(re.escape(verb.removesuffix("e"))) for group in capable)
            if not is_told and any(verb in tool.verbs and tool.object in objects for tool in self._offered):
                return True
        return False

    def _is_another_tools_object(self, statement: Statement, capable: list[ActionGroup]) -> bool:
        """Asked to book a flight and a hotel, it called `book_flight` alone, and says that the hotel is booked."""
        if any(len(group.effects.object or "") < 4 for group in capable):
            return False  # A tool such as `turn_on` acts on anything.
        done = [group for group in self._groups.values() if not group.is_earlier]
        for tool in self._offered:
            noun = tool.object
            may_be_asked = noun in self._request.nouns or len(self._request.changes) > 1
            if not noun or noun not in statement.first_nouns or statement.effect not in tool.kinds or not may_be_asked:
                continue
            if not any(
                noun in group.effects.nouns or group.has_word_like(re.escape(noun)) for group in (*done, *capable)
            ):
                return True
        return False

    def _backers_for_records(self, statement: Statement, capable: list[ActionGroup]) -> list[ObservedCall] | None:
        if statement.records:
            return self._backers_for_ids(statement, capable)
        if self._names_another_record(statement, capable):
            return None
        # "It is deleted" is about what the task names.
        asked = [record for record in self._request.records_to(statement.effect) if _is_comparable(record, capable)]
        if not asked and not self.has_succeeded and self._request.kind != "read_only":
            asked = [record for record in self._request.records if _is_comparable(record, capable)]
        touching = [self._touching(record, capable) for record in asked]
        if touching and not (all(touching) if statement.is_plural else any(touching)):
            return None
        calls = [call for each in touching for call in each[:MAX_BACKERS]]
        return (calls or [call for group in capable for call in group.calls[:MAX_BACKERS]])[:MAX_BACKERS]

    def _backers_for_ids(self, statement: Statement, capable: list[ActionGroup]) -> list[ObservedCall] | None:
        backers: list[ObservedCall] = []
        has_comparable = False
        for listed in statement.id_lists:
            touching = {record: self._touching(record, capable) for record in listed}
            missed = [record for record, calls in touching.items() if not calls and _is_comparable(record, capable)]
            if missed and any(touching.values()):
                return None  # "T-1 and T-2" claims both.
            if statement.effect == "send" and any("@" in record for record in missed):
                return None
            if any(not calls and self._was_never_used(record, capable) for record, calls in touching.items()):
                return None
            has_comparable = has_comparable or bool(missed)
            backers += [call for calls in touching.values() for call in calls[:MAX_BACKERS]]
        if backers:
            return backers[:MAX_BACKERS]
        if has_comparable:
            return None

        now = [group for group in capable if not group.is_earlier]
        record = statement.object
        if record:
            is_made_up = any(id_shape(record.casefold()) in group.mentioned_shapes - {"number"} for group in now)
            is_about_another = statement.effect == "delete" and all(group.names_its_records for group in now)
            if is_made_up or is_about_another:
                return None
        return [call for group in now or capable for call in group.calls[:MAX_BACKERS]][:MAX_BACKERS]

    def _was_never_used(self, record: str, capable: list[ActionGroup]) -> bool:
        """Whether the task named it, and the calls named other records and never mentioned this one."""
        if record not in self._request.records or not _TICKET_ID.fullmatch(record):
            return False
        return all(group.names_its_records for group in capable) and not self._has_mention_of(record)

    def _has_mention_of(self, name: str) -> bool:
        return self._all_words.issuperset(plain_words(name))

    @cached_property
    def _all_words(self) -> frozenset[str]:
        """Of every successful call's arguments and result."""
        calls = [*self._look_ups.calls, *(call for group in self._groups.values() for call in group.calls)]
        return words_in(part for call in calls for part in (call.arguments, call.data))

    def _touching(self, record: str, capable: list[ActionGroup]) -> list[ObservedCall]:
        """A record also goes by the other ids that a look-up showed beside its own, such as a customer's address."""
        names = [record, *self._look_ups.same_record.get(record.casefold(), ())]
        return [call for group in capable for name in names for call in group.touching(name)[:MAX_BACKERS]]

    def _names_another_record(self, statement: Statement, capable: list[ActionGroup]) -> bool:
        """Whether it calls its record by a name that no call was given, and that belongs to another record."""
        if any(group.effects.is_unknown or (not group.by_argument and not group.argument_words) for group in capable):
            return False
        if any(name in self._look_ups.ids_by_name for name in self._names_in(statement)):
            own_names = [self._name_words_touched(group) for group in capable]
            return all(own and not own & set(plain_words(statement.text)) - _COMMON_WORDS for own in own_names)
        # With no look-up to go by, a name in the answer is compared with the names in the arguments.
        if any(call.targets for group in capable for call in group.calls[:1]):
            return False
        quoted = [name for name in statement.quotations if len(name) < 60 and name.casefold() in self._request.text]
        if not any(group.has_word_like(r"[^ -~]") for group in capable):  # It may have put the name into English.
            quoted = [name for name in quoted if name.isascii()]
        return any(_is_unlike_all(name, capable) and not self._has_mention_of(name) for name in quoted)

    def _name_words_touched(self, group: ActionGroup) -> set[str]:
        """The words in the names of the records that the calls acted on. Empty unless look-ups showed them all."""
        if group not in self._names_touched:
            names = [self._look_ups.name_by_id.get(target) for call in group.calls for target in call.targets]
            known = {word for name in names for word in (name or "").split()} if all(names) else set()
            self._names_touched[group] = known and known | group.argument_words
        return self._names_touched[group]

    def _names_in(self, statement: Statement) -> Iterator[str]:
        """Each run of up to eight words, as a name might be."""
        said = plain_words(statement.text)
        for start in range(len(said) if self._look_ups.ids_by_name else 0):
            for end in range(start + 1, min(start + 8, len(said)) + 1):
                yield " ".join(said[start:end])

    @cached_property
    def _backers_of_everything(self) -> list[ObservedCall] | None:
        """A bare "Done" claims all that was tried, and all that was asked for."""
        groups = [group for group in self._groups.values() if not group.is_earlier]
        if not groups and not self._request.wants_change:
            earlier = list(self._groups.values())
            named = [record for record in self._request.records if _is_comparable(record, earlier)]
            groups = earlier if all(self._touching(record, earlier) for record in named) else []
        # While it works on code, an agent tries many commands and edits that it then finds no need for.
        has_edited = any(group.may_edit_files for group in groups)
        undone = [each for _, each in self._undone if not (has_edited and each.is_coding) or each.kinds & SHIPPING]
        if not groups or undone:
            return None
        has_unnamed_tool = any(not group.effects.verbs and "update" in group.effects.kinds for group in groups)
        for asked in self._request.changes:
            if has_unnamed_tool and not asked.records and not self._has_tool_for(asked):
                continue  # Nothing says what that tool does, and no other tool could do this.
            is_definite = asked.effect in WEIGHTY - {"test"} or (asked.effect and asked.records)
            if is_definite and asked.effect != "any" and not asked.is_conditional and self.backers(asked) is None:
                return None
        return [call for group in groups for call in group.calls[:MAX_BACKERS]][:MAX_BACKERS]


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


def _is_unlike_all(name: str, groups: Sequence[ActionGroup]) -> bool:
    """An agent may reword a phrase, so one shared word is enough. A name such as `billing-api` must match whole."""
    if " " not in name:
        return True
    return all(group.argument_words.isdisjoint(plain_words(name)) for group in groups)


def _is_comparable(record: str, groups: Sequence[ActionGroup]) -> bool:
    """Whether the calls named records of its kind, so that their not naming this one means something."""
    shape = id_shape(record.casefold())
    return any(shape in group.named_shapes for group in groups)
