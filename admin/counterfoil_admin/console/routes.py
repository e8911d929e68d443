"""The console's routes. The gate asks for a session on all but those that `is_open` names."""

from pathlib import Path

from starlette.requests import Request
from starlette.responses import FileResponse, Response
from starlette.routing import Route

from counterfoil.auth.scopes import SCOPES
from counterfoil_admin.console import signin
from counterfoil_admin.console.pages import page, render
from counterfoil_admin.operators import LINK_PATH

_STYLESHEET = "/console/static/console.css"


def is_console(path: str) -> bool:
    return f"{path}/".startswith(f"{signin.HOME}/")


def is_open(path: str) -> bool:
    return path in (signin.SIGN_IN, _STYLESHEET) or path.startswith(f"{LINK_PATH}/")


def console_routes() -> list[Route]:
    return [
        Route(signin.HOME, _home),
        Route(f"{signin.HOME}/", _home),
        Route(signin.SIGN_IN, signin.show_form),
        Route(signin.SIGN_IN, signin.sign_in, methods=["POST"]),
        Route("/console/signout", signin.sign_out, methods=["POST"]),
        Route(f"{LINK_PATH}/{{secret}}", signin.follow_link),
        Route(_STYLESHEET, _stylesheet),
    ]


@page
async def _home(request: Request) -> Response:
    held = {name: meaning for name, meaning in SCOPES.items() if name in request.auth.scopes}
    return await render(request, "home.html", {"scopes": held})


async def _stylesheet(_: Request) -> Response:
    return FileResponse(Path(__file__).parent / "static" / "console.css", headers={"Cache-Control": "no-cache"})
