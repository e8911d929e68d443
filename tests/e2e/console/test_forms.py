"""Every form of the console is safe to send twice: by a double click or a reload, and to any node."""

import asyncio
import html
import re
import secrets
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import pytest
from playwright.async_api import expect

from tests.support.browser import browser, tab  # noqa: F401
from tests.support.gateway import Gateway, bare, eventually, id_of, key, run
from tests.support.oauth import App, Visitor, fields_of

expect.set_options(timeout=20_000)


def new_name():
    return f"name-{secrets.token_hex(4)}"


def secret_in(response):
    found = re.search(r'id="secret">(.*?)<', response.text)
    return found and html.unescape(found[1])


def operations_on(gateway, target):
    return [change["operation"] for change in gateway.get("/changes", target=target)["items"]]


def sender(visitor, page, action=None, **fields):
    """Loads a page once, and returns what sends its form, to that gateway or another."""
    form = fields_of(visitor.get(page)) | fields

    def send(gateway=visitor.gateway):
        copy = Visitor(gateway)
        copy.cookies = dict(visitor.cookies)
        return copy.send("POST", action or page, {"Origin": copy.origin}, data=form)

    return send


def hold(gateway, count):
    """The ids of new calls that wait, as the page lists them."""
    gateway.patch("delete_task", require_approval=True)
    return [id_of(gateway.call("delete_task", {"task_id": f"T-{number}"})) for number in range(count)][::-1]


@pytest.fixture
def gateway(tasks):
    yield tasks
    for call in tasks.get("/calls", status="awaiting_approval")["items"]:
        tasks.ok("POST", f"/calls/{call['id']}/deny", {})


@pytest.fixture
async def page(browser, gateway):
    """Signed in, with no JavaScript, so that every click reaches the server."""
    async with tab(browser, java_script_enabled=False, viewport={"width": 1200, "height": 900}) as opened:
        await opened.goto(gateway.ok("POST", "/operators", {"name": new_name()})["link"])
        yield opened


async def click_twice(page, button, pause):
    """On one spot, whatever is there by then. With no pause it is a double click."""
    await button.click(trial=True)
    box = await button.bounding_box()
    spot = box["x"] + box["width"] / 2, box["y"] + box["height"] / 2
    if not pause:
        await page.mouse.dblclick(*spot, delay=20)
        return
    await page.mouse.click(*spot)
    await asyncio.sleep(pause)
    await page.mouse.click(*spot)


@pytest.mark.anyio
@pytest.mark.parametrize(("label", "pause"), [("Approve", 0), ("Approve", 0.5), ("Approve", 1.5), ("Deny", 0.5)])
async def test_two_clicks_make_one_decision_whose_message_names_the_call(gateway, page, label, pause):
    top, *others = hold(gateway, 3)
    await page.goto(f"{gateway.url}/console/approvals")
    await click_twice(page, page.get_by_role("button", name=label).first, pause)

    said = "Approved, and the call succeeded" if label == "Approve" else "Denied, and nothing was sent"
    await expect(page.get_by_role("status")).to_have_text(f'{said}: delete_task {{"task_id": "T-2"}} ({top}).')
    await page.reload()
    await expect(page.get_by_role("status")).to_contain_text(top)
    assert await page.locator("main button").count() == 0
    assert [call["id"] for call in gateway.get("/calls", status="awaiting_approval")["items"]] == others
    assert gateway.sent("delete_task") == ([{"task_id": "T-2"}] if label == "Approve" else [])


@pytest.mark.anyio
async def test_a_second_click_after_a_conflict_decides_nothing(gateway, page):
    top, other = hold(gateway, 2)
    await page.goto(f"{gateway.url}/console/approvals")
    gateway.ok("POST", f"/calls/{top}/deny", {"note": "Not this one."})
    await click_twice(page, page.get_by_role("button", name="Approve").first, 0.5)

    await expect(page.get_by_role("alert")).to_contain_text(f"delete_task ({top}) had already been decided")
    await expect(page.get_by_role("article")).to_contain_text("Not this one.")
    assert gateway.get(f"/traces/{other}")["status"] == "awaiting_approval"
    assert gateway.received() == []


