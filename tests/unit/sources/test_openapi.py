"""From a document to tools, and from a call to a request."""

import asyncio
import json
from contextlib import closing
from email import message_from_bytes
from urllib.parse import unquote

import httpx2
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jsonschema import Draft202012Validator

from counterfoil.catalog.schemas import compile_schema
from counterfoil.config.model import SourceConfig
from counterfoil.errors import Problem
from counterfoil.sources.base import Account, Dispatch, UnsendableArguments
from counterfoil.sources.credentials import secrets_of
from counterfoil.sources.openapi.connection import connect_openapi
from counterfoil.sources.openapi.document import parse_document
from counterfoil.sources.openapi.operations import read_api
from counterfoil.sources.openapi.requests import write_request
from counterfoil.sources.openapi.responses import MAX_ERROR_TEXT, Answer, read_response

from tests.support.rest import RestApi, body, document, parameter

TEXT = {"type": "string"}
LIST = ["a", "b c"]
OBJECT = {"R": 1, "G": True}


def parse(source, url=None):
    return parse_document(source if isinstance(source, bytes) else json.dumps(source).encode(), "api.yaml", url)


def api_of(source, **config):
    return read_api(parse(source), SourceConfig(openapi="x", **config), "https://api.example/v1")


def schema_of(source, **config):
    [operation] = api_of(source, **config).operations.values()
    schema = operation.offer.definition["inputSchema"]
    Draft202012Validator.check_schema(schema)
    return schema


def request_for(source, arguments, config=None, **dispatch):
    api = api_of(source, **config or {})
    operation = next(iter(api.operations.values()))
    assert compile_schema(operation.offer.definition["inputSchema"]).is_valid(arguments)
    request = write_request(
        operation, Dispatch("", arguments, **dispatch), SourceConfig(openapi="x", **config or {}), api.paths
    )
    return httpx2.Request(request.method, str(request.url), headers=list(request.headers.items()), content=request.body)


def post(request_body=None, *parameters, path="/things", **more):
    return document({path: {"post": {"parameters": list(parameters), "requestBody": request_body}}}, **more)


def swagger(*parameters, **more):
    return {"swagger": "2.0", "paths": {"/things": {"post": {"parameters": list(parameters), **more}}}}


def ref(name):
    return {"$ref": f"#/components/schemas/{name}"}


def test_tools_are_named_by_their_ids_or_else_by_method_and_path():
    paths = {
        "/tasks": {"get": {"operationId": "tasks/list"}, "post": {"operationId": "same"}},
        "/tasks/{taskId}": {"get": {"operationId": "deleteTask"}, "put": {"operationId": "same"}, "delete": {}},
    }
    tools = api_of(document(paths)).operations
    look_ups = {name: each.offer.declared.get("require_receipt") is False for name, each in tools.items()}
    assert look_ups == {
        "tasks_list": True,
        "same": False,
        "deleteTask": False,
        "put_tasks_by_task_id": False,
        "delete_tasks_by_task_id": False,
    }


def test_include_and_exclude_take_names_and_tags():
    tags = {"list_tasks": ["tasks"], "get_task": ["admin_task"], "get_user": ["admin"], "get_team": ["my_task"]}
    source = document({f"/{name}": {"get": {"operationId": name, "tags": tags[name]}} for name in tags})
    assert list(api_of(source, include=["*_task", "list_*"]).operations) == ["list_tasks", "get_task"]
    assert list(api_of(source, exclude=["tag:admin*"]).operations) == ["list_tasks", "get_team"]


@pytest.mark.parametrize(
    ("style", "explode", "value", "query"),
    [
        (None, None, LIST, "p=a&p=b%20c"),
        (None, None, OBJECT, "R=1&G=true"),
        (None, None, 7.0, "p=7"),
        (None, None, "a&b=c#d", "p=a%26b%3Dc%23d"),
        ("form", False, ["a,b", "c"], "p=a%2Cb,c"),
        ("form", False, OBJECT, "p=R,1,G,true"),
        ("spaceDelimited", None, ["a", "b"], "p=a%20b"),
        ("pipeDelimited", None, ["a", "b"], "p=a%7Cb"),
        ("deepObject", True, {"a": {"b": [1]}, "c": "d"}, "p%5Ba%5D%5Bb%5D%5B0%5D=1&p%5Bc%5D=d"),
        ("form", False, [], ""),
        (None, None, None, ""),
    ],
)
def test_query_styles(style, explode, value, query):
    how = {name: each for name, each in (("style", style), ("explode", explode)) if each is not None}
    assert request_for(post(None, {"name": "p", "in": "query", **how}), {"p": value}).url.query.decode() == query


