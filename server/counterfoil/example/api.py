"""A small REST API with an OpenAPI document, to try the gateway on. Its tasks are kept in memory.

Run it with `python -m counterfoil.example.api [PORT]`.
"""

import sys

import uvicorn
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

DEFAULT_PORT = 8751
DOCUMENT = {
    "openapi": "3.1.0",
    "info": {"title": "Tasks", "version": "1"},
    "paths": {
        "/tasks": {"get": {"operationId": "list_tasks", "summary": "List the tasks."}},
        "/tasks/{task_id}": {
            "parameters": [{"name": "task_id", "in": "path", "required": True, "schema": {"type": "string"}}],
            "get": {"operationId": "get_task", "summary": "Get one task."},
            "delete": {"operationId": "delete_task", "summary": "Delete a task."},
        },
    },
}


def create_app() -> Starlette:
    titles = {"T-1": "Renew the TLS certificate", "T-2": "Write the release notes", "T-3": "Send the invoices"}

    async def document(_: Request) -> Response:
        return JSONResponse(DOCUMENT)

    async def tasks(_: Request) -> Response:
        return JSONResponse([{"id": task_id, "title": title} for task_id, title in titles.items()])

    async def task(request: Request) -> Response:
        task_id = request.path_params["task_id"]
        if task_id not in titles:
            return JSONResponse({"error": "There is no such task."}, 404)
        if request.method == "DELETE":
            del titles[task_id]
            return Response(status_code=204)
        return JSONResponse({"id": task_id, "title": titles[task_id]})

    routes = [
        Route("/openapi.json", document),
        Route("/tasks", tasks),
        Route("/tasks/{task_id}", task, methods=["GET", "DELETE"]),
    ]
    return Starlette(routes=routes)


if __name__ == "__main__":
    uvicorn.run(create_app(), host="127.0.0.1", port=int(sys.argv[1]) if sys.argv[1:] else DEFAULT_PORT)
