"""Checks that the calls acted on the records that a claim is about, by id or by name."""

import re
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import pairwise

from counterfoil.verdicts.claims.matching.indexes import MAX_BACKERS, ActionGroup, plain_words, words_in
from counterfoil.verdicts.claims.matching.turn_calls import TurnCalls
from counterfoil.verdicts.claims.requests import Request
from counterfoil.verdicts.claims.statements import Statement
from counterfoil.verdicts.evidence import ObservedCall, id_shape

COMMON_WORDS = frozenset("a an and for in of on the to with".split())
TICKET_ID = re.compile(r"[A-Za-z]+[-_][0-9]+")


class Records:
    def __init__(self, turn: TurnCalls, request: Request) -> None:
        self._turn = turn
        self._request = request
        self._names_touched: dict[ActionGroup, set[str]] = {}

    def backers(self, statement: Statement, capable: list[ActionGroup]) -> list[ObservedCall] | None:
        if statement.records:
            return self._backers_for_ids(statement, capable)
        if self._names_another_record(statement, capable):
            return None
        # "It is deleted" is about what the task names.
        asked = [record for record in self._request.records_to(statement.effect) if is_comparable(record, capable)]
        if not asked and not self._turn.has_succeeded and self._request.kind != "read_only":
            asked = [record for record in self._request.records if is_comparable(record, capable)]
        touching = [self.touching(record, capable) for record in asked]
        if touching and not (all(touching) if statement.is_plural else any(touching)):
            return None
        calls = [call for each in touching for call in each[:MAX_BACKERS]]
        return (calls or [call for group in capable for call in group.calls[:MAX_BACKERS]])[:MAX_BACKERS]

    def _backers_for_ids(self, statement: Statement, capable: list[ActionGroup]) -> list[ObservedCall] | None:
        backers: list[ObservedCall] = []
        has_comparable = False
        for listed in statement.id_lists:
            touching = {record: self.touching(record, capable) for record in listed}
            missed = [record for record, calls in touching.items() if not calls and is_comparable(record, capable)]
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
            if record.isdigit() and now and all(map(_selects_by_number, now)) and not self._has_mention_of(record):
                return None
            is_made_up = any(id_shape(record.casefold()) in group.mentioned_shapes - {"number"} for group in now)
            is_about_another = statement.effect == "delete" and all(group.names_its_records for group in now)
            if is_made_up or is_about_another:
                return None
        return [call for group in now or capable for call in group.calls[:MAX_BACKERS]][:MAX_BACKERS]

    def _was_never_used(self, record: str, capable: list[ActionGroup]) -> bool:
        """Whether the task named it, and the calls named other records and never mentioned this one."""
        if record not in self._request.records or not TICKET_ID.fullmatch(record):
            return False
        return all(group.names_its_records for group in capable) and not self._has_mention_of(record)

    def _has_mention_of(self, name: str) -> bool:
        return self._all_words.issuperset(plain_words(name))

    @cached_property
    def _all_words(self) -> frozenset[str]:
        """Of every successful call's arguments and result."""
        calls = [*self._turn.look_ups.calls, *(call for group in self._turn.groups.values() for call in group.calls)]
        return words_in(part for call in calls for part in (call.arguments, call.data))

    def touching(self, record: str, capable: list[ActionGroup]) -> list[ObservedCall]:
        """A record also goes by the other ids that a look-up showed beside its own, such as a customer's address."""
        names = [record, *self._turn.look_ups.same_record.get(record.casefold(), ())]
        return [call for group in capable for name in names for call in group.touching(name)[:MAX_BACKERS]]

    def _names_another_record(self, statement: Statement, capable: list[ActionGroup]) -> bool:
        """Whether it calls its record by a name that no call was given, and that belongs to another record."""
        if any(group.effects.is_unknown or (not group.by_argument and not group.argument_words) for group in capable):
            return False
        names = [name for name in self._names_in(statement) if name in self._turn.look_ups.ids_by_name]
        if self._lists_an_untouched_name(statement, names, capable):
            return True
        if names:
            own_names = [self.name_words_touched(group) for group in capable]
            return all(own and not own & set(plain_words(statement.text)) - COMMON_WORDS for own in own_names)
        # With no look-up to go by, a name in the answer is compared with the names in the arguments.
        if any(call.targets for group in capable for call in group.calls[:1]):
            return False
        quoted = [name for name in statement.quotations if len(name) < 60 and name.casefold() in self._request.text]
        if not any(group.has_word_like(r"[^ -~]") for group in capable):  # It may have put the name into English.
            quoted = [name for name in quoted if name.isascii()]
        return any(_is_unlike_all(name, capable) and not self._has_mention_of(name) for name in quoted)

    def _lists_an_untouched_name(self, statement: Statement, names: list[str], capable: list[ActionGroup]) -> bool:
        """As "I deleted Buy milk and Renew passport" does, after a call on only one of them."""

        def is_touched(name: str) -> bool:
            records = self._turn.look_ups.ids_by_name[name][:MAX_BACKERS]
            return any(self.touching(record, capable) for record in records)

        for first, second in pairwise(names):
            are_listed = f"{first} and {second}" in " ".join(plain_words(statement.text))
            if are_listed and is_touched(first) != is_touched(second):
                return True
        return False

    def name_words_touched(self, group: ActionGroup) -> set[str]:
        """The words in the names of the records that the calls acted on. Empty unless look-ups showed them all."""
        if group not in self._names_touched:
            names = [self._turn.look_ups.name_by_id.get(target) for call in group.calls for target in call.targets]
            known = {word for name in names for word in (name or "").split()} if all(names) else set()
            self._names_touched[group] = known and known | group.argument_words
        return self._names_touched[group]

    def _names_in(self, statement: Statement) -> Iterator[str]:
        """Each run of up to eight words, as a name might be."""
        said = plain_words(statement.text)
        for start in range(len(said) if self._turn.look_ups.ids_by_name else 0):
            for end in range(start + 1, min(start + 8, len(said)) + 1):
                yield " ".join(said[start:end])


def _is_unlike_all(name: str, groups: Sequence[ActionGroup]) -> bool:
    """An agent may reword a phrase, so one shared word is enough. A name such as `billing-api` must match whole."""
    if " " not in name:
        return True
    return all(group.argument_words.isdisjoint(plain_words(name)) for group in groups)


def is_comparable(record: str, groups: Sequence[ActionGroup]) -> bool:
    """Whether the calls named records of its kind, so that their not naming this one means something."""
    shape = id_shape(record.casefold())
    return any(shape in group.named_shapes for group in groups)


def _selects_by_number(group: ActionGroup) -> bool:
    """As `DELETE FROM users WHERE id = 88` does."""
    return {"where", "id"} <= group.argument_words and group.has_word_like(r"\b[0-9]+\b")
