"""The REST API: the table of endpoints, and how an HTTP request becomes a call to an operation."""

import inspect
from dataclasses import dataclass
from typing import Any, TypeGuard

from pydantic import BaseModel
from starlette.requests import Request
from starlette.responses import Response, StreamingResponse

from counterfoil.errors import Problem
from counterfoil.util.files import header_text
from counterfoil.util.models import Input
from counterfoil_admin.http.messages import json_response, read_json
from counterfoil_admin.oauth.middleware import ScopedRoute
from counterfoil_admin.operations import (
    access,
    activity,
    calls,
    config,
    dry_run,
    labels,
    per_user,
    proofs,
    runs,
    sources,
    tools,
    traces,
)
from counterfoil_admin.operations.base import Context, Operation
from counterfoil_admin.operations.views import Download

HEADER_PARAMETERS = {"if_match": "If-Match", "subject": "Counterfoil-Subject"}


@dataclass(frozen=True)
class Endpoint:
    method: str
    path: str
    operation: Operation[..., Any]
    status: int = 200

    def route(self) -> ScopedRoute:
        return ScopedRoute(self.path, self._handle, [self.method], self.operation.scopes)

    async def _handle(self, request: Request) -> Response:
        context = Context(request.app.state.node, request.auth)
        arguments = await self._read_arguments(request)
        result: BaseModel | Download = await self.operation(context, **arguments)
        if isinstance(result, Download):
            return download_response(result)
        body = result.model_dump(mode="json")
        headers = {"ETag": f'"{body["revision"]}"'} if "revision" in body else {}
        return json_response(body, self.status, headers)

    async def _read_arguments(self, request: Request) -> dict[str, Any]:
        parameters = self.operation.annotations
        arguments: dict[str, Any] = dict(request.path_params)

        # An operation with no query still has it parsed, by a model with no fields, so that a stray one is an error.
        query_model = parameters.get("query", Input)
        query = query_model.parse(_read_query(request), "invalid_request", strict=False)
        if "query" in parameters:
            arguments["query"] = query

        if "body" in parameters:
            body = await read_json(request)
            body_model = parameters["body"]
            arguments["body"] = body_model.parse(body, "invalid_request") if is_input_model(body_model) else body

        for name, header in HEADER_PARAMETERS.items():
            if name in parameters:
                arguments[name] = header_text(request.headers, header)
        return arguments


def _read_query(request: Request) -> dict[str, str]:
    """An empty value counts as not given."""
    pairs = [(name, value) for name, value in request.query_params.multi_items() if value]
    query = dict(pairs)
    if len(query) != len(pairs):
        raise Problem("invalid_request", "A query parameter is given twice. Give each once.")
    return query


def is_input_model(annotation: Any) -> TypeGuard[type[Input]]:
    """If a body's annotation is not, the operation takes the JSON object as it came, and checks it itself."""
    return inspect.isclass(annotation) and issubclass(annotation, Input)


def download_response(download: Download) -> Response:
    headers = {"Content-Disposition": f'attachment; filename="{download.filename}"', "Cache-Control": "no-store"}
    return StreamingResponse(download.chunks, media_type=download.media_type, headers=headers)


