"""The console's routes, and which of them need a session."""

from pathlib import Path

from starlette.requests import Request
from starlette.responses import FileResponse, Response
from starlette.routing import Route

from counterfoil.errors import Problem
from counterfoil.per_user.accounts import ACCOUNTS_PATH, CALLBACK_PATH
from counterfoil_admin.console import access, approvals, overview, review, sessions, signin, tools, traces
from counterfoil_admin.console.accounts import page as accounts
from counterfoil_admin.console.accounts import provider
from counterfoil_admin.console.pages import html_errors, offer_to_resend
from counterfoil_admin.http.urls import AUTHORIZE_PATH, CONSOLE_PATH, SIGN_IN_LINK_PATH

_STYLESHEET_PATH = "/console/static/console.css"
_SCRIPT_PATH = "/console/static/console.js"
# The consent and accounts pages ask for a session themselves.
_OPEN_PATHS = (
    signin.SIGN_IN_PATH,
    signin.SIGN_OUT_PATH,
    _STYLESHEET_PATH,
    _SCRIPT_PATH,
    AUTHORIZE_PATH,
    ACCOUNTS_PATH,
    provider.CALLBACK_PATH,
)
_OPEN_PREFIXES = (f"{SIGN_IN_LINK_PATH}/", f"{CALLBACK_PATH}/")


async def require_session(request: Request) -> Response | None:
    """The auth middleware calls this for every page. Returns a redirect to sign in, or None to go ahead."""
    path = request.scope["path"]
    if path in _OPEN_PATHS or path.startswith(_OPEN_PREFIXES):
        return None
    request.scope["auth"] = await sessions.signed_in(request)
    if request.scope["auth"]:
        return None
    if request.method == "POST" and sessions.is_from_own_page(request):
        return await offer_to_resend(request)
    if request.method != "GET":
        return signin.redirect_to_sign_in(CONSOLE_PATH)
    query = request.scope["query_string"].decode(errors="replace")
    return signin.redirect_to_sign_in(f"{path}?{query}".removesuffix("?"))


def console_routes() -> list[Route]:
    return [
        Route("/console", overview.show),
        Route("/console/", overview.show),
        Route("/console/reload", overview.show),  # a failed reload leaves the browser at this URL
        Route("/console/reload", overview.reload, methods=["POST"]),
        Route("/console/tools", tools.show_all),
        Route("/console/tools/{name}", tools.show),
        Route("/console/tools/{name}", tools.change, methods=["POST"]),
        Route("/console/tools/{name}/switch", tools.show_all),  # a failed switch leaves the browser at this URL
        Route("/console/tools/{name}/switch", tools.switch, methods=["POST"]),
        Route("/console/traces", traces.show_traces),
        Route("/console/traces/export", traces.export_traces),
        Route("/console/traces/{call_id}", traces.show_trace),
        Route("/console/runs", traces.show_runs),
        Route("/console/runs/export", traces.export_runs),
        Route("/console/runs/{run_id}", traces.show_run),
        Route("/console/runs/{run_id}", review.label_on_run_page, methods=["POST"]),
        Route("/console/review", review.show),
        Route("/console/review", review.label_in_queue, methods=["POST"]),
        Route("/console/approvals", approvals.show_all),
        Route("/console/approvals/{call_id}", approvals.show),
        Route("/console/approvals/{call_id}", approvals.decide, methods=["POST"]),
        Route("/console/access", access.show),
        Route("/console/access/{kind}", access.show),
        Route("/console/access/{kind}", access.change, methods=["POST"]),
        Route(ACCOUNTS_PATH, accounts.show),
        Route(ACCOUNTS_PATH, accounts.change, methods=["POST"]),
        Route(f"{CALLBACK_PATH}/{{rest:path}}", accounts.finish_sign_in),
        Route(provider.CALLBACK_PATH, provider.finish_sign_in),
        Route(signin.SIGN_IN_PATH, signin.show_form),
        Route(signin.SIGN_IN_PATH, signin.sign_in, methods=["POST"]),
        Route(signin.SIGN_OUT_PATH, signin.sign_out, methods=["POST"]),
        Route("/console/password", signin.show_password_form),
        Route("/console/password", signin.set_password, methods=["POST"]),
        Route(f"{SIGN_IN_LINK_PATH}/{{secret}}", signin.follow_link),
        Route(_STYLESHEET_PATH, _static_file),
        Route(_SCRIPT_PATH, _static_file),
        Route("/console/{rest:path}", _no_such_page),
    ]


async def _static_file(request: Request) -> Response:
    name = request.scope["path"].rpartition("/")[2]
    return FileResponse(Path(__file__).parent / "static" / name, headers={"Cache-Control": "no-cache"})


@html_errors
async def _no_such_page(_: Request) -> Response:
    raise Problem("not_found", "There is no such page.")
