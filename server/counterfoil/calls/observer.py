"""Watches each call on behalf of monitoring: it is counted and, where those are on, logged and given a span."""

import asyncio
import re
import time
from collections.abc import Awaitable, Callable
from dataclasses import replace
from typing import TYPE_CHECKING

from counterfoil.calls.answers import status_of
from counterfoil.calls.call import Call, CallRequest
from counterfoil.catalog.catalog import Catalog
from counterfoil.config.telemetry import TelemetryConfig
from counterfoil.errors import ConfigError, Refusal
from counterfoil.outcomes.states import OUTCOMES, Status
from counterfoil.telemetry import logs
from counterfoil.telemetry.meter import Meter
from counterfoil.util.jsontext import JsonObject

if TYPE_CHECKING:
    from counterfoil.telemetry.spans import Spans

_TRACEPARENT = re.compile(r"[0-9a-f]{2}-([0-9a-f]{32})-[0-9a-f]{16}-[0-9a-f]{2}")


class Observer:
    def __init__(self, config: TelemetryConfig, catalog: Catalog) -> None:
        self.meter = Meter()
        self.spans = _open_spans() if config.spans else None
        self._catalog = catalog
        self._logs_calls = logs.current_format() == "json"

    async def watch(self, request: CallRequest, answer: Callable[[CallRequest], Awaitable[JsonObject]]) -> JsonObject:
        began, span = time.perf_counter(), None
        if self.spans:
            span = self.spans.call(request.meta)
            request = replace(request, meta=span.meta)
        call_id, status, code = None, str(Status.UNKNOWN), "internal_error"
        self.meter.in_flight += 1
        try:
            answered = await answer(request)
            call_id, status, code = _read(answered)
            return answered
        except Refusal as refusal:
            status, code = Status.REFUSED, refusal.code
            raise
        except asyncio.CancelledError:
            status, code = "cancelled", ""
            raise
        finally:
            self.meter.in_flight -= 1
            seconds = time.perf_counter() - began
            # Only a name from the catalog, or any caller could make up labels without end.
            known = self._catalog.get(request.tool)
            tool, source = (known.name, known.source) if known else ("", "")
            self.meter.count(tool, source, str(status), code)
            if status in OUTCOMES:
                self.meter.time(tool, source, seconds)
            if span or self._logs_calls:
                facts = _facts(call_id, request.principal.client, tool, source, status, code)
                if span:
                    span.end(facts)
                if self._logs_calls:
                    logs.call(facts | {"duration_ms": round(seconds * 1000, 3), "trace_id": _trace_id(request.meta)})

    def ended(self, call: Call) -> None:
        """For a call that waited for approval, and has ended without being sent."""
        outcome = call.tool, call.source or "", str(call.status), call.code or ""
        self.meter.count(*outcome)
        if self._logs_calls:
            logs.call(_facts(call.id, call.client, *outcome) | {"duration_ms": call.duration_ms, "trace_id": None})

    def close(self) -> None:
        if self.spans:
            self.spans.close()


def _open_spans() -> "Spans":
    try:
        from counterfoil.telemetry.spans import Spans
    except ImportError:
        raise ConfigError('[telemetry] spans needs the extra: pip install ".[otel]".') from None
    return Spans()


def _read(answer: JsonObject) -> tuple[str, str, str]:
    """The call's id, status and code."""
    meta, status = answer["_meta"], status_of(answer)
    code = meta["counterfoil/error"]["code"] if "counterfoil/error" in meta else ""
    if "counterfoil/replayed" in meta:  # its outcome has been counted already
        return meta["counterfoil/call"], "replayed", code
    return meta["counterfoil/call"], Status.REFUSED if status is Status.RUNNING else status, code


def _facts(call_id: str | None, client: str, tool: str, source: str, status: str, code: str) -> JsonObject:
    facts = {"call": call_id, "client": client, "tool": tool, "source": source, "status": str(status), "code": code}
    return {name: value or None for name, value in facts.items()}


def _trace_id(meta: JsonObject) -> str | None:
    given = meta.get("traceparent")
    return match[1] if isinstance(given, str) and (match := _TRACEPARENT.match(given)) else None
