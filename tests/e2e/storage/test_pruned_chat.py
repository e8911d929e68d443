"""A chat turn outlasts a short `keep_actions` for as long as its key must hold."""

from contextlib import closing, suppress

import openai

from counterfoil.home import Home

from tests.support.chat import Chat, chat_config
from tests.support.model import ScriptedModel, call, calls
from tests.support.pruning import audited, prune_home


def test_a_turn_with_a_key_is_kept_for_30_days_and_then_dropped(serve):
    with closing(ScriptedModel()) as model:
        gateway = serve(chat_config(model))
        home = Home(gateway.home, gateway.database_url)
        gateway.client_id = "app"
        chat = Chat(gateway, model)
        model.will(calls(call("get_task", task_id="T-1"), call("delete_task", task_id="T-1")), "Deleted.")
        chat.ask("Delete T-1.", key="k")
        gateway.stop()

        prune_home(home, 29)
        gateway.start()
        with suppress(openai.ConflictError):  # Its checkpoint has expired.
            chat.ask("Delete T-1.", key="k")
        assert (len(model.requests), len(gateway.sent("delete_task"))) == (2, 1)
        gateway.stop()

    prune_home(home, 31)
    for table in ("calls", "bodies", "runs", "run_calls", "turns"):
        assert gateway.sql(f"SELECT count(*) FROM {table}") == [(0,)]
    assert audited(home).waiting == 0
