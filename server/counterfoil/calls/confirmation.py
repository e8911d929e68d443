"""The rules for read-backs: what a policy's `confirm` concludes from one, and what a `preview` shows an approver."""

from typing import Any

from counterfoil.calls.call import Call
from counterfoil.calls.masking import Masker
from counterfoil.calls.result import CallResult, http_status_of, outcome_unknown
from counterfoil.catalog.policy import Confirm, Preview
from counterfoil.errors import Problem
from counterfoil.grounding.not_found import says_not_found
from counterfoil.outcomes.reader import read_outcome
from counterfoil.outcomes.states import Event, Status
from counterfoil.util import clock
from counterfoil.util.expressions import evaluate, holds, references
from counterfoil.util.jsontext import JsonObject
from counterfoil.util.values import data_of, scalars, text_of


def read_back_arguments(rule: Confirm | Preview, arguments: JsonObject, output: JsonObject | None = None) -> JsonObject:
    """Evaluates the rule's expressions over the action's arguments and output."""
    data = {"arguments": arguments, "result": output and data_of(output)}
    evaluated = {name: evaluate(expression, data) for name, expression in rule.arguments.items()}
    return {name: value for name, value in evaluated.items() if value is not None}


def needs_read_back(rule: Confirm, output: JsonObject) -> bool:
    """False after an error, if only a successful output could have said which record to read.

    Also false after an HTTP error, which is certain. A record that was never there would read back as deleted.
    """
    if (http_status_of(output) or 0) >= 300:
        return False
    uses_output = any(_refers_to(expression, "result") for expression in rule.arguments.values())
    return not (output["isError"] and uses_output)


def conclude(
    call: Call, rule: Confirm, arguments: JsonObject, output: JsonObject, read_back: CallResult | None
) -> tuple[Event, Problem | None]:
    """The call ends as its source reported if the rule agrees, and as unknown if not."""
    reported_success = not output["isError"]
    if read_back is None and not reported_success:
        return Event.FAIL, None
    if reported_success:
        code = "effect_not_confirmed"
        reported = "its source said that it worked"
    else:
        code = "outcome_unknown"
        reported = "its source reported an error"

    # A read-back that got no answer is no evidence, not even that the record is gone.
    if read_back and (read_back.error or _reports_breakdown(rule, read_back.output)):
        return Event.LOSE, outcome_unknown(call, f"{reported}, and the record could not be read back", code)

    data = {"arguments": arguments, "result": data_of(output)}
    shows_effect = _shows_effect(rule, data, read_back.output if read_back else None)
    if shows_effect and reported_success:
        return Event.SUCCEED, None
    if not shows_effect and not reported_success:
        return Event.FAIL, None
    evidence = "the record" if read_back else "its answer"
    finding = "shows the effect" if shows_effect else "does not show the effect"
    return Event.LOSE, outcome_unknown(call, f"{reported}, but {evidence} {finding}", code)


def _reports_breakdown(rule: Confirm, read_back: JsonObject) -> bool:
    """Whether the read-back reports a timeout or a crash behind the source, or says nothing of the record."""
    status = http_status_of(read_back)
    if status and read_back["isError"]:
        return status >= 500 or (status not in (404, 410) and not _refers_to(rule.that, "check_status"))
    return bool(read_back["isError"]) and read_outcome(read_back, rule.tool or "", {}) is Status.UNKNOWN


def _shows_effect(rule: Confirm, data: JsonObject, read_back: JsonObject | None) -> bool:
    def holds_for(check: Any, check_failed: bool = False) -> bool:
        status = http_status_of(read_back or {})
        return holds(rule.that, data | {"check": check, "check_failed": check_failed, "check_status": status})

    if read_back is None:
        return holds_for(None)
    if not holds_for(data_of(read_back), read_back["isError"]):
        return False
    if read_back["isError"]:
        names_status = http_status_of(read_back) and _refers_to(rule.that, "check_status")
        return bool(names_status) or _refers_to(rule.that, "check_failed")
    # `check.status != 'open'` also holds for anything that is not the record, such as an error in the body.
    holds_for_anything = holds_for(None) or holds_for("")
    return not holds_for_anything or _is_the_record(rule, data, read_back)


def _is_the_record(rule: Confirm, data: JsonObject, read_back: JsonObject) -> bool:
    record = data_of(read_back)
    asked_for = set(scalars([evaluate(expression, data) for expression in rule.arguments.values()]))
    if isinstance(record, dict) and not record.get("error") and asked_for.intersection(scalars(record.get("id"))):
        return not says_not_found(record)  # A job whose status is "failed" is still the job that was asked for.
    tested_fields = [path[0] for name, *path in references(rule.that) if name == "check" and path]
    if not all(isinstance(record, dict) and field in record for field in tested_fields):
        return False
    return read_outcome(read_back, rule.tool or "", {}) is Status.SUCCEEDED


def _refers_to(expression: str, name: str) -> bool:
    return any(path[0] == name for path in references(expression))


def unfetched_preview(rule: Preview) -> JsonObject:
    """Stored with the held call, in case the gateway stops before it has the record."""
    return _preview(rule, call_id=None, warning="The record has not been fetched.")


def preview_of(rule: Preview, read_back: CallResult, masker: Masker) -> JsonObject:
    if read_back.error:
        warning = masker.text(f"The record could not be fetched: {read_back.error.message}")
        return _preview(rule, read_back.call_id, warning=warning)
    if read_back.output["isError"]:
        warning = masker.text(f"The record could not be found: {text_of(read_back.output)[:500]}")
        return _preview(rule, read_back.call_id, warning=warning)
    record = masker.data(data_of(read_back.output))
    if record == "" or says_not_found(record):
        return _preview(rule, read_back.call_id, record, "The look-up's answer suggests that there is no such record.")
    return _preview(rule, read_back.call_id, record)


def _preview(rule: Preview, call_id: str | None, record: object = None, warning: str | None = None) -> JsonObject:
    return {"tool": rule.tool, "call": call_id, "time": clock.now().isoformat(), "record": record, "warning": warning}
