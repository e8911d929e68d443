"""[telemetry]: what the gateway tells monitoring."""

from counterfoil.util.models import Input


class TelemetryConfig(Input):
    spans: bool = False
    """Export OpenTelemetry spans, to where the OTEL_* variables say. Read at start only."""
