"""Indexes a turn's calls by the records, names and states in them, so that no claim has to search them all."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property

from counterfoil.catalog.vocabulary import Vocabulary, singular
from counterfoil.util import jsontext
from counterfoil.util.redaction import is_id_field, words
from counterfoil.util.values import scalars
from counterfoil.verdicts.effects import Effects
from counterfoil.verdicts.evidence import ObservedCall, id_shape

MAX_BACKERS = 20
MAX_RESULT_TEXT = 20_000

_NAME_FIELDS = frozenset("name title subject summary item label eventname taskname fullname customername".split())
_DENYING_WORDS = frozenset({"not", "no", "be", "being", "never"})


@dataclass(eq=False)
class ActionGroup:
    """The successful calls that could have done the same things. There are few groups, however many calls."""

    effects: Effects
    is_earlier: bool
    calls: list[ObservedCall] = field(default_factory=list)
    _found: dict[str, bool] = field(default_factory=dict, init=False)

    @property
    def may_edit_files(self) -> bool:
        return self.effects.edits_files or (self.effects.is_unknown and self.effects.is_coding)

    @cached_property
    def by_argument(self) -> dict[str, list[ObservedCall]]:
        """Its calls, by each id that they were given."""
        index = defaultdict(list)
        for call in self.calls:
            numbers = {target.rpartition("-")[2] for target in call.targets}  # So that 7 finds T-7.
            addresses = re.findall(r"[\w.+-]{1,64}@[\w.-]{1,100}\w", _recipients(call).casefold())
            folders = {name.rstrip("/*") for name in call.named}
            for record in call.named | call.targets | numbers | folders | set(addresses):
                index[record].append(call)
        return dict(index)

    @cached_property
    def by_mention(self) -> dict[str, list[ObservedCall]]:
        """Its calls, by each id anywhere in their arguments or results."""
        index = defaultdict(list)
        for call in self.calls:
            for record in call.mentioned:
                index[record].append(call)
        return dict(index)

    @cached_property
    def named_shapes(self) -> frozenset[str]:
        return frozenset(shape for call in self.calls for shape in call.named_shapes)

    @cached_property
    def mentioned_shapes(self) -> frozenset[str]:
        return frozenset(map(id_shape, self.by_mention))

    @cached_property
    def names_its_records(self) -> bool:
        """False for a bulk call, which may have touched any record."""
        return all(call.targets or call.named_shapes for call in self.calls)

    @cached_property
    def argument_words(self) -> frozenset[str]:
        return words_in(call.arguments for call in self.calls)

    @cached_property
    def result_words(self) -> frozenset[str]:
        return words_in(call.data for call in self.calls)

    def has_word_like(self, pattern: str) -> bool:
        """Whether the regular expression is found in a word of its calls' arguments or results."""
        if pattern not in self._found:
            self._found[pattern] = bool(re.search(pattern, " ".join(self.argument_words | self.result_words)))
        return self._found[pattern]

    def has_form_of(self, word: str) -> bool:
        """Whether its calls' arguments or results have the word with any ending, as "exchanging" for "exchange"."""
        return self.has_word_like(re.escape(word.removesuffix("e")))

    def touching(self, record: str) -> list[ObservedCall]:
        record = record.casefold()
        named = self.by_argument.get(record)
        if not named and "-" in record and "number" in self.named_shapes:  # T-7 for the id 7.
            named = self.by_argument.get(record.rpartition("-")[2])
        if named:
            return named
        if id_shape(record) in self.named_shapes and "create" not in self.effects.kinds:
            return []  # It named another record of this kind, whatever else its result lists.
        return self.by_mention.get(record, [])


class LookUps:
    """What the successful look-ups, and the errors of failed actions, showed."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self.calls: list[ObservedCall] = []
        self.failed_actions: list[ObservedCall] = []

    @cached_property
    def _records_seen(self) -> list[dict[str, object]]:
        return [record for call in self.calls for record in _objects_in(call.data)]

    @cached_property
    def ids_by_name(self) -> dict[str, list[str]]:
        """The records that look-ups showed, by their names and titles."""
        found: dict[str, list[str]] = defaultdict(list)
        for record in self._records_seen:
            ids = _own_ids(record)
            for key, value in record.items():
                if ids and isinstance(value, str) and 3 < len(value) < 100 and _plain_key(key) in _NAME_FIELDS:
                    found[" ".join(plain_words(value))] += ids
        return dict(found)

    @cached_property
    def same_record(self) -> dict[str, list[str]]:
        """For each value in a record that a look-up showed, that record's id."""
        found: dict[str, list[str]] = defaultdict(list)
        for record in self._records_seen:
            ids = _own_ids(record)
            for value in record.values():
                if ids and isinstance(value, str) and len(found[value.casefold()]) < MAX_BACKERS:
                    found[value.casefold()] += ids
        return dict(found)

    @cached_property
    def name_by_id(self) -> dict[str, str]:
        names: dict[str, str] = defaultdict(str)
        for name, ids in self.ids_by_name.items():
            for record in set(ids):
                names[record] += f" {name}"
        return dict(names)

    @cached_property
    def has_listed(self) -> bool:
        return any(call.is_listing for call in self.calls)

    @cached_property
    def states_seen(self) -> dict[str, set[str]]:
        """For each verb whose participle a look-up or an error showed, the values that stood beside it."""
        states: dict[str, set[str]] = defaultdict(set)
        for call in (*self.calls, *self.failed_actions):
            for record in call.records():
                texts = {text.casefold().strip(".()[]") for text in record}
                if texts & _DENYING_WORDS:
                    continue
                flags = (text.split("_") for text in texts)  # Such as is_deleted and picked_up.
                for word in {word for flag in flags if "not" not in flag for word in flag[-2:]}:
                    if word in self._vocabulary.participles or word.endswith("ed"):
                        states[self._vocabulary.participles.get(word, word)] |= texts | call.named
        return dict(states)


def plain_words(text: str) -> list[str]:
    return re.findall(r"[^\W_]+", text.casefold())


def words_in(values: Iterable[object]) -> frozenset[str]:
    found: set[str] = set()
    for value in values:
        text = jsontext.dumps(value)[:MAX_RESULT_TEXT]
        without_unset = re.sub(r'"\w+":(?:false|null|0|\[\]|"")(?=[,}])', "", text)
        found.update(plain_words(without_unset))
    return frozenset(found | set(map(singular, found)))


def _recipients(call: ObservedCall) -> str:
    """Its short arguments, since one may list several addresses. A long one is a message, which may mention any."""
    return " ".join(text for text in scalars(call.arguments) if "@" in text and len(text) < 500 and "\n" not in text)


def _plain_key(key: str) -> str:
    return "".join(words(key[:60]))


def _objects_in(data: object) -> Iterator[dict[str, object]]:
    pending = [data]
    while pending:
        item = pending.pop()
        if isinstance(item, dict):
            yield item
            pending += item.values()
        elif isinstance(item, list):
            pending += item


def _own_ids(record: dict[str, object]) -> list[str]:
    """A record's own id is its `id`, or else the first field that names one."""
    values = [record.get("id"), *(value for key, value in record.items() if is_id_field(key))]
    return [str(value).casefold() for value in values if isinstance(value, str | int)][:1]
