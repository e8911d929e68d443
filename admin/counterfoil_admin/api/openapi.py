"""Generates the OpenAPI document from the endpoints and their operations' signatures."""

from collections.abc import Sequence
from importlib.metadata import version
from typing import Any, get_args

from pydantic import BaseModel
from pydantic.json_schema import JsonSchemaMode
from starlette.routing import compile_path

from counterfoil.auth.principal import SCOPES
from counterfoil.catalog.policy import Policy
from counterfoil.util.jsontext import JsonObject
from counterfoil_admin.api.rest import HEADER_PARAMETERS, Endpoint, is_input_model
from counterfoil_admin.http.messages import PROBLEM_MEDIA_TYPE, ProblemView
from counterfoil_admin.operations.traces import EXPORT_MEDIA_TYPES
from counterfoil_admin.operations.views import Download

_STRING = {"type": "string"}


def openapi_document(endpoints: Sequence[Endpoint]) -> JsonObject:
    components: JsonObject = {}  # the functions below add each named schema to this
    paths: JsonObject = {}
    for endpoint in endpoints:
        _, plain_path, _ = compile_path(endpoint.path)
        paths.setdefault(plain_path, {})[endpoint.method.lower()] = _describe(endpoint, components)
    components["ToolView"]["properties"] |= _schema(Policy, components)["properties"]
    flows = {"clientCredentials": {"tokenUrl": "/oauth/token", "scopes": SCOPES}}
    return {
        "openapi": "3.1.0",
        "info": {"title": "Counterfoil", "version": version("counterfoil")},
        "paths": paths,
        "components": {"schemas": components, "securitySchemes": {"oauth": {"type": "oauth2", "flows": flows}}},
    }


def _describe(endpoint: Endpoint, components: JsonObject) -> JsonObject:
    operation = endpoint.operation
    success = _response_content(operation.annotations["return"], components)
    failure = {PROBLEM_MEDIA_TYPE: {"schema": _schema(ProblemView, components)}}
    description: JsonObject = {
        "operationId": operation.name,
        "summary": operation.summary,
        "security": [{"oauth": [scope]} for scope in operation.scopes],
        "parameters": _parameters(endpoint, components),
        "responses": {
            str(endpoint.status): {"description": "Done.", "content": success},
            "default": {"description": "An RFC 9457 problem.", "content": failure},
        },
    }
    if "body" in operation.annotations:
        content = _request_content(operation.annotations["body"], endpoint.method, components)
        description["requestBody"] = {"content": content}
    return description


def _parameters(endpoint: Endpoint, components: JsonObject) -> list[JsonObject]:
    annotations = endpoint.operation.annotations
    _, _, path_names = compile_path(endpoint.path)
    parameters: list[JsonObject] = [
        {"name": name, "in": "path", "required": True, "schema": _STRING} for name in path_names
    ]
    if "query" in annotations:
        for name, schema in _schema(annotations["query"], components)["properties"].items():
            parameters.append({"name": name, "in": "query", "schema": schema})
    for name, header in HEADER_PARAMETERS.items():
        if name in annotations:
            parameters.append({"name": header, "in": "header", "schema": _STRING})
    return parameters


def _request_content(annotation: Any, method: str, components: JsonObject) -> JsonObject:
    """The annotation is a model, or `Annotated[JsonObject, model]`."""
    model = annotation if is_input_model(annotation) else get_args(annotation)[1]
    schema = _schema(model, components)
    if method != "PATCH":
        return {"application/json": {"schema": schema}}
    # In a merge patch no field has a default, and a field or a map's entry may be null.
    for name, field in schema["properties"].items():
        field.pop("default", None)
        if isinstance(field.get("additionalProperties"), dict):
            field["additionalProperties"] = _nullable(field["additionalProperties"])
        schema["properties"][name] = _nullable(field)
    return {"application/merge-patch+json": {"schema": schema}, "application/json": {"schema": schema}}


def _response_content(result: Any, components: JsonObject) -> JsonObject:
    if result is Download:
        return {media_type: {"schema": _STRING} for media_type in EXPORT_MEDIA_TYPES.values()}
    schema = _schema(result, components, "serialization")
    is_generic = "[" in result.__name__  # such as Page[ToolView], which cannot be a component's name
    if not is_generic:
        components[result.__name__] = schema
        schema = {"$ref": f"#/components/schemas/{result.__name__}"}
    return {"application/json": {"schema": schema}}


def _schema(model: type[BaseModel], components: JsonObject, mode: JsonSchemaMode = "validation") -> JsonObject:
    schema = model.model_json_schema(ref_template="#/components/schemas/{model}", mode=mode)
    components |= schema.pop("$defs", {})
    return schema


def _nullable(schema: JsonObject) -> JsonObject:
    return {"anyOf": [schema, {"type": "null"}]}
