"""The OpenAPI document, generated from the endpoints' signatures."""

import inspect
from collections.abc import Sequence
from importlib.metadata import version
from typing import Any, get_args

from pydantic import BaseModel
from starlette.routing import compile_path

from counterfoil.auth.scopes import SCOPES
from counterfoil.catalog.policy.model import Policy
from counterfoil.util.jsontext import JsonObject
from counterfoil_admin import problems
from counterfoil_admin.api.endpoint import HEADERS, Endpoint
from counterfoil_admin.operations.export import MEDIA_TYPES

_TEXT = {"type": "string"}


def openapi_document(endpoints: Sequence[Endpoint]) -> JsonObject:
    components: JsonObject = {}
    paths: JsonObject = {}
    for endpoint in endpoints:
        paths.setdefault(compile_path(endpoint.path)[1], {})[endpoint.method.lower()] = _operation(endpoint, components)
    components["ToolView"]["properties"] |= _schema(Policy, components)["properties"]
    flow = {"clientCredentials": {"tokenUrl": "/oauth/token", "scopes": SCOPES}}
    return {
        "openapi": "3.1.0",
        "info": {"title": "Counterfoil", "version": version("counterfoil")},
        "paths": paths,
        "components": {"schemas": components, "securitySchemes": {"oauth": {"type": "oauth2", "flows": flow}}},
    }


def _operation(endpoint: Endpoint, components: JsonObject) -> JsonObject:
    hints = endpoint.hints
    if issubclass(hints["return"], BaseModel):
        content = {"application/json": {"schema": _schema(hints["return"], components, "serialization")}}
    else:
        content = {media_type: {"schema": _TEXT} for media_type in MEDIA_TYPES.values()}
    problem = {problems.MEDIA_TYPE: {"schema": _schema(problems.ProblemView, components)}}
    operation: JsonObject = {
        "operationId": endpoint.operation.__name__,
        "summary": inspect.getdoc(endpoint.operation),
        "security": [{"oauth": [scope]} for scope in endpoint.scopes],
        "parameters": _parameters(endpoint, components),
        "responses": {
            str(endpoint.status): {"description": "Done.", "content": content},
            "default": {"description": "An RFC 9457 problem.", "content": problem},
        },
    }
    if body := hints.get("body"):
        operation["requestBody"] = {"content": _body(body, endpoint.method, components)}
    return operation


def _parameters(endpoint: Endpoint, components: JsonObject) -> list[JsonObject]:
    parameters: list[JsonObject] = [
        {"name": name, "in": "path", "required": True, "schema": _TEXT} for name in compile_path(endpoint.path)[2]
    ]
    if query := endpoint.hints.get("query"):
        fields = _schema(query, components)["properties"]
        parameters += [{"name": name, "in": "query", "schema": schema} for name, schema in fields.items()]
    return parameters + [
        {"name": HEADERS[key], "in": "header", "schema": _TEXT} for key in HEADERS if key in endpoint.hints
    ]


def _body(hint: Any, method: str, components: JsonObject) -> JsonObject:
    """The hint is a model, or a JSON object that is annotated with one."""
    patch = schema = _schema(get_args(hint)[1] if get_args(hint) else hint, components)
    if method != "PATCH":
        return {"application/json": {"schema": schema}}
    for name, field in patch["properties"].items():
        field.pop("default", None)
        if isinstance(field.get("additionalProperties"), dict):
            field["additionalProperties"] = {"anyOf": [field["additionalProperties"], {"type": "null"}]}
        patch["properties"][name] = {"anyOf": [field, {"type": "null"}]}
    return {"application/merge-patch+json": {"schema": patch}, "application/json": {"schema": patch}}


def _schema(model: type[BaseModel], components: JsonObject, mode: Any = "validation") -> JsonObject:
    schema = model.model_json_schema(ref_template="#/components/schemas/{model}", mode=mode)
    components |= schema.pop("$defs", {})
    if mode == "validation" or "[" in model.__name__:
        return schema
    components[model.__name__] = schema
    return {"$ref": f"#/components/schemas/{model.__name__}"}