@pytest.mark.parametrize(
    ("style", "explode", "value", "segment"),
    [
        ("simple", False, LIST, "a,b%20c"),
        ("simple", True, OBJECT, "R=1,G=true"),
        ("simple", False, "é?#%2F@", "%C3%A9%3F%23%252F%40"),
        ("label", True, LIST, ".a.b%20c"),
        ("matrix", False, LIST, ";p=a,b%20c"),
        ("matrix", True, OBJECT, ";R=1;G=true"),
    ],
)
def test_path_styles(style, explode, value, segment):
    source = post(None, {"name": "p", "in": "path", "style": style, "explode": explode}, path="/things/{p}")
    assert str(request_for(source, {"p": value}).url) == f"https://api.example/v1/things/{segment}"


@settings(max_examples=300)
@given(st.lists(st.sampled_from([*"./\\%?#@:; a\n", "..", "%2F", "//evil.example"]), max_size=5).map("".join))
def test_no_value_leaves_its_path_segment_even_if_the_server_decodes_first(value):
    try:
        url = request_for(post(path="/{id}/things"), {"id": value}).url
    except UnsendableArguments:
        assert {"/", "\\"} & set(value) or value.partition(";")[0].strip() in ("", ".", "..")
    else:
        assert (url.host, url.query, unquote(url.raw_path.decode()).split("/")) == (
            "api.example",
            b"",
            ["", "v1", value, "things"],
        )
        assert value not in (".", "..")


def test_a_slash_is_encoded_where_it_is_expected_but_no_value_reaches_another_operation():
    source = document({"/branches/{branch}": {"delete": {}}, "/branches/{branch}/protection": {}, "/branches/all": {}})
    assert request_for(source, {"branch": "fix/a"}).url.raw_path == b"/v1/branches/fix%2Fa"
    assert request_for(post(path="/{id}"), {"id": "a/b"}, {"allow_slashes": ["id"]}).url.raw_path == b"/v1/a%2Fb"
    for branch in ("main/protection", "all", "a/../b", "a/"):
        with pytest.raises(UnsendableArguments):
            request_for(source, {"branch": branch})


def test_a_value_with_a_slash_cannot_spell_part_of_another_operations_path():
    source = document({"/files/{path}/lock": {"delete": {}}, "/files/{path}/versions/{version}": {}})
    assert request_for(source, {"path": "a/b"}).url.raw_path == b"/v1/files/a%2Fb/lock"
    with pytest.raises(UnsendableArguments, match="another operation"):
        request_for(source, {"path": "a/versions"})


def test_a_value_that_shares_its_segment_cannot_be_empty():
    with pytest.raises(UnsendableArguments, match="cannot be empty"):
        request_for(post(path="/tasks/{id}.json"), {"id": ""})


@pytest.mark.parametrize("media_type", ["application/json", "application/x-www-form-urlencoded"])
def test_no_undeclared_field_chooses_the_method(media_type):
    schema = {"type": "object", "properties": {"title": TEXT}, "additionalProperties": True}
    with pytest.raises(UnsendableArguments, match="_method"):
        request_for(post({"content": {media_type: {"schema": schema}}}), {"title": "a", "_method": "DELETE"})


@pytest.mark.parametrize(
    ("status", "answer"),
    [
        (200, r'{"key": "abcdefgh\/ij+k="}'),  # PHP
        (200, r'{"key": "abcdefgh/ij+k\u003d"}'),  # Gson
        (200, r'{"key": "abcdefgh/ij\u002Bk="}'),  # .NET
        (500, "x" * (MAX_ERROR_TEXT - 12) + "abcdefgh/ij+k="),
    ],
    ids=range(4),
)
def test_a_key_that_an_api_repeats_is_masked_however_it_is_escaped_or_cut(status, answer):
    secrets = secrets_of(Account("account_1", "ann", "https://api.example", "abcdefgh/ij+k="))
    assert "abcdefgh" not in json.dumps(read_response(Answer(status, "application/json", "", answer.encode()), secrets))