@pytest.mark.anyio
async def test_a_second_click_while_the_call_runs_ends_at_its_outcome(gateway, page):
    gateway.patch("act", require_approval=True)
    gateway.call("act", {"wait_for": "go"})
    await page.goto(f"{gateway.url}/console/approvals")
    box = await page.get_by_role("button", name="Approve").bounding_box()
    await page.mouse.click(box["x"] + 5, box["y"] + 5)
    eventually(gateway.received)
    await page.mouse.click(box["x"] + 5, box["y"] + 5)

    await expect(page.get_by_role("status")).to_contain_text("Approved, and the call is still running")
    (gateway.folder / "go").touch()
    await expect(page.get_by_role("status")).to_contain_text("Approved, and the call succeeded")
    assert len(gateway.received()) == 1


@pytest.mark.anyio
@pytest.mark.parametrize(("kind", "pause"), [("clients", 0), ("tokens", 0), ("tokens", 0.5), ("operators", 0)])
async def test_two_clicks_on_create_and_a_reload_make_one_credential_and_show_it(gateway, page, kind, pause):
    name = new_name()
    await page.goto(f"{gateway.url}/console/access/{kind}")
    await page.get_by_label("Client" if kind == "tokens" else "Name", exact=True).fill(name)
    await page.get_by_role("checkbox", name="tools:read").check()
    await click_twice(page, page.get_by_role("button", name="Create"), pause)
    await expect(page.get_by_role("status")).to_contain_text(name)
    secret = await page.locator("#secret").inner_text()
    await page.reload()
    await expect(page.locator("#secret")).to_have_text(secret)

    if kind == "clients":
        assert gateway.grant((name, secret), scope="tools:read").status_code == 200
    elif kind == "tokens":
        assert gateway.api("GET", "/tools", token=secret).status_code == 200
        assert len(gateway.get("/tokens", client=name)["items"]) == 1
    else:
        assert Visitor(gateway).get(secret).status_code == 303
        assert operations_on(gateway, name).count("operator.link") == 1
    assert secret.rpartition("/")[2] not in gateway.stored() + gateway.log


@pytest.mark.anyio
async def test_a_double_click_on_save_or_a_switch_makes_one_change_and_says_so(gateway, page):
    before = gateway.get("/tools/look")["revision"]
    await page.goto(f"{gateway.url}/console/tools/look")
    await page.get_by_label("Require approval").check()
    await click_twice(page, page.get_by_role("button", name="Save"), 0)
    await expect(page.get_by_role("status")).to_contain_text("Saved.")
    assert gateway.get("/tools/look")["revision"] == before + 1

    await page.goto(f"{gateway.url}/console/tools")
    await click_twice(page, page.get_by_role("switch", name="get_task: enabled"), 0.2)
    await expect(page.get_by_role("status")).to_contain_text("Saved.")
    assert [tool["name"] for tool in gateway.get("/tools")["items"] if not tool["enabled"]] == ["get_task"]


@pytest.mark.anyio
async def test_a_double_click_on_consent_makes_one_grant(gateway, browser):
    callback = f"{gateway.url}/healthz"
    app = App(gateway, redirect_uris=[callback])
    async with tab(browser) as page:
        await page.goto(gateway.ok("POST", "/operators", {"name": new_name()})["link"])
        await page.goto(gateway.url + app.url(redirect_uri=callback))
        with gateway.database_locked():  # so that both clicks come before the answer
            await click_twice(page, page.get_by_role("button", name="Approve"), 0)
        await page.wait_for_url("**/healthz?code=*")
    assert gateway.sql("SELECT count(*) FROM grants WHERE client = ?", app.id) == [(1,)]


