"""Expected errors. Each has a stable code, and a message that names the cause and the next step."""

from collections.abc import Iterable, Sequence
from difflib import get_close_matches


class Problem(Exception):
    def __init__(self, code: str, message: str) -> None:
        super().__init__(message)
        self.code = code
        self.message = message


class Refusal(Problem):
    """The gateway will not send this call. The message is written for the model that made it."""

    step: dict[str, str] | None = None
    """A step for the call's trace, which says more of the cause."""


class StorageError(Problem):
    def __init__(self, message: str) -> None:
        super().__init__("storage_unavailable", message)


class Unreachable(StorageError):
    """The driver's `message` names the host and the user. It is in `str()`, for the log and the command line alone."""

    def __init__(self, message: str) -> None:
        super().__init__("The database cannot be reached. The gateway's log has the cause.")
        self.args = (message,)


class CommitInDoubt(StorageError):
    """The database failed during a commit, which may have gone through. `value` is what the write then returned."""

    def __init__(self, message: str, value: object) -> None:
        super().__init__(message)
        self.value = value


class ConfigError(Problem):
    def __init__(self, message: str) -> None:
        super().__init__("invalid_config", message)


def suggest(word: str, known: Iterable[str], *, or_list: bool = False, cutoff: float = 0.6) -> str:
    """A sentence to append to an error about `word`: its nearest match, or optionally the choices."""
    choices = list(known)
    if nearest := get_close_matches(word[:200], choices, n=1, cutoff=cutoff):
        return f" Did you mean '{nearest[0]}'?"
    if or_list and choices:
        return f" Choose from: {', '.join(choices[:30])}{', ...' if len(choices) > 30 else ''}."
    return ""


def listed(names: Sequence[str], most: int = 20) -> str:
    """For a message, which must stay short however many there are."""
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more