def test_a_password_in_the_documents_address_never_stands_in_for_a_persons_key():
    async def call_as_ann(api):
        config = SourceConfig(openapi=api.url.replace("//", "//admin:password@") + "/openapi.json", per_user=True)
        async with connect_openapi("api", config) as connection:
            await connection.list_tools()
            account = Account("account_1", "ann", connection.sign_in.address, "anns-key")
            await connection.call(Dispatch("post_things", {}, account=account))
        return account.address

    with closing(RestApi()) as api:
        api.will((200, post() | {"servers": [{"url": "/v1"}]}))
        assert asyncio.run(call_as_ann(api)) == api.url
    assert [each.headers["Authorization"] for each in api.received] == ["Basic YWRtaW46cGFzc3dvcmQ=", "Bearer anns-key"]
    with pytest.raises(ValueError, match="must hold no credential"):
        SourceConfig(url="https://:token@api.example/mcp", per_user=True)


def test_a_documents_server_cannot_name_a_variable_for_init_to_write_into_the_config():
    assert parse(post() | {"servers": [{"url": "https://api.example/v1?a=${HOME}"}]}).server_url is None


def test_no_argument_sets_a_credential_or_breaks_a_header():
    headers = [parameter(name, "header") for name in ("Host", "Authorization", "x-team", "X-Trace")]
    source = post(None, *headers, parameter("key", "query"), parameter("filter", "query", {"type": "object"}))
    config = {"headers": {"X-Team": "a"}, "query": {"key": "k"}}
    assert list(schema_of(source, **config)["properties"]) == ["filter", "X-Trace"]
    for arguments in ({"X-Trace": "a\r\nHost: b"}, {"filter": {"key": "mine"}}):
        with pytest.raises(UnsendableArguments):
            request_for(source, arguments, config)


def test_colliding_and_awkward_names_each_get_an_argument():
    fields = {"type": "object", "properties": {"id": TEXT, "id_query": TEXT, "created": {"readOnly": True}}}
    parameters = [parameter("id", "query"), parameter("id"), parameter("page[size]", "query"), parameter("s", "cookie")]
    source = post(body(fields | {"required": ["id", "created"]}), *parameters, path="/things/{id}")
    schema = schema_of(source)
    assert (list(schema["properties"]), schema["required"]) == (
        ["id", "id_query2", "page_size", "s", "id_body", "id_query"],
        ["id", "id_body"],
    )
    request = request_for(source, dict(zip(schema["properties"], "123456", strict=True)))
    assert (request.url.raw_path, request.headers["Cookie"]) == (b"/v1/things/1?id=2&page%5Bsize%5D=3", "s=4")
    assert json.loads(request.content) == {"id": "5", "id_query": "6"}


@pytest.mark.parametrize(
    ("request_body", "arguments", "media_type", "content"),
    [
        (
            body({"allOf": [{"properties": {"a": TEXT}}, {"properties": {"b": {}}}]}),
            {"a": "é", "b": None},
            "application/json",
            '{"a":"é","b":null}',
        ),
        (body({"properties": {"a": TEXT}}), {}, "application/json", "{}"),
        (body({"properties": {"a": TEXT}, "required": ["a"]}) | {"required": False}, {}, None, ""),
        (body({"properties": {"a": TEXT}, "additionalProperties": True}), {"z": 1}, "application/json", '{"z":1}'),
        (body({"type": "array"}), {"body": [1]}, "application/json", "[1]"),
        (
            body({"oneOf": [{"properties": {"a": TEXT}}, {"properties": {"b": TEXT}}]}, "application/x+json"),
            {"body": {"b": "c"}},
            "application/x+json",
            '{"b":"c"}',
        ),
        (body(TEXT, "text/plain"), {"body": "hi"}, "text/plain", "hi"),
        (body({}, "application/octet-stream"), {"body": {"base64": "aGk="}}, "application/octet-stream", "hi"),
        (
            body(
                {"properties": {"a": {}, "m": {}}},
                "application/x-www-form-urlencoded",
                encoding={"m": {"style": "deepObject"}},
            ),
            {"a": LIST, "m": {"k": 1}},
            "application/x-www-form-urlencoded",
            "a=a&a=b%20c&m%5Bk%5D=1",
        ),
    ],
)
def test_bodies(request_body, arguments, media_type, content):
    request = request_for(post(request_body), arguments)
    assert (request.headers.get("Content-Type"), request.content.decode()) == (media_type, content)


