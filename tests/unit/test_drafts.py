"""What is drafted for a tool, and above all what is not."""

import json
import tomllib

import pytest

from counterfoil.catalog.review import cross_checked
from counterfoil.catalog.tool import Offer, ToolRecord, build_tool, loosening_hints
from counterfoil.config.model import Config, SourceConfig
from counterfoil.drafts.policies import as_toml, draft_policies
from counterfoil.sources.openapi.document import parse_document
from counterfoil.sources.openapi.operations import read_api

from tests.support.rest import body, document, parameter

GONE = "check_status == `404` || check_status == `410`"
TEXT = {"type": "string"}
FLAG = {"type": "boolean"}


def drafted(offers):
    """Each tool's drafted policy, which must load and leave no tool with a fault."""

    def build(policies):
        records = [
            ToolRecord("s", (d := offer.definition)["name"], d["name"], d, d, loosening_hints(d), offer.declared)
            for offer in offers
        ]
        return cross_checked({record.name: build_tool(record, policies) for record in records}, policies)

    text = as_toml(draft_policies(list(build({}).values())))
    policies = Config.model_validate(tomllib.loads(text)).policies
    assert [tool.problems for tool in build(policies).values() if tool.problems] == []
    assert [draft for draft in draft_policies(list(build(policies).values())) if draft.fields] == []
    return policies


def rest(paths):
    parsed = parse_document(json.dumps(document(paths)).encode(), "api.json", None)
    return drafted(
        [each.offer for each in read_api(parsed, SourceConfig(openapi="x"), "https://a").operations.values()]
    )


def delete_of(delete=None, fields=None, get=None, **more):
    answer = {"responses": {"200": body({"properties": fields or {}})}}
    item = {"get": answer | (get or {}), "delete": {"operationId": "delete_task"} | (delete or {}), **more}
    return rest({"/projects/{project_id}/tasks/{id}": item})["delete_task"]


def tool(name, required=(), description="", hints=None, output=None, **properties):
    schema = {"type": "object", "properties": dict.fromkeys(required, TEXT) | properties, "required": list(required)}
    definition = {"name": name, "description": description, "inputSchema": schema, "annotations": hints or {}}
    return Offer(definition | ({"outputSchema": {"properties": output}} if output else {}))


def test_a_delete_is_paired_with_the_get_of_its_path_whatever_each_calls_its_parameters():
    get = {"operationId": "get_task", "parameters": [parameter("X-Team", "header", required=True)]}
    delete = {
        "operationId": "delete_task",
        "parameters": [parameter("X-Team", "header"), parameter("force", "query", FLAG)],
    }
    rule = {
        "tool": "get_task",
        "arguments": {"p": "arguments.project", "id": "arguments.task", "X-Team": 'arguments."X-Team"'},
    }
    policies = rest({"/projects/{p}/tasks/{id}": {"get": get}, "/projects/{project}/tasks/{task}/": {"delete": delete}})
    assert policies == {"delete_task": {"grounded": ["task"], "confirm": {"that": GONE, **rule}, "preview": rule}}


@pytest.mark.parametrize(
    ("fields", "flag"),
    [
        ({"deleted": FLAG}, "check.deleted == `true`"),
        ({"status": {"enum": ["open", "DELETED"]}}, "check.status == 'DELETED'"),
        ({"deleted_at": TEXT}, "check.deleted_at"),
    ],
)
def test_a_schemas_own_flag_counts_as_deleted(fields, flag):
    assert delete_of({"summary": "Marks a task as deleted."}, fields)["confirm"]["that"] == f"{GONE} || {flag}"


