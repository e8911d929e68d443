import json
import threading
from contextlib import closing
from datetime import timedelta

import openai
import pytest

from counterfoil.config.model import Config
from counterfoil.errors import Problem
from counterfoil.notices.messages import write_message
from counterfoil.notices.notifier import next_try
from counterfoil.util import clock

from tests.support.chat import Chat, chat_config, user
from tests.support.gateway import bare, code_of, eventually, id_of
from tests.support.model import ScriptedModel, says
from tests.support.notices import SECRET, Receiver
from tests.support.oauth import settings

HELD = """
[tools.act]
rules = [{ when = "has(arguments.amount)", then = "approve", reason = "It is large." }]
"""
DOWN = '[sources.gone]\ncommand = "no-such-program"\n'


@pytest.fixture
def receiver():
    with closing(Receiver()) as receiver:
        yield receiver


def all_sent(gateway):
    return not gateway.sql("SELECT id FROM notices WHERE due_at IS NOT NULL")


def test_a_held_call_and_an_unknown_one_are_told_with_none_of_their_values(serve, receiver):
    gateway = serve(bare() + HELD + receiver.config())
    gateway.call("act", {"n": 1})
    held = gateway.call("act", {"amount": 987654, "password": "hunter2-long"})
    (pending,) = receiver.notices(1)
    link = f"{gateway.url}/console/approvals/{id_of(held)}"
    assert (pending["type"], pending["data"]["call_id"], pending["data"]["link"]) == (
        "approval_pending",
        id_of(held),
        link,
    )
    assert pending["text"] == f"agent wants to call act, which waits for approval. It is large.\n{link}"
    assert "hunter2" not in json.dumps(pending)
    assert "987654" not in json.dumps(pending)

    gateway.call("act", {"amount": 987654, "password": "hunter2-long"})  # It is the same request.
    lost = gateway.call("act", {"rpc_error": -32603})
    assert [(each["type"], each["data"]["call_id"]) for each in receiver.notices(2)[1:]] == [
        ("outcome_unknown", id_of(lost))
    ]


def test_a_failing_receiver_is_retried_and_holds_up_nothing_else(serve, receiver):
    release = threading.Event()
    with closing(Receiver()) as healthy:
        gateway = serve(bare() + HELD + receiver.config() + healthy.config())
        receiver.will(lambda _: release.wait(30) and (302, {}, {"Location": healthy.url}), (200, {}))
        assert code_of(gateway.call("act", {"amount": 1})) == "approval_pending"
        assert len(healthy.notices(1)) == 1
        release.set()
        receiver.notices(2)
        eventually(lambda: all_sent(gateway))
        assert receiver.ids == healthy.ids * 2
    assert "HTTP 302" in gateway.log
    assert "path-that-is-secret" not in gateway.log + gateway.stored()
    assert SECRET not in gateway.stored()


def test_gone_ends_the_tries_and_a_corrected_url_gets_what_waits(serve, receiver):
    gateway = serve(bare() + HELD + receiver.config())
    receiver.will((410, {}), *[(404, {})] * 9)
    gateway.call("act", {"amount": 1})
    eventually(lambda: receiver.received and all_sent(gateway))
    waiting = gateway.call("act", {"amount": 2})
    receiver.notices(2)
    with closing(Receiver()) as corrected:
        gateway.config.write_text(bare() + HELD + corrected.config())
        gateway.ok("POST", "/sources/reload")
        assert [each["data"]["call_id"] for each in corrected.notices(1)] == [id_of(waiting)]


def test_the_other_events_are_told_only_if_asked_for(serve, receiver):
    with closing(ScriptedModel()) as model:
        events = receiver.config("answer_withheld", "source_down", "definition_changed")
        gateway = serve(DOWN + HELD + events + chat_config(model, {"retries": 0}))
        assert receiver.notices(1)[0]["data"]["source"] == "gone"
        gateway.call("act", {"amount": 1})

        gateway.offer([{"name": "extra", "inputSchema": {"type": "object"}}])
        eventually(lambda: "extra" in gateway.tool_names())
        gateway.offer([{"name": "extra", "description": "New.", "inputSchema": {"type": "object"}}])
        assert receiver.notices(2)[1]["data"]["tools"] == ["extra"]

        gateway.client_id = "agent"
        model.will(says("I have deleted task T-1."))
        with pytest.raises(openai.UnprocessableEntityError):
            Chat(gateway, model).ask([user("Delete task T-1.")])
        (run,) = gateway.get("/runs")["items"]
        assert receiver.notices(3)[2]["data"]["link"] == f"{gateway.url}/console/runs/{run['id']}"

    gateway.restart()  # The source is down again, which has just been told.
    with settings(gateway, ""):
        eventually(lambda: all_sent(gateway))
    assert [each["type"] for each in receiver.notices(3)] == ["source_down", "definition_changed", "answer_withheld"]


def test_doctor_sends_only_a_test_notice_and_only_when_asked(serve, receiver):
    gateway = serve(bare())
    apprise = f'[[notify]]\nurl = "json://127.0.0.1:{receiver.server_port}/chat"\n'
    gateway.config.write_text(DOWN + receiver.config("source_down") + apprise)
    gateway.cli("doctor", "--config", gateway.config)
    assert receiver.received == []

    receiver.will((500, {}))
    report = gateway.cli("doctor", "--config", gateway.config, "--notify").stdout
    assert "not delivered: it answered HTTP 500" in report
    assert "It took a test notice." in report
    assert json.loads(receiver.received[1].body)["message"].startswith("This is a test")


def test_a_name_cannot_mention_or_link_in_a_chat_message():
    name = "idp:<!channel> @everyone [pay](https://evil.example)\n*now*"
    message = write_message("n", "answer_withheld", "run_1", {"client": name}, clock.now(), "https://gateway")
    sentence, link = message.text.split("\n")
    assert (set(sentence) & set("<>@[]()*/"), link) == (set(), "https://gateway/console/runs/run_1")
    assert message.payload["data"]["client"] == name


def test_the_delay_doubles_up_to_an_hour_and_ends_after_three_days():
    now = clock.now()
    assert [(next_try(now, attempts, now) - now).total_seconds() for attempts in (1, 2, 5, 99)] == [1, 2, 16, 3600]
    assert next_try(now - timedelta(days=3, seconds=1), 80, now) is None


@pytest.mark.parametrize(
    ("notify", "cause"),
    [
        ({"url": "https://a.example"}, "double brackets"),
        ([{"url": "hooks.example.com"}], "whole url"),
        ([{"url": "https://a.example", "secret": "whsec_a"}], "base64"),
        ([{"url": "https://a.example", "on": ["approval"]}], "approval_pending"),
        ([{"url": "slack://too-short"}], "Apprise cannot read this slack://"),
    ],
)
def test_a_faulty_receiver_is_named(notify, cause):
    with pytest.raises(Problem, match=cause):
        Config.parse({"notify": notify}, "invalid_config")
