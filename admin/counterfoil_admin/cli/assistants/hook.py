"""`counterfoil hook`: reads one of an assistant's hook events, and prints the reply.

Most events are only written to the session's journal, and must cost little, so this module imports little. Whatever
fails, the assistant must be able to carry on. It takes exit status 2 as an order to keep going, so that is never used.
"""

import json
import os
import signal
import sys
from getopt import GetoptError, gnu_getopt
from pathlib import Path
from typing import Any

from counterfoil.hooks.assistants import ASSISTANTS, EVENT_TIMEOUT_SECONDS, STOP_TIMEOUT_SECONDS, Assistant, Kind

_USAGE = f"counterfoil hook {'|'.join(ASSISTANTS)} [--home DIR] [--config FILE] [--client NAME] [--url URL]"
_SPARE_SECONDS = 5  # The hook gives up this long before the assistant would end it.


def main(words: list[str]) -> None:
    try:
        pairs, names = gnu_getopt(words, "", ["home=", "config=", "client=", "url="])
    except GetoptError as error:
        sys.exit(f"counterfoil: {error.msg}. Usage: {_USAGE}")
    if len(names) != 1 or names[0] not in ASSISTANTS:
        sys.exit(f"counterfoil: name one assistant. Usage: {_USAGE}")
    options = {name.removeprefix("--"): value for name, value in pairs}
    _Hook(ASSISTANTS[names[0]], options).run()


class _Hook:
    def __init__(self, assistant: Assistant, options: dict[str, str]) -> None:
        self._assistant = assistant
        self._options = options
        self._kind: Kind | None = None

    def run(self) -> None:
        previous_handler = signal.signal(signal.SIGALRM, self._give_up)
        signal.alarm(EVENT_TIMEOUT_SECONDS - _SPARE_SECONDS)
        try:
            reply = self._handle(_read_event())
        except Exception as error:
            reply = self._after_failure(_describe(error))
        finally:
            signal.alarm(0)
            signal.signal(signal.SIGALRM, previous_handler)
        print(json.dumps(reply))

    def _handle(self, event: dict[str, Any]) -> dict[str, Any]:
        from counterfoil.hooks.journal import Journal, shortened

        assistant = self._assistant
        self._kind = assistant.events.get(event["hook_event_name"])
        if not self._kind:
            return assistant.carry_on(None)
        session = assistant.session_of(event)
        if not session:
            raise _BadEvent("The event names no session.")

        home = self._home()
        journal = Journal(home, assistant.name, session)
        journal.append(shortened(event) if self._kind == "call" else event)
        if self._kind != "stop":
            return assistant.carry_on(self._kind)

        signal.alarm(STOP_TIMEOUT_SECONDS - _SPARE_SECONDS)
        from counterfoil_admin.cli.assistants.hook_stop import end_turn

        return end_turn(assistant, session, journal, home, self._options)

    def _home(self) -> Path:
        """As `Home.locate` finds it, which takes too long to import."""
        given = self._options.get("home") or os.environ.get("COUNTERFOIL_HOME")
        if given:
            return Path(given).expanduser().absolute()
        from platformdirs import user_data_path

        return user_data_path("counterfoil")

    def _after_failure(self, reason: str) -> dict[str, Any]:
        if self._kind != "stop":
            print(f"counterfoil: this event was not recorded. {reason}", file=sys.stderr)
            return self._assistant.carry_on(self._kind)
        message = f"Counterfoil could not check this answer. {reason}"
        print(message, file=sys.stderr)
        return self._assistant.tell_user(message)

    def _give_up(self, *_: object) -> None:
        print(json.dumps(self._after_failure("It took too long.")), flush=True)
        os._exit(0)  # A thread may be waiting for the database, and an ordinary exit would wait for that.


class _BadEvent(Exception):
    pass


def _read_event() -> dict[str, Any]:
    """A command's output may hold any bytes, and its call must be recorded all the same."""
    text = sys.stdin.buffer.read().decode(errors="replace").removeprefix("\ufeff")
    try:
        event = json.loads(text)
    except (ValueError, RecursionError):
        raise _BadEvent("The input is not valid JSON.") from None
    if not isinstance(event, dict) or not isinstance(event.get("hook_event_name"), str):
        raise _BadEvent("The input is not a hook event: it has no hook_event_name.")
    return event


def _describe(error: Exception) -> str:
    """An unexpected error's text is left out, since it may quote a secret."""
    from counterfoil.errors import Problem

    if isinstance(error, _BadEvent | Problem | OSError):
        return str(error)
    return f"There was an unexpected {type(error).__name__}."