@pytest.mark.parametrize(
    "how",
    [
        {"delete": {"responses": {"202": {}}}},
        {"delete": {"description": "Archives the task."}},
        {"delete": {"description": "Soft-deletes the task."}},
        {"delete": {"parameters": [parameter("version", "query")]}},
        {"delete": {"parameters": [parameter("permanent", "query", FLAG)]}},
        {"fields": {"archived": FLAG}},
        {"patch": {"requestBody": body({"properties": {"archived": FLAG}})}},
        {"get": {"parameters": [parameter("region", "query", required=True)]}},
        {"get": {"parameters": [parameter("id", schema={"type": "integer"})]}},
    ],
    ids=str,
)
def test_no_confirm_is_drafted_where_the_read_back_could_be_wrong(how):
    policy = delete_of(**how)
    assert (policy["grounded"], "confirm" in policy) == (["id"], False)


def test_other_rest_operations():
    policies = rest(
        {
            "/orders/{id}": {
                "get": {},
                "delete": {"operationId": "cancelOrder"},
                "patch": {"operationId": "patchOrder"},
            },
            "/orders/{id}/tags": {"get": {}, "delete": {"operationId": "clearTags"}},
            "/orders/{id}/tags/{tag}": {"put": {"operationId": "addTag"}},
            "/settings/{name}": {"get": {}, "put": {"operationId": "setSetting"}},
            "/sessions/{id}": {"delete": {"operationId": "deleteSession"}},
            "/search": {"post": {"operationId": "searchOrders"}},
            "/token": {"post": {"operationId": "getToken"}},
        }
    )
    assert {name: sorted(policy.keys() - {"preview"}) for name, policy in policies.items()} == {
        "cancelOrder": ["grounded"],
        "patchOrder": ["grounded"],
        "clearTags": ["grounded"],
        "deleteSession": [],
        "searchOrders": ["require_receipt"],
    }


def test_mcp_tools_are_paired_by_name_and_a_look_up_with_no_hint_is_marked():
    policies = drafted(
        [
            tool("get_task", ["task_id"], "Gets a task.", output={"status": {"enum": ["open", "deleted"]}}),
            tool("get_task_comments", ["task_id"], "Gets a task's comments.", {"readOnlyHint": True}),
            tool("get_user", ["username"], hints={"readOnlyHint": True}),
            tool("delete_task", ["task_id", "request_id"]),
            tool("delete_user", ["username"]),
            tool("update_task", ["task_id", "name"], assignee_id=TEXT),
            tool("create_task", ["task_id"]),
            tool("delete_cache", ["kind"], kind={"enum": ["a"]}),
        ]
    )
    rule = {"tool": "get_task", "arguments": {"task_id": "arguments.task_id"}}
    assert policies == {
        "get_task": {"require_receipt": False},
        "delete_task": {
            "grounded": ["task_id"],
            "confirm": {"that": "check.status == 'deleted'", **rule},
            "preview": rule,
        },
        "delete_user": {
            "grounded": ["username"],
            "preview": {"tool": "get_user", "arguments": {"username": "arguments.username"}},
        },
        "update_task": {"grounded": ["task_id"]},
        "delete_cache": {},
    }


def test_nothing_is_grounded_at_a_source_with_no_look_up():
    assert drafted([tool("delete_task", ["task_id"])]) == {"delete_task": {}}


def test_a_name_that_starts_as_a_look_up_and_ends_as_an_action_keeps_its_receipt():
    offers = [tool(name) for name in ("find_replace", "searchDelete", "list_open_tickets", "get_order")]
    look_ups = {name for name, policy in drafted(offers).items() if policy.get("require_receipt") is False}
    assert look_ups == {"list_open_tickets", "get_order"}


def test_a_post_that_adds_by_name_is_not_grounded_since_the_name_may_be_new():
    paths = {
        "/tags": {"get": {"operationId": "list_tags"}},
        "/tasks/{task_id}/tags/{tag_name}": {"post": {"operationId": "add_tag_to_task"}},
        "/notes/{note_id}/tags/{tag_id}": {"post": {"operationId": "add_tag_to_note"}},
    }
    assert rest(paths) == {"add_tag_to_note": {"grounded": ["tag_id"]}}
