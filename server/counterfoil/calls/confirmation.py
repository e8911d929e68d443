"""What a source's answer comes to, once it is set against the policy's `confirm`."""

from dataclasses import dataclass
from typing import Any

from counterfoil.calls import answers
from counterfoil.calls.call import Call
from counterfoil.catalog.policy.model import Confirm, Preview
from counterfoil.errors import Problem
from counterfoil.grounding.values import says_not_found
from counterfoil.outcomes.reader import read_outcome
from counterfoil.outcomes.states import Event, Status
from counterfoil.util.expressions import evaluate, holds, references
from counterfoil.util.jsontext import JsonObject
from counterfoil.util.values import data_of, scalars


@dataclass(frozen=True)
class Fetched:
    """What came of a look-up that the gateway made for itself."""

    call: str
    result: JsonObject | None
    fault: str | None = None
    """Why there is no result."""


def helper_arguments(rule: Confirm | Preview, arguments: JsonObject, result: JsonObject | None = None) -> JsonObject:
    data = {"arguments": arguments, "result": result and data_of(result)}
    return {name: value for name, text in rule.arguments.items() if (value := evaluate(text, data)) is not None}


def needs_read_back(confirm: Confirm, result: JsonObject) -> bool:
    """After an error there is none to make if only the result could have said which record to read."""
    from_result = any(name == "result" for text in confirm.arguments.values() for name, *_ in references(text))
    return bool(confirm.tool) and not (result["isError"] and from_result)


def conclude(
    call: Call, confirm: Confirm, arguments: JsonObject, result: JsonObject, check: Fetched | None
) -> tuple[Event, Problem | None]:
    said_done = not result["isError"]
    if check is None and not said_done:
        return Event.FAIL, None
    code = "effect_not_confirmed" if said_done else "outcome_unknown"
    said = "its source said that it worked" if said_done else "its source reported an error"
    # A read-back that never answered is no evidence, not even that the record is gone.
    if check and (check.result is None or _broke_down(confirm, check.result)):
        return Event.LOSE, answers.unknown(call, f"{said}, and the record could not be read back", code)
    data = {"arguments": arguments, "result": data_of(result)}
    if _shows_effect(confirm, data, check.result if check else None) == said_done:
        return (Event.SUCCEED if said_done else Event.FAIL), None
    found = "does not show the effect" if said_done else "shows the effect"
    return Event.LOSE, answers.unknown(call, f"{said}, but {'the record' if check else 'its answer'} {found}", code)


def _broke_down(confirm: Confirm, read_back: JsonObject) -> bool:
    """Whether it reports a timeout or a crash behind the source."""
    return bool(read_back["isError"]) and read_outcome(read_back, confirm.tool or "", {}) is Status.UNKNOWN


def _shows_effect(confirm: Confirm, data: JsonObject, read_back: JsonObject | None) -> bool:
    def holds_for(check: Any, check_failed: bool = False) -> bool:
        return holds(confirm.that, data | {"check": check, "check_failed": check_failed})

    if read_back is None:
        return holds_for(None)
    if not holds_for(data_of(read_back), read_back["isError"]):
        return False
    if read_back["isError"]:
        return any(name == "check_failed" for name, *_ in references(confirm.that))
    # `check.status != 'open'` also holds for whatever is not the record, such as an error in the body.
    holds_for_anything = holds_for(None) or holds_for("")
    return not holds_for_anything or _is_the_record(confirm, data, read_back)


def _is_the_record(confirm: Confirm, data: JsonObject, read_back: JsonObject) -> bool:
    record = data_of(read_back)
    asked_for = set(scalars([evaluate(text, data) for text in confirm.arguments.values()]))
    if isinstance(record, dict) and not record.get("error") and asked_for.intersection(scalars(record.get("id"))):
        return not says_not_found(record)  # a job whose status is "failed" is still the job
    fields = [path[0] for name, *path in references(confirm.that) if name == "check" and path]
    if not all(isinstance(record, dict) and field in record for field in fields):
        return False
    return read_outcome(read_back, confirm.tool or "", {}) is Status.SUCCEEDED
