"""[telemetry]: what the gateway tells monitoring."""

from counterfoil.models import Input


class TelemetryConfig(Input):
    pass
