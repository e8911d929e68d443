"""`counterfoil init`, and how unguarded tools are shown."""

import json
import stat
import sys
import tomllib
from contextlib import chdir, closing

import pytest

from counterfoil.example.api import DOCUMENT

from tests.support.gateway import SUPPORT, eventually, free_port
from tests.support.in_process import run
from tests.support.rest import RestApi

SCHEMES = {"components": {"securitySchemes": {"key": {"type": "apiKey", "in": "header", "name": "X-Key"}}}}


@pytest.fixture
def folder(tmp_path):
    with chdir(tmp_path):
        yield tmp_path


@pytest.fixture
def api():
    with closing(RestApi()) as api:
        api.fixed["/openapi.json"] = (200, DOCUMENT | SCHEMES)
        yield api


def written(path="counterfoil.toml"):
    with open(path, "rb") as file:  # noqa: PTH123
        return tomllib.load(file)


def test_it_writes_a_config_says_what_is_guarded_and_calls_nothing(folder, api):
    done = run("init", f"{api.url}/openapi.json")
    assert written()["sources"] == {"tasks": {"openapi": f"{api.url}/openapi.json", "base_url": api.url}}
    assert (list(written()["tools"]["delete_task"]), api.requests) == (["grounded", "confirm", "preview"], [])
    for said in ("is read back: delete_task.", "Set TASKS_TOKEN", "run:\n  counterfoil serve\n"):
        assert said in done.stdout

    before = (folder / "counterfoil.toml").read_text()
    again = run("init", f"{api.url}/openapi.json")
    assert (again.returncode, "exists already" in again.stderr, (folder / "counterfoil.toml").read_text()) == (
        1,
        True,
        before,
    )


def test_a_credential_comes_from_its_variable_or_an_option(folder, api):
    run("init", f"{api.url}/openapi.json", env={"TASKS_TOKEN": "a-long-secret"})
    assert written()["sources"]["tasks"]["headers"] == {"X-Key": "${TASKS_TOKEN}"}
    done = run(
        "init", f"{api.url}/openapi.json", "--header", "Authorization: Bearer a-long-secret", "--output", "b.toml"
    )
    assert (stat.S_IMODE((folder / "b.toml").stat().st_mode), "a-long-secret" in done.stdout) == (0o600, False)


def test_it_finds_the_files_in_this_folder_and_copies_no_secret(folder):
    server = {
        "command": sys.executable,
        "args": [str(SUPPORT / "bare_source.py"), "bare", "--tasks"],
        "env": {"API_KEY": "a-long-secret"},
    }
    servers = json.dumps({"mcpServers": {"bare": server, "missing": {"command": "no-such-program"}}})
    for name in (".mcp.json", ".cursor/mcp.json"):
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text("\ufeff" + servers)
    (folder / "openapi.json").write_text(json.dumps(DOCUMENT))
    done = run("init")
    assert (written()["import"], written()["sources"]) == ([".mcp.json"], {"tasks": {"openapi": "openapi.json"}})
    assert written()["tools"]["bare_delete_task"]["preview"]["tool"] == "bare_get_task"
    for said in (".cursor/mcp.json is left out", "missing: it did not start", "Set base_url"):
        assert said in done.stdout
    assert not (folder / "bare.log").exists()


def test_an_address_that_is_no_document_is_an_mcp_server(folder, serve):
    inner = serve('[sources.tracker]\npython = "counterfoil.example.tracker"\n')
    done = run("init", f"{inner.url}/mcp", "--header", "Authorization: Bearer ${INNER}", env={"INNER": inner.token})
    assert done.returncode == 0, done.stderr
    assert written()["sources"] == {"api": {"url": f"{inner.url}/mcp", "headers": {"Authorization": "Bearer ${INNER}"}}}
    assert written()["tools"]["delete_task"]["grounded"] == ["task_id"]


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ([], "No source was found here"),
        (["missing.json"], "missing.json"),
        (["other.json"], "neither an OpenAPI document nor"),
        (["broken.yaml"], "line 2 is not valid YAML"),
        (["{api}/missing/openapi.json"], "answered HTTP 404"),
        (["{nobody}/mcp"], "did not start"),
        (["{api}/openapi.json", "--header", "oops"], "Name: value"),
        (["{api}/openapi.json", "--output", "no/folder.toml"], "does not exist"),
    ],
)
def test_bad_input_is_named_and_nothing_is_written(folder, api, words, cause):
    (folder / "other.json").write_text('{"name": "a package"}')
    (folder / "broken.yaml").write_text("openapi: 3.0.0\n  paths: [")
    api.will((404, {}))
    done = run("init", *(word.format(api=api.url, nobody=f"http://127.0.0.1:{free_port()}") for word in words))
    assert (done.returncode != 0, cause in done.stderr, list(folder.glob("*.toml"))) == (True, True, []), done.stderr


def test_an_unguarded_delete_is_shown_until_its_draft_is_applied(serve, api):
    gateway = serve(f'[sources.tasks]\nopenapi = "{api.url}/openapi.json"\n')
    eventually(lambda: "destructive tools are unguarded: delete_task." in gateway.log)
    assert [line.split()[0] for line in gateway.cli("tools", "list").stdout.splitlines() if "unguarded" in line] == [
        "delete_task"
    ]

    draft = gateway.get("/tools/delete_task/draft")["policy"]
    assert tomllib.loads(json.loads(gateway.cli("doctor", "--json").stdout)["suggested"])["tools"] == {
        "delete_task": draft
    }
    assert not gateway.patch("delete_task", **draft)["unguarded"]