def test_an_old_form_never_brings_a_secret_back(gateway):
    admin, name = Visitor.operator(gateway), new_name()
    page = "/console/access/clients"
    create = sender(admin, page, name=name, scope="mcp")
    renew, renew_again = (sender(admin, page, intent="renew", target=name) for _ in range(2))
    shown = [secret_in(send()) for send in (create, renew, renew, renew_again)]
    assert shown[1] == shown[2]
    assert len(set(shown)) == 3

    for send in (create, renew):
        assert (secret_in(send()), "was sent before, so nothing more was made" in send().text) == (None, True)
    assert [gateway.grant((name, secret)).status_code for secret in shown] == [401, 401, 401, 200]


def test_a_used_link_is_not_made_again_and_a_secret_is_shown_only_briefly(gateway):
    admin = Visitor.operator(gateway)
    new_link = sender(admin, "/console/access/operators", intent="renew", target=admin.name)
    link = secret_in(new_link())
    assert Visitor(gateway).get(link).status_code == 303
    assert secret_in(new_link()) is None
    assert Visitor(gateway).get(link).status_code == 403

    name = new_name()
    create = sender(admin, "/console/access/tokens", client=name, scope="mcp")
    assert secret_in(create())
    [(in_a_while,)] = gateway.sql("SELECT max(expires_at) FROM sessions")
    gateway.sql("UPDATE throttles SET expires_at = ? WHERE key LIKE 'form:%'", in_a_while)
    assert "Its secret is no longer shown." in create().text
    assert len(gateway.get("/tokens", client=name)["items"]) == 1


def test_the_same_values_from_another_page_or_person_make_another_token(gateway):
    one, other, name = Visitor.operator(gateway), Visitor.operator(gateway), new_name()
    page = "/console/access/tokens"
    made = [sender(one, page, client=name, scope="mcp")() for _ in range(2)]
    made += [sender(visitor, page, scope="mcp", page_id="alike")() for visitor in (one, other)]
    assert len({secret_in(response) for response in made} - {None}) == 4


def test_a_form_that_failed_fails_again_and_works_once_the_cause_is_gone(gateway):
    admin = Visitor.operator(gateway)
    stale = sender(admin, "/console/tools", "/console/tools/act/switch", field="enabled", revision="0")
    assert [stale().status_code for _ in range(2)] == [409, 409]

    reload, config = sender(admin, "/console", "/console/reload"), gateway.config.read_text()
    before = len(operations_on(gateway, "config"))
    gateway.config.write_text("not a config")
    assert reload().is_client_error
    gateway.config.write_text(config)
    assert [reload().status_code for _ in range(2)] == [303, 303]
    assert len(operations_on(gateway, "config")) == before + 1


def test_a_decision_that_was_not_made_keeps_its_note(gateway):
    call = id_of(gateway.call("act", {"rpc_error": -32603}))
    admin = Visitor.operator(gateway)
    path = f"/console/approvals/{call}"
    too_long = sender(admin, "/console/approvals", path, decision="failed", note="n" * 2001)()
    assert (too_long.status_code, f'value="{"n" * 2001}"' in too_long.text) == (422, True)

    settle = sender(admin, "/console/approvals", path, decision="failed", note="It is not in the bank.")
    assert [settle().headers["location"] for _ in range(2)] == [path, path]
    assert "Settled as failed: <code>act" in admin.get(path).text
    assert sender(admin, "/console/approvals", path, decision="failed", note="Another note.")().status_code == 409


def test_signing_in_and_out_twice_works(gateway):
    gateway.cli("operator", "create", "twice", "--password-stdin", stdin="a long enough password\n")
    visitor = Visitor(gateway)
    form = visitor.get("/console/signin?next=/console/runs")
    for _ in range(2):
        assert (
            visitor.submit(form, name="twice", password="a long enough password").headers["location"] == "/console/runs"
        )
    assert operations_on(gateway, "twice").count("operator.sign_in") == 1
    form = visitor.get("/console")
    assert [visitor.submit(form).headers["location"] for _ in range(2)] == ["/console/signin"] * 2


