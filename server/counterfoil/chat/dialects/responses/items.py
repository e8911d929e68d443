"""Writes rounds as the items of a response, or of a later request's input."""

import secrets

from counterfoil.chat.dialects.wire import NO_ANSWER, without
from counterfoil.chat.state import Round, Step
from counterfoil.util import jsontext
from counterfoil.util.jsontext import JsonObject
from counterfoil.verdicts.transcripts.responses import NAMED_CALLS, read_call, type_of

_OWN_ID = "msg_counterfoil_"


def awaited_items(items: list[JsonObject]) -> list[JsonObject]:
    """Those of a response that the client must answer: calls with no output beside them, and requests for approval."""
    answered = {str(item.get("call_id")) for item in items if type_of(item).endswith("_output")}

    def is_awaited(item: JsonObject) -> bool:
        kind = type_of(item)
        if kind in NAMED_CALLS or kind == "mcp_approval_request":
            return True
        return kind.endswith("_call") and bool(item.get("call_id")) and str(item["call_id"]) not in answered

    return [item for item in items if is_awaited(item)]


def write_output(round_: Round) -> list[JsonObject]:
    """The reply's items, with each call as it was planned. One that nobody will answer is left out."""
    steps = {step.echo["part"]: step for step in round_.steps}
    awaited = awaited_items(round_.parts)
    items = []
    for position, item in enumerate(round_.parts):
        if position in steps:
            items.append(_write_call(item, steps[position]))
        elif item not in awaited or (round_.goes_to_client and item["type"] not in NAMED_CALLS):
            items.append(item)
    return items


def write_round(round_: Round) -> list[JsonObject]:
    items = write_output(round_)
    if items and items[-1]["type"] == "reasoning":  # The API refuses reasoning that leads to nothing.
        items = [item for item in items if item["type"] != "reasoning"]
    items = items or [{"role": "assistant", "content": NO_ANSWER}]
    for step in round_.steps:
        kind = round_.parts[step.echo["part"]]["type"]
        items.append({"type": f"{kind}_output", "call_id": step.id, "output": step.result})
    if round_.note:
        items.append({"role": "user", "content": round_.note})
    return items


def own_message(text: str, *, is_refusal: bool = False) -> JsonObject:
    """An item that the gateway adds to a response."""
    part: JsonObject = {"type": "output_text", "text": text, "annotations": []}
    if is_refusal:
        part = {"type": "refusal", "refusal": text}
    item_id = _OWN_ID + secrets.token_hex(12)
    return {"type": "message", "id": item_id, "role": "assistant", "status": "completed", "content": [part]}


def for_provider(item: JsonObject) -> JsonObject:
    """A provider would look up the id of an item that the gateway added."""
    if str(item.get("id")).startswith(_OWN_ID):
        return without(item, ("id", "status"))
    return item


def _write_call(item: JsonObject, step: Step) -> JsonObject:
    """Arguments keep the model's own spelling, unless they have changed or could not be read."""
    item = item | {"call_id": step.id}
    is_as_written = (
        jsontext.embedded(str(item.get("arguments"))) is not None and read_call(item).arguments == step.arguments
    )
    if item["type"] == "function_call" and not is_as_written:
        item["arguments"] = jsontext.dumps(step.arguments)
    return item
