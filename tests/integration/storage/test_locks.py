"""On PostgreSQL, one client's everyday writes wait for no other client's."""

import time
from contextlib import closing

import psycopg
import pytest

from counterfoil.storage.drivers.postgresql import _begin_writing

from tests.support.chat import Chat, chat_config
from tests.support.model import ScriptedModel, call, calls, says

pytestmark = pytest.mark.slow


def test_chat_turns_runs_and_tokens_go_on_while_another_clients_write_is_stuck(serve, postgres):
    url = postgres.new_database()
    with closing(ScriptedModel()) as model:
        gateway = serve(chat_config(model), database_url=url)
        gateway.client_id = "agent"
        chat = Chat(gateway, model)
        credentials = gateway.new_client("script", "mcp")
        time.sleep(2)  # Retention runs just after a start, and does lock everything.
        with psycopg.connect(url, autocommit=True) as stuck:
            stuck.execute(_begin_writing(None, ["calls other ", "runs other"], no_timeout=True))
            model.will(calls(call("delete_task", task_id="T-1")), says("I deleted task T-1."))
            assert chat.ask("Delete task T-1.", key="once").verdict[0] == "verified"
            assert gateway.finish(gateway.open_run(task="List my tasks."), "You have none.")["status"] == "no_action"
            assert gateway.grant(credentials).status_code == 200
