"""Writes rounds as the items of a response, or of a later request's input."""

import secrets
from collections.abc import Sequence
from itertools import groupby

from counterfoil.chat.dialects.base import Prompt
from counterfoil.chat.dialects.wire import NO_ANSWER, without
from counterfoil.chat.state import Round, Step
from counterfoil.util import jsontext
from counterfoil.util.jsontext import JsonObject
from counterfoil.verdicts.transcripts.responses import NAMED_CALLS, is_part_of_reply, read_call, read_messages, type_of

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


def with_rounds(sent: Sequence[JsonObject], prompt: Prompt, *, is_stored: bool) -> list[JsonObject]:
    """The client's items, with each reply as the rounds that it was made from, and then this request's rounds."""
    items: list[JsonObject] = []
    replayed: set[str] = set()  # The output of a built-in tool cuts a reply in two. These are the items of the rest.

    def add_round(written: list[JsonObject]) -> None:
        items.extend(written if is_stored else _without_unkept_reasoning(written))

    for is_reply, neighbours in groupby(enumerate(sent), key=lambda entry: is_part_of_reply(entry[1])):
        group = dict(neighbours)
        rounds = prompt.hidden_rounds.get(min(group), ()) if is_reply else ()
        if any(round_.parts for round_ in rounds):
            items += [item for item in group.values() if _is_added_by_client(item, rounds)]
            for round_ in rounds[:-1]:
                add_round(write_round(round_))
            add_round(write_output(rounds[-1]))
            replayed = {_identity(item) for item in rounds[-1].parts} - {""}
            continue
        for item in group.values():
            if _identity(item) in replayed:
                continue
            items.append(item)
            if not is_reply:  # That reply is over, and some servers use its ids again.
                replayed = set()
    for round_ in prompt.rounds:
        add_round(write_round(round_))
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


def _identity(item: JsonObject) -> str:
    item_id = item.get("call_id") or item.get("id")
    return f"{type_of(item)} {item_id}" if item_id else ""


def _is_added_by_client(item: JsonObject, rounds: Sequence[Round]) -> bool:
    """Whether it is a message that stands beside the reply, and that the model did not write."""
    if type_of(item) != "message":
        return False
    [message] = read_messages([item])
    written = "\n\n".join(round_.text for round_ in rounds)
    return any(paragraph.strip() not in written for paragraph in message.text.split("\n\n"))


def _without_unkept_reasoning(items: list[JsonObject]) -> list[JsonObject]:
    """With `store: false`, the provider refuses reasoning that it would have to look up, and the ids tied to that."""
    kept = [
        item for item in items if type_of(item) != "reasoning" or item.get("encrypted_content") or item.get("content")
    ]
    if len(kept) == len(items):
        return items
    return [without(item, ("id",)) if type_of(item) in ("message", *NAMED_CALLS) else item for item in kept]


def _write_call(item: JsonObject, step: Step) -> JsonObject:
    """Arguments keep the model's own spelling, unless they have changed or could not be read."""
    item = item | {"call_id": step.id}
    is_readable = jsontext.embedded(str(item.get("arguments"))) is not None
    is_as_written = is_readable and read_call(item).arguments == step.written_arguments
    if item["type"] == "function_call" and not is_as_written:
        item["arguments"] = jsontext.dumps(step.written_arguments)
    return item
