"""The server's log. Sources write to it too, so every line is masked on its way out."""

import logging
import re
from collections import deque
from collections.abc import Iterable

from counterfoil.redaction import MASK, mask_echoes

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_OUR_SECRETS = re.compile(r"cf[bclrst]_[A-Za-z0-9_-]{43}")

_lasting: set[str] = set()
_recent: deque[str] = deque(maxlen=1024)


def hide(secrets: Iterable[str]) -> None:
    """Masks these from now on: the secrets of a config."""
    _lasting.update(secrets)


def hide_for_now(secrets: Iterable[str]) -> None:
    """Masks these until newer ones push them out: the secrets of a call, which its source may print."""
    _recent.extend(secret[:4096] for secret in secrets)


def lasting_secrets() -> frozenset[str]:
    return frozenset(_lasting)


def without_our_tokens(text: str) -> str:
    return _OUR_SECRETS.sub(MASK, text)


def masked(text: str) -> str:
    return without_our_tokens(mask_echoes(text, _lasting.union(_recent.copy())))


def printable(text: str) -> str:
    """Control characters spelt out, so that nobody else's text can drive a terminal."""
    return _CONTROL.sub(lambda match: f"\\x{ord(match[0]):02x}", text)


class _Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return printable(masked(super().format(record)))


def configure() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter("%(asctime)s %(levelname)s %(message)s", "%Y-%m-%d %H:%M:%S"))
    # Libraries stay at WARNING: below it, authlib logs tokens and httpx2 logs URLs.
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    for name in ("counterfoil", "counterfoil_admin"):
        logging.getLogger(name).setLevel(logging.INFO)
    # These print payloads and tracebacks for faults that a source's owner reports in a line.
    logging.getLogger("mcp.client").setLevel(logging.CRITICAL)
