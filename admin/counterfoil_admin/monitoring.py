"""What a load balancer and a monitoring system ask."""

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from counterfoil.node import Node
from counterfoil_admin.problems import json_response


def monitoring_routes(node: Node) -> list[Route]:
    async def readiness(_: Request) -> Response:
        status = "stopping" if node.actions.draining else "ready" if node.sources.ready else "starting"
        return json_response({"status": status}, 200 if status == "ready" else 503)

    return [Route("/readyz", readiness)]
