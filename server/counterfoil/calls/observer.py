"""Reports each call to monitoring: it is counted and, where those are switched on, logged and given a span."""

import asyncio
import re
import time
from collections.abc import Awaitable, Callable
from dataclasses import replace
from typing import TYPE_CHECKING

from counterfoil.calls.call import Call, CallRequest
from counterfoil.calls.result import CallResult
from counterfoil.catalog.catalog import Catalog
from counterfoil.config.model import TelemetryConfig
from counterfoil.errors import ConfigError, Problem
from counterfoil.outcomes.states import OUTCOMES, Status
from counterfoil.telemetry import logs
from counterfoil.telemetry.metrics import Meter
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

    async def watch(
        self, request: CallRequest, make_call: Callable[[CallRequest], Awaitable[CallResult]]
    ) -> CallResult:
        started = time.perf_counter()
        span = None
        if self.spans and not request.parent:  # A read-back is part of its action's span.
            span = self.spans.call(request.meta)
            request = replace(request, meta=span.meta)

        call_id = None
        status: str = Status.UNKNOWN
        code = "internal_error"
        is_counted = True
        self.meter.in_flight += 1
        try:
            result = await make_call(request)
            call_id = result.call_id
            status = _status_label(result)
            code = result.error.code if result.error else ""
            return result
        except Problem as problem:
            status = Status.REFUSED
            code = problem.code
            is_counted = not request.approval  # A held call is counted once its decision is stored, if it is.
            raise
        except asyncio.CancelledError:
            status = "cancelled"
            code = ""
            raise
        finally:
            self.meter.in_flight -= 1
            seconds = time.perf_counter() - started
            # Only a name from the catalog becomes a label, or any caller could make up labels without end.
            known = self._catalog.get(request.tool)
            tool = known.name if known else ""
            source = known.source if known else ""
            if is_counted:
                self.meter.count(tool, source, str(status), code)
            if status in OUTCOMES:
                self.meter.time(tool, source, seconds)
            if span or self._logs_calls:
                fields = _fields(call_id, request.principal.client, tool, source, status, code)
                if span:
                    span.end(fields)
                if self._logs_calls and is_counted:
                    logs.call(fields | {"duration_ms": round(seconds * 1000, 3), "trace_id": _trace_id(request.meta)})

    def count_unsent(self, call: Call) -> None:
        """For a call that waited for approval, and has ended without being sent."""
        source = call.source or ""
        status = str(call.status)
        code = call.code or ""
        self.meter.count(call.tool, source, status, code)
        if self._logs_calls:
            fields = _fields(call.id, call.client, call.tool, source, status, code)
            logs.call(fields | {"duration_ms": call.duration_ms, "trace_id": None})

    def close(self) -> None:
        if self.spans:
            self.spans.close()


def _open_spans() -> "Spans":
    try:
        from counterfoil.telemetry.spans import Spans
    except ImportError:
        raise ConfigError('[telemetry] spans needs the extra: pip install ".[otel]".') from None
    return Spans()


def _status_label(result: CallResult) -> str:
    if result.is_replay:  # The earlier call's outcome has been counted already.
        return "replayed"
    if result.status is Status.RUNNING:  # An identical call is running, and this one was refused.
        return Status.REFUSED
    return result.status


def _fields(call_id: str | None, client: str, tool: str, source: str, status: str, code: str) -> JsonObject:
    fields = {"call": call_id, "client": client, "tool": tool, "source": source, "status": str(status), "code": code}
    return {name: value or None for name, value in fields.items()}


def _trace_id(meta: JsonObject) -> str | None:
    traceparent = meta.get("traceparent")
    match = _TRACEPARENT.match(traceparent) if isinstance(traceparent, str) else None
    return match[1] if match else None
