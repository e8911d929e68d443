"""The server's log. Sources write to it too, so every line is masked on its way out."""

import atexit
import fcntl
import json
import logging
import os
import re
import sys
import threading
import traceback
from collections import deque
from collections.abc import Iterable, Mapping
from contextlib import suppress
from datetime import UTC, datetime

from counterfoil.util.redaction import MASK, mask_echoes

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_OUR_SECRETS = re.compile(r"cf[bclrst]_[A-Za-z0-9_-]{43}")
_LONGEST_LINE = 64 * 1024

_outlet: int | None = None
_origin: dict[str, int] = {}
_writing = threading.RLock()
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
    """For a response. A call's secrets are left alone: masking them would confirm another client's guess at one."""
    return without_our_tokens(mask_echoes(text, lasting_secrets()))


def masked_for_log(text: str) -> str:
    """For the log, and for what a source prints, which may repeat any recent call's secret."""
    return without_our_tokens(mask_echoes(text, _lasting.union(_recent.copy())))


def printable(text: str) -> str:
    """Control characters spelt out, so that nobody else's text can drive a terminal."""
    return _CONTROL.sub(lambda match: f"\\x{ord(match[0]):02x}", text)


def current_format() -> str:
    return "text" if _outlet is None else "json"


def outlet() -> int | None:
    """The real standard error, for a process that writes the same log. None if that is still descriptor 2."""
    return _outlet


def call(facts: Mapping[str, object]) -> None:
    """One line for a call. The facts are ids and names of our own, so they skip the search for secrets."""
    _write(json_line("info", "counterfoil.calls", "call", facts))


def json_line(level: str, logger: str, message: str, more: Mapping[str, object]) -> str:
    time = datetime.now(UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")
    return json.dumps({"time": time, "level": level, "logger": logger, **_origin, "message": message, **more})


class _Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return printable(masked_for_log(super().format(record)))


class _JsonHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        try:
            message = record.getMessage()
        except Exception:  # its arguments do not fit
            message = str(record.msg)
        error = record.exc_info[1] if record.exc_info else None
        more = {"exception": masked_for_log("".join(traceback.format_exception(error)))} if error else {}
        _write(json_line(record.levelname.lower(), record.name, masked_for_log(message), more))


def _write(line: str) -> None:
    assert _outlet is not None
    data = f"{line}\n".encode()
    with _writing, suppress(OSError):
        with suppress(OSError):
            fcntl.lockf(_outlet, fcntl.LOCK_EX)  # or two workers' long lines could mix in a pipe
        try:
            while data:
                data = data[os.write(_outlet, data) :]
        finally:
            fcntl.lockf(_outlet, fcntl.LOCK_UN)


def configure(log_format: str = "text", worker: int | None = None) -> None:
    handler: logging.Handler = _JsonHandler() if log_format == "json" else logging.StreamHandler()
    prefix = f"[worker {worker}] " if worker else ""
    handler.setFormatter(_Formatter(f"%(asctime)s %(levelname)s {prefix}%(message)s", "%Y-%m-%d %H:%M:%S"))
    _origin.update({"worker": worker} if worker else {})
    if log_format == "json":
        _capture_stderr()
    # Libraries stay at WARNING: below it, authlib logs tokens and httpx2 logs URLs.
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    for name in ("counterfoil", "counterfoil_admin"):
        logging.getLogger(name).setLevel(logging.INFO)
    # These print payloads and tracebacks for faults that a source's owner reports in a line.
    logging.getLogger("mcp.client").setLevel(logging.CRITICAL)
    logging.getLogger("opentelemetry.trace").setLevel(logging.ERROR)  # quotes a caller's malformed `tracestate`


def _capture_stderr() -> None:
    """Whatever else writes there, be it a Python source, C or a child process, is logged line by line."""
    global _outlet
    real = _outlet = os.dup(2)
    reading, writing = os.pipe()
    os.dup2(writing, 2)
    os.close(writing)
    log = logging.getLogger("stderr")

    def relay() -> None:
        with os.fdopen(reading, errors="replace") as pipe:
            is_cut = False
            while line := pipe.readline(_LONGEST_LINE):
                was_cut, is_cut = is_cut, len(line) == _LONGEST_LINE and not line.endswith("\n")
                if line.strip() and not was_cut:  # a piece of a line may hold half a secret
                    log.warning("%s", "(a line too long to log)" if is_cut else line.rstrip())

    def finish() -> None:
        sys.stderr.flush()
        os.dup2(real, 2)
        relaying.join(1)

    relaying = threading.Thread(target=relay, name="counterfoil-stderr", daemon=True)
    relaying.start()
    atexit.register(finish)
    logging.captureWarnings(True)
    sys.excepthook = lambda _, error, __: log.critical("The gateway failed unexpectedly.", exc_info=error)
    threading.excepthook = lambda fault: log.error("A thread failed unexpectedly.", exc_info=fault.exc_value)
