"""OpenTelemetry spans. Importing this needs the `otel` extra."""

import os
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from importlib.metadata import version
from typing import Any
from urllib.parse import unquote

from opentelemetry import context, trace
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from counterfoil.errors import ConfigError
from counterfoil.telemetry import logs
from counterfoil.util.jsontext import JsonObject
from counterfoil.util.redaction import secret_texts

_W3C = TraceContextTextMapPropagator()
_FLUSH_SECONDS = 3
_chat_context: ContextVar[context.Context | None] = ContextVar("chat", default=None)


class CallSpan:
    def __init__(self, span: trace.Span, meta: JsonObject) -> None:
        self._span = span
        ours = trace.set_span_in_context(span)
        self.meta = dict(meta)
        """The request's `_meta` for the source, with this span as the parent."""
        if span.get_span_context().is_valid:
            self.meta.pop("tracestate", None)
            _W3C.inject(self.meta, ours)
        self._token = context.attach(ours)  # The MCP SDK overwrites `traceparent` with the current context.

    def end(self, fields: JsonObject) -> None:
        span = self._span
        tool = fields["tool"]
        span.set_attributes({f"counterfoil.{name}": value for name, value in fields.items() if value})
        if tool:
            span.update_name(f"tools/call {tool}")
            span.set_attribute("gen_ai.tool.name", tool)
        if fields["status"] in ("refused", "failed", "unknown"):
            span.set_attribute("error.type", fields["code"] or "tool_error")
            span.set_status(trace.StatusCode.ERROR)
        span.end()
        context.detach(self._token)


class Spans:
    """The provider is not made the global one: the MCP SDK would put its spans there, error messages and all."""

    def __init__(self) -> None:
        protocol = _setting("PROTOCOL") or "http/protobuf"
        if protocol != "http/protobuf":
            raise ConfigError(f"OTEL_EXPORTER_OTLP_PROTOCOL is {protocol!a}. Spans are sent as http/protobuf only.")
        _hide_header_values()
        ours = Resource.create({"service.name": "counterfoil", "service.version": version("counterfoil")})
        try:
            self._provider = TracerProvider(
                resource=ours.merge(OTELResourceDetector().detect()), shutdown_on_exit=False
            )
            if os.environ.get("OTEL_TRACES_EXPORTER") != "none":
                self._provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
        except (ValueError, RuntimeError) as error:
            raise ConfigError(f"An OTEL_* variable is wrong: {logs.masked(str(error))}") from None
        self._tracer = self._provider.get_tracer("counterfoil")

    def call(self, meta: JsonObject) -> CallSpan:
        parent = _chat_context.get() or _parent_in(meta)
        span = self._tracer.start_span("tools/call", parent, trace.SpanKind.SERVER, {"mcp.method.name": "tools/call"})
        return CallSpan(span, meta)

    @contextmanager
    def chat(self, path: str, headers: Mapping[str, str], client: str) -> Iterator[Callable[[int], None]]:
        """The parent of the calls that the request makes. Yields a function that takes the HTTP status."""
        about = {"counterfoil.client": client, "http.request.method": "POST", "http.route": path}
        span = self._tracer.start_span(f"POST {path}", _parent_in(headers), trace.SpanKind.SERVER, about)

        def note_status(status: int) -> None:
            span.set_attribute("http.response.status_code", status)
            if status >= 500:
                span.set_status(trace.StatusCode.ERROR)

        token = _chat_context.set(trace.set_span_in_context(span))
        try:
            yield note_status
        finally:
            _chat_context.reset(token)
            span.end()

    def close(self) -> None:
        """Sends what is left, but does not wait long for a collector that is away."""
        flushing = threading.Thread(target=self._provider.shutdown, daemon=True)
        flushing.start()
        flushing.join(_FLUSH_SECONDS)


def _hide_header_values() -> None:
    """The exporter's headers hold credentials, such as `authorization=Bearer%20abc`."""
    for pair in _setting("HEADERS").split(","):
        value = unquote(pair.split("=", 1)[-1]).strip()
        without_scheme = value.rpartition(" ")[2]
        logs.hide(secret_texts([value, without_scheme]))


def _setting(name: str) -> str:
    return os.environ.get(f"OTEL_EXPORTER_OTLP_TRACES_{name}") or os.environ.get(f"OTEL_EXPORTER_OTLP_{name}", "")


def _parent_in(carrier: Mapping[str, Any]) -> context.Context:
    """An empty context, and so a new trace, if the caller's is missing or malformed."""
    given = {}
    for name in _W3C.fields:
        value = carrier.get(name)
        if isinstance(value, str) and len(value) <= 1024:
            given[name] = value
    return _W3C.extract(given, context.Context())
