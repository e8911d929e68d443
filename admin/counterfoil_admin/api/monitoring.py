"""/healthz and /readyz for a load balancer, and /metrics for Prometheus."""

import anyio
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from counterfoil.node import Node
from counterfoil.telemetry import metrics
from counterfoil.telemetry.metrics import Samples, combined
from counterfoil_admin import peers
from counterfoil_admin.http.messages import json_response
from counterfoil_admin.oauth.middleware import ScopedRoute


def monitoring_routes(node: Node) -> list[Route]:
    async def health(_: Request) -> Response:
        return json_response({"status": "ok"})

    async def readiness(_: Request) -> Response:
        status = await _readiness(node)
        return json_response({"status": status}, 200 if status == "ready" else 503)

    async def scrape(_: Request) -> Response:
        try:
            in_memory = await _samples_of_all_workers(node)
        except ConnectionError:  # one worker's counts alone would look like a counter reset
            return json_response({"status": "stopping"}, 503)
        samples = combined([in_memory, await node.stored_samples()])
        text, media_type = await anyio.to_thread.run_sync(metrics.exposition, samples)
        return Response(text, headers={"Cache-Control": "no-store", "Content-Type": media_type})

    return [
        Route("/healthz", health),
        Route("/readyz", readiness),
        ScopedRoute("/metrics", scrape, ["GET"], ("traces:read",)),
    ]


async def _readiness(node: Node) -> str:
    if node.gateway.is_draining:
        return "stopping"
    if not node.sources.ready or peers.others_starting:
        return "starting"
    if not await node.database.is_writable():
        return "storage_unavailable"
    return "ready"


async def _samples_of_all_workers(node: Node) -> Samples:
    if not peers.supervisor:
        return node.live_samples()
    samples: Samples = await peers.supervisor.ask("metrics")
    return samples
