"""Requests that name an earlier response or item, and do not hold it.

The gateway keeps each response's items, since the guard needs the whole conversation. It keeps them for one client and
subject, so nobody else can name them. It also notes which of the provider's responses the next request must follow,
since a hidden round has a response of its own, and a withheld answer must not be followed at all.
"""

from collections.abc import Sequence
from typing import Any

from counterfoil.chat.request import ChatError, ChatRequest
from counterfoil.chat.state import KeptReply
from counterfoil.util.jsontext import JsonObject
from counterfoil.verdicts.transcripts.responses import items_of, type_of

MAX_CHAIN = 1000
MAX_KEPT_TEXT = 100_000
MAX_KEPT_HISTORY = 200
"""How many items from before the user's last message are kept with one response."""

_GAP = {"type": "compaction"}  # It tells the reader that the model has seen more than the items show.
_INLINE_FILES = ("image_url", "file_data", "encrypted_content", "result")


def references_in(body: JsonObject) -> list[str]:
    items = items_of(body.get("input") or [])
    named = [str(item.get("id")) for item in items if type_of(item) == "item_reference"]
    previous = body.get("previous_response_id")
    return [previous, *named] if previous else named


def input_of(request: ChatRequest) -> list[Any]:
    """The request's own items, with each reference replaced by its item."""
    items = []
    for item in items_of(request.body.get("input") or []):
        if type_of(item) == "item_reference":
            item = _find(request, str(item.get("id")), "item", "item_not_found").content["item"]
        items.append(item)
    return items


def earlier_items(request: ChatRequest) -> list[JsonObject]:
    """The conversation up to the response that the request follows, as the client has it."""
    previous = _previous(request)
    if not previous:
        return []
    chain = [*(request.kept.get(reply_id) for reply_id in previous.earlier), previous]
    items = [item for reply in chain for item in (reply.content["items"] if reply else [_GAP])]
    return [_GAP, *items] if len(previous.earlier) >= MAX_CHAIN else items


def continuation(request: ChatRequest) -> tuple[str | None, list[JsonObject]]:
    """The provider's response to follow, and the items that come between it and the request's own."""
    previous = _previous(request)
    if not previous:
        return None, []
    return previous.content["follows"], previous.content["unsent"]


def to_keep(
    request: ChatRequest, response: JsonObject, follows: str | None, unsent: Sequence[JsonObject]
) -> dict[str, KeptReply]:
    """`follows` and `unsent` are what `continuation` will return for a request that names this response."""
    if request.body.get("store") is False:
        return {}
    previous = _previous(request)
    earlier = [*previous.earlier, request.body["previous_response_id"]] if previous else []
    content = {"items": _shortened([*input_of(request), *response["output"]]), "follows": follows, "unsent": unsent}
    kept = {str(item["id"]): KeptReply(content={"item": item}) for item in response["output"] if item.get("id")}
    return kept | {str(response["id"]): KeptReply(content=content, earlier=earlier[-MAX_CHAIN:])}


def _previous(request: ChatRequest) -> KeptReply | None:
    previous_id = request.body.get("previous_response_id")
    return _find(request, previous_id, "items", "previous_response_not_found") if previous_id else None


def _find(request: ChatRequest, reply_id: str, field: str, code: str) -> KeptReply:
    kept = request.kept.get(reply_id)
    if kept and field in kept.content:
        return kept
    message = (
        f"{reply_id[:100]!a} was not found. It must be from a stored response that this gateway gave to the same "
        "client and user, and that has not expired. Otherwise send the whole conversation as input."
    )
    raise ChatError(code, message, 400, "invalid_request_error")


def _shortened(items: list[JsonObject]) -> list[JsonObject]:
    """Without files and long texts, which are no use to the guard."""
    turn_start = max((index for index, item in enumerate(items) if item.get("role") == "user"), default=0)
    first = max(turn_start - MAX_KEPT_HISTORY, 0)
    is_cut = first > 0

    def shorten(value: Any) -> Any:
        nonlocal is_cut
        if isinstance(value, dict):
            return {key: shorten(item) for key, item in value.items() if key not in _INLINE_FILES}
        if isinstance(value, list):
            return [shorten(item) for item in value]
        if isinstance(value, str) and len(value) > MAX_KEPT_TEXT:
            is_cut = True
            return value[:MAX_KEPT_TEXT]
        return value

    kept: list[JsonObject] = shorten(items[first:])
    return [_GAP, *kept] if is_cut else kept