def test_a_waiting_call_shows_the_identical_calls_that_were_decided(gateway):
    def ask(task_id, **how):
        return id_of(gateway.call("delete_task", {"task_id": task_id}, meta=key(new_name()), **how))

    gateway.patch("delete_task", require_approval=True)
    approved = ask("T-1")
    gateway.ok("POST", f"/calls/{approved}/approve", {"note": "The <b>owner</b> agreed."})
    denied = ask("T-1")
    gateway.ok("POST", f"/calls/{denied}/deny", {})
    again, other_task, other_client = ask("T-1"), ask("T-2"), ask("T-1", token=gateway.new_token("mcp"))

    listed = {call["id"]: call["decided_before"] for call in gateway.get("/calls")["items"]}
    assert [(each["id"], each["status"]) for each in listed[again]] == [(denied, "denied"), (approved, "succeeded")]
    assert listed[other_task] == listed[other_client] == []
    assert gateway.get(f"/calls/{again}")["decided_before"] == listed[again]
    [decision] = listed[again][1]["decisions"]
    time = decision["time"][:19].replace("T", " ")

    admin = Visitor.operator(gateway)
    for path in ("/console/approvals", f"/console/traces/{again}"):
        text = " ".join(html.unescape(re.sub(r"<[^>]*>", "", admin.get(path).text)).split())
        assert text.count("An identical call was decided before") == 1
        assert f"Approved by local at {time} UTC: The <b>owner</b> agreed. ✓ succeeded It was sent" in text
    printed = gateway.cli("calls", "list").stdout
    note = 'with the note "The <b>owner</b> agreed."'
    assert f"{approved}: approved by local at {time} UTC, {note}. Its status: succeeded." in printed


def test_an_approver_cannot_read_calls_that_needed_no_decision(gateway):
    call = id_of(gateway.call("act"))
    assert gateway.api("GET", f"/calls/{call}", token=gateway.new_token("calls:decide")).status_code == 404


def test_forms_sent_to_two_nodes_at_once_take_effect_once(postgres, tmp_path_factory):
    url, keys, folder = postgres.new_database(), run("keys", "generate").stdout, tmp_path_factory.mktemp("source")
    config = bare("bare", "--tasks", extra=f"cwd = '{folder}'")
    with ExitStack() as stack, ThreadPoolExecutor(4) as pool:
        nodes = [Gateway(tmp_path_factory.mktemp("node"), config, database_url=url) for _ in range(2)]
        for node in nodes:
            stack.enter_context(closing(node))
            node.env["COUNTERFOIL_KEYS"], node.source_folder = keys, folder
            node.token = "unused"
        first, second = pool.map(Gateway.start, nodes)
        first.token = first.new_token("mcp")
        admin, there = Visitor.operator(first), Visitor(second)
        there.cookies = admin.cookies

        def everywhere(*where, **fields):
            return list(pool.map(sender(admin, *where, **fields), nodes * 2))

        [token] = {secret_in(each) for each in everywhere("/console/access/tokens", client="one", scope="tools:read")}
        assert second.api("GET", "/tools", token=token).status_code == 200
        assert len(first.get("/tokens", client="one")["items"]) == 1

        saved = everywhere("/console/tools/delete_task", "/console/tools/delete_task/switch", field="pin", to="on")
        assert [each.status_code for each in saved] == [303] * 4
        assert operations_on(first, "delete_task").count("tool.update") == 1

        [call] = hold(first, 1)
        assert 'name="require_approval" checked' in there.get("/console/tools/delete_task").text
        decided = everywhere("/console/approvals", f"/console/approvals/{call}", decision="approve")
        assert [each.status_code for each in decided] == [303] * 4
        assert first.sent("delete_task") == [{"task_id": "T-0"}]
