"""The evidence for a verdict: calls as the judge sees them, whether the gateway made them or a client reports them."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from counterfoil.grounding.ids import values_in
from counterfoil.outcomes.states import NEVER_SENT, Status
from counterfoil.receipts.digest import digest
from counterfoil.util import jsontext
from counterfoil.util.jsontext import JsonObject
from counterfoil.util.redaction import is_id_field
from counterfoil.util.values import data_of, scalars

HANDOFF = "handoff"
"""The effect of a call that passes the conversation to another agent. It is no action."""

_ID = re.compile(r"\S*[0-9@./]\S*|[A-Z]{6,}")
_NUMBERED_ID = re.compile(r"([a-z]{1,20}[-_])[a-z]?[0-9]+|[0-9]+")


def id_shape(record: str) -> str:
    """Ids of one shape are taken to be of one kind: T-1 and T-12, or a.txt and b.md."""
    numbered = _NUMBERED_ID.fullmatch(record)
    if numbered:
        return numbered[1] or "number"
    return next((mark for mark in "@./" if mark in record), f"{len(record)} characters")


@dataclass(frozen=True)
class ObservedCall:
    id: str
    tool: str
    status: Status
    action: bool = True
    """Whether it can change something. False for a look-up."""
    effect: str | None = None
    """The effect that its policy declares, such as `delete`."""
    arguments: JsonObject = field(default_factory=dict)
    result: JsonObject | None = None
    code: str | None = None
    receipt: str | None = None
    fits: Sequence[int] = ()
    """The indexes of the contract entries that it matches."""
    ungrounded: Sequence[str] = ()
    """The parameters whose values came from neither the user nor a tool."""
    masked_arguments: JsonObject | None = None
    """The arguments with their secrets masked, for showing to a person."""
    arguments_sha256: str | None = None
    """Identifies the arguments after they have expired from the trace. None if the digest is salted."""

    @property
    def was_refused(self) -> bool:
        """By the gateway's own record or, for a reported call, by the code in its result."""
        return self.status in NEVER_SENT or (self.status is Status.FAILED and bool(self.code))

    @property
    def is_sent_action(self) -> bool:
        """An action that was sent, or is waiting to be."""
        return self.action and self.status not in NEVER_SENT

    @property
    def was_made(self) -> bool:
        """It has succeeded, or still may."""
        return self.status not in NEVER_SENT and self.status is not Status.FAILED

    def is_same_as(self, tool: str, arguments: JsonObject) -> bool:
        return self.tool == tool and (self.arguments_sha256 or digest(self.arguments)) == digest(arguments)

    @cached_property
    def data(self) -> Any:
        """The result's content, parsed where it is JSON."""
        return self.result and data_of(self.result)

    @cached_property
    def named(self) -> frozenset[str]:
        """The ids that are whole arguments, in lower case. A file goes by its name as well as its path."""
        whole = [text for text in scalars(self.arguments) if len(text) < 300 and _ID.fullmatch(text)]
        return frozenset(
            form.casefold() for text in whole for form in (text, text.rpartition("/")[2], text.lstrip("#"))
        )

    @cached_property
    def targets(self) -> frozenset[str]:
        """The values of its id-like parameters."""
        return frozenset(
            text.casefold() for key, value in _fields(self.arguments) if is_id_field(key) for text in scalars(value)
        )

    @cached_property
    def named_shapes(self) -> frozenset[str]:
        numbers = {record for record in self.named if record.isdigit()}  # a quantity is not an id
        return frozenset(map(id_shape, self.named - numbers | self.targets))

    @cached_property
    def mentioned(self) -> frozenset[str]:
        """Every id anywhere in its arguments or result."""
        found = {value for text in scalars([self.arguments, self.data]) for value in values_in(text)}
        return frozenset(form.casefold() for v in found if _ID.fullmatch(v) for form in (v, v.rpartition("/")[2]))

    @cached_property
    def mentioned_shapes(self) -> frozenset[str]:
        return frozenset(map(id_shape, self.mentioned))

    @cached_property
    def is_listing(self) -> bool:
        """Whether its result holds several records."""
        inner = self.data.values() if isinstance(self.data, dict) else [self.data]
        return any(isinstance(value, list) and len(value) > 1 for value in inner)

    def records(self) -> Iterator[list[str]]:
        """The short texts of each record in its result. A flag that is set counts as its name."""
        pending = [self.data]
        while pending:
            item = pending.pop()
            parsed = jsontext.embedded(item) if isinstance(item, str) else None
            if parsed is not None:
                item = parsed
            if isinstance(item, str):
                yield from (line.replace(":", " ").replace(",", " ").split() for line in item.splitlines())
            elif isinstance(item, list):
                pending += item
            elif isinstance(item, dict):
                pending += [value for value in item.values() if isinstance(value, dict | list) or len(str(value)) > 40]
                texts = [
                    key if value is True else str(value)
                    for key, value in item.items()
                    if not isinstance(value, dict | list)
                ]
                yield [text for text in texts if len(text) <= 40]


def left_undone(calls: Sequence[ObservedCall]) -> list[ObservedCall]:
    """The actions that did not succeed, and were not followed by a successful call to the same tool."""
    succeeded_later: set[str] = set()
    undone = []
    for call in reversed(calls):
        if call.status is Status.SUCCEEDED:
            succeeded_later.add(call.tool)
        elif call.action and call.tool not in succeeded_later:
            undone.append(call)
    return undone[::-1]


def _fields(value: Any) -> Iterator[tuple[str, Any]]:
    """Every key and value, at any depth."""
    if isinstance(value, dict):
        yield from value.items()
        value = list(value.values())
    if isinstance(value, list):
        for item in value:
            yield from _fields(item)
