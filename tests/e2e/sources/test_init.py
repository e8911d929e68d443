"""`init` and then `serve`, on real servers. What happened is judged by each server's own state."""

import json
import shutil
from contextlib import closing

import pytest

from counterfoil import verify_receipt
from counterfoil.util import toml

from tests.support.browser import browser, page  # noqa: F401 (fixtures)
from tests.support.gateway import ROOT, code_of, receipt_of, run, text_of
from tests.support.gitea import Gitea, needs_gitea
from tests.support.people import Person, link_in

NODE_SERVERS = ROOT / "tests/node/node_modules/@modelcontextprotocol"


def init(folder, *words, **variables):
    done = run("init", *words, cwd=folder, env=variables)
    assert done.returncode == 0, done.stderr
    return done.stdout


@needs_gitea
def test_gitea_is_guarded_from_its_own_document(serve, tmp_path):
    (tmp_path / "gitea").mkdir()
    with closing(Gitea(tmp_path / "gitea")) as gitea:
        token = gitea.new_user("ann")
        report = init(tmp_path, f"{gitea.url}/swagger.v1.json", GITEA_TOKEN=token)
        assert "cannot serve" not in report
        assert token not in report + (tmp_path / "counterfoil.toml").read_text()
        gateway = serve(None, "--config", tmp_path / "counterfoil.toml", env={"GITEA_TOKEN": token})
        assert [tool["name"] for tool in gateway.get("/tools", troubled="true")["items"]] == []

        gitea.request(token, "POST", "/user/repos", {"name": "my.shop"}).raise_for_status()
        for title in ("Keep", "Old"):
            gitea.request(token, "POST", "/repos/ann/my.shop/issues", {"title": title}).raise_for_status()
        repo = {"owner": "ann", "repo": "my.shop"}
        assert code_of(gateway.call("issueDelete", repo | {"index": 2})) == "ungrounded_argument"
        assert code_of(gateway.call("repoDelete", repo)) == "ungrounded_argument"

        assert "Old" in text_of(gateway.call("issueListIssues", repo | {"q": ""}))
        assert code_of(gateway.call("issueDelete", repo | {"index": 77})) == "ungrounded_argument"
        deleted = gateway.call("issueDelete", repo | {"index": 2})
        assert verify_receipt(receipt_of(deleted), gateway.jwks)["confirmed"]
        assert [each["title"] for each in gitea.request(token, "GET", "/repos/ann/my.shop/issues").json()] == ["Keep"]

        assert verify_receipt(receipt_of(gateway.call("repoDelete", repo)), gateway.jwks)["confirmed"]
        assert gitea.request(token, "GET", "/repos/ann/my.shop").status_code == 404


@needs_gitea
@pytest.mark.anyio
async def test_two_people_act_as_their_own_gitea_users(serve, tmp_path, page):  # noqa: F811
    """Ann pastes a key. Bob signs in at Gitea, in a browser."""
    (tmp_path / "gitea").mkdir()
    with closing(Gitea(tmp_path / "gitea")) as gitea:
        tokens = {name: gitea.new_user(name) for name in ("ann", "bob")}
        init(tmp_path, f"{gitea.url}/swagger.v1.json", "--per-user")
        config = tmp_path / "counterfoil.toml"
        gateway = serve(None, "--config", config)
        ann = Person(gateway).paste("gitea", tokens["ann"])
        assert ann.call("userGetCurrent")["structuredContent"]["login"] == "ann"

        callback = f"{gateway.url}/console/accounts/callback/gitea"
        wanted = {"name": "Counterfoil", "redirect_uris": [callback], "confidential_client": True}
        app = gitea.request(tokens["ann"], "POST", "/user/applications/oauth2", wanted).json()
        oauth = {name: app[name] for name in ("client_id", "client_secret")} | {
            "authorization_url": f"{gitea.url}/login/oauth/authorize",
            "token_url": f"{gitea.url}/login/oauth/access_token",
        }
        config.write_text(
            config.read_text().replace("per_user = true", f"per_user = true\n{toml.line('oauth', oauth)}")
        )
        gateway.ok("POST", "/sources/reload")

        bob = Person(gateway)
        await page.goto(link_in(bob.call("userGetCurrent")))
        await page.goto(gateway.ok("POST", f"/operators/{bob.name}/link")["link"])
        await page.get_by_role("button", name="Sign in at gitea").click()
        await page.fill("#user_name", "bob")
        await page.fill("#password", "a-long-password")
        await page.press("#password", "Enter")
        await page.click("#authorize-app")
        await page.get_by_text("Connected by signing in").wait_for()

        for person, login in ((ann, "ann"), (bob, "bob")):
            made = person.call("createCurrentUserRepo", {"name": "notes"})
            assert verify_receipt(receipt_of(made), gateway.jwks)["account"] == person.name
            assert gitea.request(tokens[login], "GET", f"/repos/{login}/notes").status_code == 200


@pytest.mark.skipif(not shutil.which("node") or not NODE_SERVERS.exists(), reason="needs Node")
def test_the_memory_and_filesystem_servers_pass_honest_calls_and_refuse_made_up_ones(serve, tmp_path):
    files = tmp_path / "files"
    (files / "old").mkdir(parents=True)
    for name in ("my notes.txt", "old/b.txt", "old/c.txt", "old/unseen.txt"):
        (files / name).write_text("Hello.")
    graph = tmp_path / "graph.jsonl"
    graph.write_text(
        json.dumps({"type": "entity", "name": "Carol Diaz", "entityType": "person", "observations": ["x"]})
    )
    servers = {
        "memory": {"args": [f"{NODE_SERVERS}/server-memory/dist/index.js"], "env": {"MEMORY_FILE_PATH": str(graph)}},
        "files": {"args": [f"{NODE_SERVERS}/server-filesystem/dist/index.js", str(files)]},
    }
    (tmp_path / ".mcp.json").write_text(
        json.dumps({"mcpServers": {k: v | {"command": "node"} for k, v in servers.items()}})
    )
    assert "unguarded, so consider approval: write_file" in init(tmp_path)
    gateway = serve(None, "--config", tmp_path / "counterfoil.toml")

    def move(name):
        return code_of(gateway.call("move_file", {"source": f"{files}/{name}", "destination": f"{files}/{name}.moved"}))

    gateway.call("search_nodes", {"query": "Carol"})
    assert code_of(gateway.call("delete_entities", {"entityNames": ["Carol Smith"]})) == "ungrounded_argument"
    assert verify_receipt(receipt_of(gateway.call("delete_entities", {"entityNames": ["Carol Diaz"]})), gateway.jwks)
    assert "Carol" not in graph.read_text()

    gateway.call("list_directory_with_sizes", {"path": str(files)})
    gateway.call("read_text_file", {"path": f"{files}/old/b.txt"})
    gateway.call("read_text_file", {"path": f"{files}/made-up.txt"})
    assert [move(name) for name in ("my notes.txt", "old/b.txt")] == [None, None]
    assert [move(name) for name in ("made-up.txt", "old/c.txt")] == ["ungrounded_argument"] * 2
    gateway.call("directory_tree", {"path": f"{files}/"})
    assert (move("old/c.txt"), move("old/b.txt.moved")) == (None, None)
    assert len(list(files.rglob("*.moved"))) == 3
