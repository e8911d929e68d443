"""The REST API's routes."""

from counterfoil_admin.api.endpoint import Endpoint
from counterfoil_admin.api.export import export_traces
from counterfoil_admin.operations import access, calls, operators, runs, sources, tools, traces

ENDPOINTS = [
    Endpoint("POST", "/v1/runs", runs.open_run, 201),
    Endpoint("GET", "/v1/runs/{run_id}", runs.get_own_run),
    Endpoint("POST", "/v1/runs/{run_id}/finish", runs.finish_run),
    Endpoint("POST", "/v1/check", runs.check_messages),
    Endpoint("GET", "/admin/v1/tools", tools.list_tools),
    Endpoint("GET", "/admin/v1/tools/{name}", tools.get_tool),
    Endpoint("PATCH", "/admin/v1/tools/{name}", tools.patch_tool),
    Endpoint("DELETE", "/admin/v1/tools/{name}/overrides", tools.reset_tool),
    Endpoint("POST", "/admin/v1/tools/{name}/accept", tools.accept_tool),
    Endpoint("GET", "/admin/v1/sources", sources.list_sources),
    Endpoint("POST", "/admin/v1/sources/reload", sources.reload_sources),
    Endpoint("DELETE", "/admin/v1/sources/{name:path}", sources.forget_source),
    Endpoint("GET", "/admin/v1/traces", traces.list_traces),
    Endpoint("GET", "/admin/v1/traces/export", export_traces),
    Endpoint("GET", "/admin/v1/traces/{call_id}", traces.get_trace),
    Endpoint("GET", "/admin/v1/calls", calls.list_undecided),
    Endpoint("POST", "/admin/v1/calls/{call_id}/approve", calls.approve_call),
    Endpoint("POST", "/admin/v1/calls/{call_id}/deny", calls.deny_call),
    Endpoint("POST", "/admin/v1/calls/{call_id}/settle", calls.settle_call),
    Endpoint("GET", "/admin/v1/runs", runs.list_runs),
    Endpoint("GET", "/admin/v1/runs/{run_id}", runs.get_run),
    Endpoint("GET", "/admin/v1/stats", traces.get_stats),
    Endpoint("GET", "/admin/v1/changes", traces.list_changes),
    Endpoint("GET", "/admin/v1/clients", access.list_clients),
    Endpoint("POST", "/admin/v1/clients", access.create_client, 201),
    Endpoint("DELETE", "/admin/v1/clients/{client_id:path}", access.revoke_client),
    Endpoint("POST", "/admin/v1/clients/{client_id}/rotate", access.rotate_client),
    Endpoint("GET", "/admin/v1/tokens", access.list_tokens),
    Endpoint("POST", "/admin/v1/tokens", access.create_token, 201),
    Endpoint("DELETE", "/admin/v1/tokens/{token_id}", access.revoke_token),
    Endpoint("GET", "/admin/v1/operators", operators.list_operators),
    Endpoint("POST", "/admin/v1/operators", operators.create_operator, 201),
    Endpoint("DELETE", "/admin/v1/operators/{name}", operators.revoke_operator),
    Endpoint("POST", "/admin/v1/operators/{name}/link", operators.create_link, 201),
    Endpoint("GET", "/admin/v1/keys", access.list_keys),
    Endpoint("POST", "/admin/v1/keys/rotate", access.rotate_key),
]
