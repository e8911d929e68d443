"""What a source says unasked: notices, log messages and, on the old protocol, questions."""

from collections.abc import Callable
from typing import Any

from mcp import types
from mcp.shared.subscriptions import ServerEvent, ToolsListChanged, event_from_wire

from counterfoil.sources.caller import Caller, Unanswered, check_askable
from counterfoil.sources.connection import wire_form
from counterfoil.sources.floor import Floor

_MOST_OPEN = 100


class Inbox:
    def __init__(self, floor: Floor, on_change: Callable[[], None], on_event: Callable[[ServerEvent], None]) -> None:
        self._floor, self._on_change, self._on_event = floor, on_change, on_event
        self._sent_to_a_page: dict[str, Caller] = {}

    async def on_message(self, message: Any) -> None:
        if isinstance(message, Exception):
            return
        params = {key: value for key, value in (wire_form(message).get("params") or {}).items() if key != "_meta"}
        caller = None
        if event := event_from_wire(message.method, params):
            if isinstance(event, ToolsListChanged):
                self._on_change()
            self._on_event(event)
        elif isinstance(message, types.LoggingMessageNotification):
            caller, params = self._floor.speaker(asking=False), {"data": None} | params
        elif isinstance(message, types.ElicitCompleteNotification):
            caller = self._sent_to_a_page.pop(params["elicitationId"], None)
        if caller:
            caller.notify(message.method, params)

    async def on_question(self, method: str, context: Any, params: Any) -> Any:
        question: dict[str, Any] = {"method": method, "params": wire_form(params)}
        try:
            if not (caller := self._floor.speaker(asking=True)):
                raise Unanswered("it cannot tell which client this is for")
            if page := question["params"].get("elicitationId"):
                self._sent_to_a_page = dict([*self._sent_to_a_page.items(), (page, caller)][-_MOST_OPEN:])
            return (await check_askable(caller, {"question": question}).ask({"question": question}))["question"]
        except Unanswered as reason:
            return types.ErrorData(code=types.INVALID_REQUEST, message=f"The gateway could not ask: {reason}.")