@pytest.mark.parametrize(
    "source",
    [
        post(body({"properties": {"file": {"type": "string", "format": "binary"}, "n": {}}}, "multipart/form-data")),
        swagger({"name": "file", "in": "formData", "type": "file"}, {"name": "n", "in": "formData", "type": "integer"}),
    ],
)
def test_multipart_bodies(source):
    request = request_for(source, {"file": {"name": "a.bin", "base64": "AAE="}, "n": 2})
    message = message_from_bytes(f"Content-Type: {request.headers['Content-Type']}\r\n\r\n".encode() + request.content)
    parts = [(part.get_filename(), part.get_payload(decode=True)) for part in message.get_payload()]
    assert parts == [("a.bin", b"\0\1"), (None, b"2")]


def test_swagger_parameters_and_bodies():
    lists = [
        {"name": name, "in": "query", "type": "array", "items": TEXT, "collectionFormat": name}
        for name in ("csv", "multi")
    ]
    source = swagger(*lists, {"name": "body", "in": "body", "schema": {"$ref": "#/definitions/Thing"}})
    source["definitions"] = {"Thing": {"properties": {"title": TEXT | {"x-nullable": True}}}}
    request = request_for(source, {"csv": ["a", "b"], "multi": ["a", "b"], "title": None})
    assert (request.url.query, request.content) == (b"csv=a,b&multi=a&multi=b", b'{"title":null}')


def test_recursive_references_still_validate():
    schemas = {
        "Node": {
            "type": "object",
            "properties": {"children": {"type": "array", "items": ref("Node")}, "pet": ref("Pet")},
        },
        "Pet": {"oneOf": [ref("Cat")], "properties": {"$ref": TEXT}},
        "Cat": {"allOf": [ref("Pet"), {"properties": {"lives": {"type": "integer"}, "toy": ref("Missing")}}]},
    }
    validator = Draft202012Validator(schema_of(post(body(ref("Node")), components={"schemas": schemas})))
    assert validator.is_valid({"children": [{"children": [{"pet": {"lives": 9, "toy": 1, "$ref": "x"}}]}]})
    assert not validator.is_valid({"children": [{"children": [{"pet": {"lives": "nine"}}]}]})


def test_a_tool_stays_small_where_every_type_leads_to_every_other():
    def linked(number):
        return {
            "description": "x" * 500,
            "properties": {name: ref((number + step) % 2000) for step, name in enumerate("abc", 1)},
        }

    source = post(body(ref(0)), components={"schemas": {number: linked(number) for number in range(2000)}})
    assert len(json.dumps(schema_of(source))) < 130_000


@pytest.mark.parametrize(
    ("written", "valid", "invalid"),
    [
        ({"type": "string", "enum": ["a"], "nullable": True}, None, "b"),
        ({"type": "integer", "minimum": 0, "exclusiveMinimum": True}, 1, 0),
        ({"type": ["string", "null"], "const": "a"}, "a", "b"),
        ({"oneOf": [{"type": "number"}, {"type": "integer"}]}, 1, "a"),
        ({"type": "array", "enum": ["a"], "items": {"type": "int"}, "required": True}, [1], "a"),
        ({"type": "string", "pattern": "\\p{L}(", "maxLength": "5"}, "long enough", 1),
        ({"allOf": [{"properties": {"id": {"readOnly": True}}}, {"type": "object"}], "required": ["id"]}, {}, 1),
    ],
)
def test_schemas_become_json_schema_whatever_their_mistakes(written, valid, invalid):
    validator = Draft202012Validator(schema_of(post(body({"properties": {"p": written}}))))
    assert (validator.is_valid({"p": valid}), validator.is_valid({"p": invalid})) == (True, False)


