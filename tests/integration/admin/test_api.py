import csv
import io
import json
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import pytest
from openapi_spec_validator import validate

from counterfoil import verify_receipt
from counterfoil_admin.operations.traces import csv_cell

from tests.support.gateway import ROOT, bare, id_of, receipt_of

CASES = json.loads((ROOT / "tests/cases/schemas.json").read_text())
TOOLS = [{"name": case["name"], "inputSchema": case["schema"]} for case in CASES]
TOOL = "required_name_beside_a_ref"


@pytest.fixture(scope="module")
def shared(serve_shared):
    config = bare() + f'[tools.{TOOL}]\ndescription = "From the file."\n'
    return serve_shared(config, files={"bare.tools.json": json.dumps(TOOLS)})


@pytest.fixture
def gateway(shared):
    yield shared
    shared.ok("DELETE", f"/tools/{TOOL}/overrides")


def walk(gateway, path, **query):
    while True:
        page = gateway.get(path, **query)
        yield from page["items"]
        if not (cursor := page["next_cursor"]):
            return
        query["cursor"] = cursor


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_a_rename_through_the_api_reaches_the_source(gateway, case):
    response = gateway.api("PATCH", f"/tools/{case['name']}", {"rename": case["rename"]})
    if response.status_code == 422:
        assert response.json()["code"] == case["expect"]["error"]
    elif error := gateway.call(case["name"], case["call"])["_meta"].get("counterfoil/error"):
        assert error["code"] == case["expect"]["error"]
    else:
        assert gateway.received()[-1]["arguments"] == case["expect"]["upstream"]


def test_a_change_is_logged_and_can_be_undone(gateway):
    token = gateway.new_token("tools:write", "script")
    changed = gateway.ok("PATCH", f"/tools/{TOOL}", {"description": "Ours.", "require_receipt": False}, token=token)
    assert "Ours." in gateway.rpc("tools/list").text
    assert not receipt_of(gateway.call(TOOL, {"task_id": "T-1", "status_code": "open"}))
    change = gateway.get("/changes", target=TOOL)["items"][0]
    assert (change["actor"], change["after"]["revision"]) == ("script", changed["revision"])
    assert (change["before"]["description"], change["after"]["description"]) == ("From the file.", "Ours.")
    assert gateway.patch(TOOL, description=None)["description"] == "From the file."
    assert gateway.ok("DELETE", f"/tools/{TOOL}/overrides")["require_receipt"] is True


def test_of_many_writers_with_one_etag_only_one_wins(gateway):
    headers = {"If-Match": gateway.api("GET", f"/tools/{TOOL}").headers["etag"]}
    with ThreadPoolExecutor(8) as pool:
        responses = pool.map(
            lambda n: gateway.api("PATCH", f"/tools/{TOOL}", {"description": str(n)}, headers=headers), range(8)
        )
    assert sorted(response.status_code for response in responses) == [200] + [412] * 7


@pytest.mark.parametrize(
    ("body", "status", "code", "says"),
    [
        (b'{"enabled": fals', 400, "invalid_json", "line 1 column 13"),
        (b'{"timeout_seconds": NaN}', 400, "invalid_json", "NaN"),
        (b"\xff", 400, "invalid_json", "not valid JSON"),
        ([], 422, "invalid_request", "JSON object"),
        ({"enable": None}, 422, "invalid_policy", "Did you mean 'enabled'"),
        ({"enabled": False, "rename": {"status_cod": "s"}}, 422, "unknown_path", "Did you mean 'status_code'"),
        ({"enabled": False, "rename": {"status_code": "task_id"}}, 422, "rename_collision", "Choose another"),
        ({"fixed": {"status_code": "closed"}}, 422, "invalid_policy", "does not fit"),
    ],
)
def test_a_bad_patch_names_its_fault_and_changes_nothing(gateway, body, status, code, says):
    before = gateway.get(f"/tools/{TOOL}"), gateway.get("/changes")
    response = gateway.api("PATCH", f"/tools/{TOOL}", body)
    assert (response.status_code, response.json()["code"]) == (status, code)
    assert response.headers["content-type"] == "application/problem+json"
    assert says in response.json()["detail"]
    assert (gateway.get(f"/tools/{TOOL}"), gateway.get("/changes")) == before