# Each line is a REST route and an entry in the OpenAPI document. Those under /admin are also tools of /admin/mcp.
# The first path that matches is taken, so `/traces/export` comes before `/traces/{call_id}`.
ENDPOINTS = [
    Endpoint("POST", "/v1/runs", runs.open_run, 201),
    Endpoint("POST", "/v1/runs/turns", runs.judge_turn),
    Endpoint("GET", "/v1/runs/{run_id}", runs.get_own_run),
    Endpoint("POST", "/v1/runs/{run_id}/finish", runs.finish_run),
    Endpoint("POST", "/v1/check", runs.check_messages),
    Endpoint("GET", "/admin/v1/tools", tools.list_tools),
    Endpoint("GET", "/admin/v1/tools/{name}", tools.get_tool),
    Endpoint("GET", "/admin/v1/tools/{name}/draft", tools.draft_policy),
    Endpoint("PATCH", "/admin/v1/tools/{name}", tools.patch_tool),
    Endpoint("POST", "/admin/v1/tools/{name}/enable", tools.enable_tool),
    Endpoint("POST", "/admin/v1/tools/{name}/disable", tools.disable_tool),
    Endpoint("POST", "/admin/v1/tools/{name}/rename-parameter", tools.rename_parameter),
    Endpoint("DELETE", "/admin/v1/tools/{name}/overrides", tools.reset_tool),
    Endpoint("POST", "/admin/v1/tools/{name}/accept", tools.accept_tool),
    Endpoint("POST", "/admin/v1/tools/{name}/preview", tools.preview_tool),
    Endpoint("POST", "/admin/v1/tools/{name}/dry-run", dry_run.dry_run_rules),
    Endpoint("POST", "/admin/v1/config/diff", config.diff_config),
    Endpoint("POST", "/admin/v1/config/apply", config.apply_config),
    Endpoint("GET", "/admin/v1/sources", sources.list_sources),
    Endpoint("POST", "/admin/v1/sources/reload", sources.reload_sources),
    Endpoint("DELETE", "/admin/v1/sources/{name:path}", sources.forget_source),
    Endpoint("GET", "/admin/v1/traces", traces.list_traces),
    Endpoint("GET", "/admin/v1/traces/export", traces.export_traces),
    Endpoint("GET", "/admin/v1/traces/{call_id}", traces.get_trace),
    Endpoint("GET", "/admin/v1/traces/{call_id}/proof", proofs.verify_trace),
    Endpoint("GET", "/admin/v1/calls", calls.list_undecided),
    Endpoint("GET", "/admin/v1/calls/count", calls.count_undecided),
    Endpoint("GET", "/admin/v1/calls/{call_id}", calls.get_call),
    Endpoint("GET", "/admin/v1/calls/{call_id}/record", calls.fetch_record),
    Endpoint("POST", "/admin/v1/calls/{call_id}/approve", calls.approve_call),
    Endpoint("POST", "/admin/v1/calls/{call_id}/deny", calls.deny_call),
    Endpoint("POST", "/admin/v1/calls/{call_id}/settle", calls.settle_call),
    Endpoint("GET", "/admin/v1/runs", runs.list_runs),
    Endpoint("GET", "/admin/v1/runs/export", runs.export_runs),
    Endpoint("GET", "/admin/v1/runs/{run_id}", runs.get_run),
    Endpoint("POST", "/admin/v1/runs/{run_id}/label", labels.label_run),
    Endpoint("DELETE", "/admin/v1/runs/{run_id}/label", labels.unlabel_run),
    Endpoint("GET", "/admin/v1/runs/{run_id}/proof", runs.verify_run),
    Endpoint("GET", "/admin/v1/stats", activity.get_stats),
    Endpoint("GET", "/admin/v1/activity", activity.get_activity),
    Endpoint("GET", "/admin/v1/ledger", activity.get_ledger),
    Endpoint("GET", "/admin/v1/ledger/export", activity.export_bundle),
    Endpoint("GET", "/admin/v1/changes", activity.list_changes),
    Endpoint("GET", "/admin/v1/clients", access.list_clients),
    Endpoint("POST", "/admin/v1/clients", access.create_client, 201),
    Endpoint("PATCH", "/admin/v1/clients/{client_id:path}", access.update_client),
    Endpoint("DELETE", "/admin/v1/clients/{client_id:path}", access.revoke_client),
    Endpoint("POST", "/admin/v1/clients/{client_id}/rotate", access.rotate_client),
    Endpoint("GET", "/admin/v1/tokens", access.list_tokens),
    Endpoint("POST", "/admin/v1/tokens", access.create_token, 201),
    Endpoint("DELETE", "/admin/v1/tokens/{token_id}", access.revoke_token),
    Endpoint("GET", "/admin/v1/consents", access.list_consents),
    Endpoint("DELETE", "/admin/v1/consents/{consent_id}", access.revoke_consent),
    Endpoint("GET", "/admin/v1/operators", access.list_operators),
    Endpoint("POST", "/admin/v1/operators", access.create_operator, 201),
    Endpoint("DELETE", "/admin/v1/operators/{name}", access.revoke_operator),
    Endpoint("POST", "/admin/v1/operators/{name}/link", access.create_link, 201),
    Endpoint("GET", "/admin/v1/accounts", per_user.list_accounts),
    Endpoint("DELETE", "/admin/v1/accounts/{account_id}", per_user.revoke_account),
    Endpoint("GET", "/admin/v1/keys", access.list_keys),
    Endpoint("POST", "/admin/v1/keys/rotate", access.rotate_key),
    Endpoint("POST", "/admin/v1/keys/{kid}/revoke", access.revoke_key),
]