def test_an_operation_that_cannot_be_served_is_named_and_stops_no_other():
    paths = {
        "/a": {"post": {"operationId": "outside", "requestBody": body({"$ref": "https://elsewhere.example/a.json"})}},
        "/b": {"get": {"operationId": "broken", "parameters": [{"$ref": "#/nothing"}]}},
        "/c": {"get": {"operationId": "elsewhere", "servers": [{"url": "https://elsewhere.example"}]}},
        "@elsewhere.example/d": {"get": {"operationId": "hostile"}},
        "/e": {"get": {"operationId": "fine", "parameters": None, "tags": 3, "responses": [1]}, "post": None},
    }
    api = api_of(document(paths, servers=[{"url": "https://api.example"}]))
    assert (list(api.operations), [each.split()[0] for each in api.skipped]) == (
        ["fine"],
        ["outside", "broken", "elsewhere", "hostile"],
    )


def test_an_idempotency_key_is_passed_on_and_two_clients_never_share_one():
    source = post(None, parameter("Idempotency-Key", "header", required=True))
    uuid = "123e4567-e89b-42d3-a456-426614174000"

    def sent(client, key):
        return request_for(source, {}, party=(client, ""), key=key, call_id="call_1").headers["Idempotency-Key"]

    assert (sent("a", None), sent("a", uuid), sent("a", "order-1")[:8]) == ("call_1", uuid, "order-1.")
    assert sent("a", "é") == sent("a", "é") != sent("b", "é")


@pytest.mark.parametrize(
    ("fields", "url", "expected"),
    [
        (
            {"servers": [{"url": "https://{zone}.example/v1", "variables": {"zone": {"default": "eu"}}}]},
            None,
            "https://eu.example/v1",
        ),
        ({"servers": [{"url": "/v1"}]}, "http://own.example/docs/a.json", "http://own.example/v1"),
        ({}, "http://own.example/docs/a.json", "http://own.example/"),
        ({"servers": [{"url": "/v1"}]}, None, None),
        (
            {"swagger": "2.0", "host": "a.example", "basePath": "/v1", "schemes": ["http", "https"]},
            None,
            "https://a.example/v1",
        ),
        (
            {"swagger": "2.0", "basePath": "/v1", "schemes": ["https", "http"]},
            "http://own.example:3000/a.json",
            "http://own.example:3000/v1",
        ),
    ],
)
def test_the_default_server(fields, url, expected):
    assert parse(document({}, **fields), url).server_url == expected


def test_yaml_is_read_as_openapi_means_it_however_it_was_saved():
    text = "openapi: 3.1.0\nbase: &base {a: 1}\nvalues:\n  <<: *base\n"
    text += "  200: [no, 12:30, 2026-01-01, 010, =, 1e3, null, true]\n"
    saved = "\ufeff" + text.replace("\n", "\r\n")
    assert parse(saved.encode()).root["values"] == {
        "a": 1,
        "200": ["no", "12:30", "2026-01-01", "010", "=", 1000.0, None, True],
    }


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"<!doctype html>", "is a web page"),
        (b'{"openapi": "3.0.0",\n"paths": {', "line 2 is not valid JSON"),
        (b"openapi: 3.0.0\n  paths: [", "line 2 is not valid YAML"),
        (b'{"mcpServers": {}}', "not an OpenAPI document"),
        (b"", "not an OpenAPI document"),
        (b"swagger: '1.2'", "version '1.2'"),
        ("openapi: 3.0.0".encode("utf-16"), "not UTF-8"),
        (b"a: &a [*a]", "aliases"),
        (b"a: " + b"[" * 100_000, "200 levels|nesting depth"),
        (b"0: &0 [x, x]\n" + b"".join(b"%d: &%d [*%d, *%d]\n" % (n + 1, n + 1, n, n) for n in range(40)), "aliases"),
        (b" " * (32 * 1024**2 + 1), "larger than 32 MiB"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_is_no_document_is_refused_with_the_cause(data, cause):
    with pytest.raises(Problem, match=cause):
        parse(data)
