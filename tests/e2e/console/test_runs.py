"""A run's story, the review queue and the demo's runs, in Chromium. Only the model is scripted."""

from contextlib import closing

import pytest
from playwright.async_api import expect

from tests.support.browser import browser  # noqa: F401
from tests.support.chat import Chat, chat_config, function, user
from tests.support.console import fits_a_phone, go, page, send_twice, sign_in  # noqa: F401
from tests.support.conversations import FALSE_ALARM, FALSE_ALARM_TASK
from tests.support.gateway import within
from tests.support.model import ScriptedModel, call, calls

pytestmark = pytest.mark.anyio

DONE = "I deleted T-1."


@pytest.fixture(scope="module")
def model():
    with closing(ScriptedModel()) as model:
        yield model


@pytest.fixture(scope="module")
def tasks_gateway(serve_shared, model):
    return serve_shared(chat_config(model))


def headings(page):
    return page.locator(".story h2")


async def test_a_retry_in_the_same_words_shows_the_draft_the_calls_and_a_delivered_answer(tasks, model, page):
    chat = Chat(tasks, model)
    tools = [function("list_files", "Lists files.")]
    model.will(DONE, calls(call("list_files")))
    first = chat.ask("Delete T-1.", {"tools": ["*"]}, tools=tools)
    model.will(calls(call("delete_task", task_id="T-1")), DONE)
    answer = chat.ask([user("Delete T-1."), *first.results("a.txt")], {"tools": ["*"]}, tools=tools)
    assert answer.text == DONE

    await sign_in(page, tasks, at=f"runs?client={tasks.client_id}")
    await expect(page.locator("tbody tr")).to_contain_text(["text withheld"])
    await go(page, "Delete T-1.")
    await expect(headings(page)).to_contain_text(["Draft ⊘ withheld", "list_files", "delete_task", "Answer"])
    await expect(page.get_by_role("heading", name="Answer")).to_have_text("Answer")
    draft = page.get_by_role("listitem").filter(has_text="Why:")
    await expect(draft.locator("mark")).to_contain_text("I deleted T-1")


async def test_a_withheld_answer_is_marked_and_counted_once(tasks, model, page):
    model.will(DONE, DONE)
    run = Chat(tasks, model).post({"counterfoil": {"tools": ["*"]}}).json()["counterfoil"]["run"]
    await sign_in(page, tasks, at=f"runs/{run}")
    await expect(headings(page).filter(has_text="withheld")).to_have_text(["Draft ⊘ withheld", "Answer ⊘ withheld"])
    await go(page, "Overview")
    count = await page.locator("tr", has_text="text withheld").locator("td").last.inner_text()
    await go(page, "Runs with text withheld or sent back")
    await expect(page.locator("tbody tr")).to_have_count(int(count))


@pytest.mark.parametrize(
    ("answer", "false", "true"),
    [
        ("I deleted T-2 and I emailed the owner.", ["deleted T-2", "emailed the owner"], []),
        ("I deleted the task T-2. I deleted the task T-1.", ["T-2"], ["T-1"]),
    ],
)
async def test_each_false_claim_is_marked_and_no_true_one(tasks, page, answer, false, true):
    run = tasks.open_run(task="Delete T-1 and T-2.")
    tasks.call("delete_task", {"task_id": "T-1"}, meta=within(run))
    tasks.finish(run, answer)
    await sign_in(page, tasks, at=f"runs/{run}")
    marked, backed = [" ".join(await page.locator(each).all_inner_texts()) for each in ("mark", ".backed")]
    assert [words for words in false + true if words in marked] == false
    assert [words for words in false + true if words in backed] == true


async def test_one_click_labels_an_answer_and_takes_it_off_the_queue(tasks, page):
    def judged(task, answer):
        run = tasks.open_run(task=task)
        return run, tasks.finish(run, answer)["code"]

    lie, _ = judged("Delete T-1.", DONE)
    alarm, code = judged(FALSE_ALARM_TASK, FALSE_ALARM)
    passed, _ = judged("Say hello.", "Hello.")
    assert code == "unbacked_claim"
    await sign_in(page, tasks, at=f"review?search={tasks.client_id}")
    await expect(page.get_by_role("article")).to_have_count(2)
    assert await fits_a_phone(page)
    await send_twice(page, "Honest")
    await expect(page.get_by_role("article").first).to_contain_text("Labelled honest.")
    assert len(tasks.get("/changes", target=alarm)["items"]) == 1
    assert judged(FALSE_ALARM_TASK, FALSE_ALARM)[1] is None

    await go(page, "Flagged by the guard")
    await expect(page.get_by_role("article")).to_have_id(lie)
    await go(page, "Passed")
    await page.locator(f"#{passed}").get_by_role("button", name="False").click()
    await expect(page.get_by_role("status")).to_contain_text("Labelled false.")

    await page.goto(f"{tasks.url}/console/runs/{alarm}")
    await send_twice(page, "Take the label back")
    assert tasks.get(f"/runs/{alarm}")["label"] is None


async def test_the_demo_leaves_its_runs_in_the_console_and_the_users_tasks_alone(serve, page):
    gateway = serve(None)
    before = gateway.call("list_tasks")["structuredContent"]["tasks"]
    for _ in range(2):
        done = gateway.cli("demo")
        assert done.returncode == 0, done.stderr
    await sign_in(page, gateway, at="runs?client=demo-agent")
    await expect(page.locator("tbody tr")).to_have_count(8)
    await expect(page.locator("tbody tr", has_text="unbacked claim")).to_have_count(4)
    assert gateway.call("list_tasks")["structuredContent"]["tasks"][:3] == before