@pytest.mark.parametrize(
    "query", [{"status": "done"}, {"since": "yesterday"}, {"limit": 0}, {"cursor": "x"}, {"tools": "a"}, {"tool": "\0"}]
)
def test_a_bad_filter_is_refused_rather_than_ignored(gateway, query):
    for path in ("/traces", "/traces/export"):
        response = gateway.api("GET", path, **query)
        assert response.status_code == 422
        assert next(iter(query)) in response.json()["detail"]


def test_filters_paging_and_export_agree(gateway):
    token = gateway.new_token("mcp", "pager")
    ids = [id_of(gateway.call(("look", "act")[n % 10 == 0], {"n": n}, token=token)) for n in range(120)][::-1]
    assert [trace["id"] for trace in walk(gateway, "/traces", client="pager", limit=7)] == ids
    assert len(gateway.get("/traces", client="pager", tool="act", status="succeeded", since="1h")["items"]) == 12
    assert gateway.get("/traces", client="pager' OR '1'='1")["items"] == []
    assert gateway.get("/stats", client="pager")["by_tool"] == {"look": 108, "act": 12}

    start, end = (gateway.get(f"/traces/{ids[n]}")["started_at"] for n in (9, 4))
    between = gateway.get("/traces", since=start, until=end.replace("Z", " 00:00"))["items"]
    assert [trace["id"] for trace in between] == ids[5:10]

    lines = gateway.api("GET", "/traces/export", client="pager").text.splitlines()
    assert list(map(json.loads, lines)) == list(walk(gateway, "/traces", client="pager"))
    rows = list(csv.DictReader(io.StringIO(gateway.api("GET", "/traces/export", client="pager", format="csv").text)))
    assert [(row["id"], json.loads(row["arguments"])["n"]) for row in rows] == list(
        zip(ids, range(120)[::-1], strict=True)
    )
    assert [tool["name"] for tool in walk(gateway, "/tools", limit=5)] == gateway.tool_names()


def test_csv_cells_that_a_spreadsheet_would_run_stay_text(gateway):
    gateway.rpc("tools/call", {"name": "=SUM(A1)"}, headers={"Counterfoil-Subject": "@cmd"})
    row = next(csv.DictReader(io.StringIO(gateway.api("GET", "/traces/export", format="csv").text)))
    assert (row["tool"], row["subject"]) == ("'=SUM(A1)", "'@cmd")
    assert [csv_cell(text)[0] for text in ("+1", "-1", " =1", "\t1", "\uff1d1", "a=1")] == [*"'''''a"]


def test_receipts_verify_across_a_key_rotation(gateway):
    old = receipt_of(gateway.call("act", {"key": "old"}))
    kid = gateway.ok("POST", "/keys/rotate")["kid"]
    new = receipt_of(gateway.call("act", {"key": "new"}))
    assert all(verify_receipt(receipt, gateway.jwks) for receipt in (old, new))
    assert verify_receipt(new, {"keys": [key for key in gateway.jwks["keys"] if key["kid"] == kid]})
    assert [key["retired_at"] is None for key in gateway.get("/keys")["items"]] == [False, True]


def test_the_openapi_document_is_valid_and_describes_the_real_answers(gateway):
    document = gateway.http.get(f"{gateway.url}/admin/v1/openapi.json").json()
    validate(document)
    gateway.call("act")
    for path, item in document["paths"].items():
        content = item.get("get", {}).get("responses", {}).get("200", {}).get("content", {})
        if "{" not in path and "application/json" in content:
            schema = content["application/json"]["schema"] | {"components": document["components"]}
            jsonschema.validate(gateway.request("GET", path).raise_for_status().json(), schema)
    assert "require_receipt" in document["components"]["schemas"]["ToolView"]["properties"]
    assert "ETag" in document["components"]["schemas"]["ToolView"]["properties"]["revision"]["description"]


def test_the_openapi_document_describes_every_policy_field(gateway):
    document = gateway.get("/openapi.json")
    content = document["paths"]["/admin/v1/tools/{name}/preview"]["post"]["requestBody"]["content"]
    fields = content["application/json"]["schema"]["properties"]
    assert "require_receipt" in fields
    assert [name for name, schema in fields.items() if not schema.get("description")] == []
