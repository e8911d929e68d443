"""What a source says unasked: notices, log messages and, on the old protocol, questions."""

import logging
from collections.abc import Callable
from typing import Any

from mcp import types
from mcp.shared.subscriptions import ServerEvent, ToolsListChanged, event_from_wire

from counterfoil.sources.attribution import Attribution
from counterfoil.sources.base import Caller, Unanswered, check_askable, wire_form

log = logging.getLogger(__name__)

_MOST_OPEN = 100


class Inbox:
    def __init__(
        self,
        source: str,
        attribution: Attribution,
        on_change: Callable[[], None],
        on_event: Callable[[ServerEvent], None],
    ) -> None:
        self._source = source
        self._attribution = attribution
        self._on_change = on_change
        self._on_event = on_event
        self._has_warned = False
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
            caller = self._attribution.for_log_message()
            params = {"data": None} | params
        elif isinstance(message, types.ElicitCompleteNotification):
            caller = self._sent_to_a_page.pop(params["elicitationId"], None)
        if caller:
            caller.notify(message.method, params)

    async def on_question(self, method: str, context: Any, params: Any) -> Any:
        question: dict[str, Any] = {"method": method, "params": wire_form(params)}
        try:
            caller = self._caller_to_ask()
            if page := question["params"].get("elicitationId"):
                self._sent_to_a_page = dict([*self._sent_to_a_page.items(), (page, caller)][-_MOST_OPEN:])
            return (await check_askable(caller, {"question": question}).ask({"question": question}))["question"]
        except Unanswered as reason:
            return types.ErrorData(code=types.INVALID_REQUEST, message=f"The gateway could not ask: {reason}.")

    def _caller_to_ask(self) -> Caller:
        caller = self._attribution.for_question()
        if caller:
            return caller
        if self._attribution.is_shared and not self._has_warned:
            self._has_warned = True
            log.warning(
                "Source %s: a question was refused, since it names no call and several clients use the source. "
                "Configure the source once for each client, or reach it over Streamable HTTP.",
                self._source,
            )
        raise Unanswered("it cannot tell which client this is for")
