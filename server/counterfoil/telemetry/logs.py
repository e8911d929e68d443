"""The server's log. What sources print goes into it too, so secrets are masked in every line on its way out."""

import atexit
import fcntl
import io
import json
import logging
import os
import re
import sys
import threading
import traceback
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from datetime import UTC, datetime
from typing import Any, TextIO

from counterfoil.util.redaction import MASK, mask_echoes

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_OUR_SECRETS = re.compile(r"cf[bclrst]_[A-Za-z0-9_-]{43}")
_MAX_LINE = 64 * 1024

_json_fd: int | None = None
"""With a JSON log, a copy of the real standard error. Descriptor 2 then leads into the log."""
_worker_field: dict[str, int] = {}
_writing = threading.RLock()
_config_secrets: set[str] = set()
_call_secrets: deque[str] = deque(maxlen=1024)


def hide(secrets: Iterable[str]) -> None:
    """Masks these from now on: the secrets of a config."""
    _config_secrets.update(secrets)


def hide_for_now(secrets: Iterable[str]) -> None:
    """Masks these until newer ones push them out: the secrets of a call, which its source may print."""
    _call_secrets.extend(secret[:4096] for secret in secrets)


def lasting_secrets() -> frozenset[str]:
    return frozenset(_config_secrets)


def without_our_tokens(text: str) -> str:
    return _OUR_SECRETS.sub(MASK, text)


def masked(text: str) -> str:
    """For a response. A call's secrets are left alone: masking them would confirm another client's guess at one."""
    return without_our_tokens(mask_echoes(text, lasting_secrets()))


def masked_for_log(text: str) -> str:
    """For the log, and for what a source prints, which may repeat any recent call's secret."""
    return without_our_tokens(mask_echoes(text, _config_secrets.union(_call_secrets.copy())))


def printable(text: str) -> str:
    """Control characters spelt out, so that nobody else's text can drive a terminal."""
    return _CONTROL.sub(lambda match: f"\\x{ord(match[0]):02x}", text)


def current_format() -> str:
    return "text" if _json_fd is None else "json"


def outlet() -> int | None:
    """The real standard error, for a process that writes the same log. None if that is still descriptor 2."""
    return _json_fd


def call(fields: Mapping[str, object]) -> None:
    """One line for a call. The fields are ids and names of our own, so they are not searched for secrets."""
    _write(json_line("info", "counterfoil.calls", "call", fields))


def json_line(level: str, logger: str, message: str, more: Mapping[str, object]) -> str:
    time = datetime.now(UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")
    return json.dumps({"time": time, "level": level, "logger": logger, **_worker_field, "message": message, **more})


class _Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return printable(masked_for_log(super().format(record)))


class _JsonHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        try:
            message = record.getMessage()
        except Exception:  # Its arguments do not fit its format.
            message = str(record.msg)
        more = {}
        if record.exc_info and record.exc_info[1]:
            more["exception"] = masked_for_log("".join(traceback.format_exception(record.exc_info[1])))
        _write(json_line(record.levelname.lower(), record.name, masked_for_log(message), more))


def _write(line: str) -> None:
    assert _json_fd is not None
    data = f"{line}\n".encode()
    with _writing, suppress(OSError):
        with suppress(OSError):
            fcntl.lockf(_json_fd, fcntl.LOCK_EX)  # Or two workers' long lines could mix in a pipe.
        try:
            while data:
                written = os.write(_json_fd, data)
                data = data[written:]
        finally:
            fcntl.lockf(_json_fd, fcntl.LOCK_UN)


def configure(log_format: str = "text", worker: int | None = None) -> None:
    handler: logging.Handler = _JsonHandler() if log_format == "json" else logging.StreamHandler()
    prefix = f"[worker {worker}] " if worker else ""
    handler.setFormatter(_Formatter(f"%(asctime)s %(levelname)s {prefix}%(message)s", "%Y-%m-%d %H:%M:%S"))
    if worker:
        _worker_field["worker"] = worker
    if log_format == "json":
        _capture_stderr()
    # Libraries stay at WARNING: below it, authlib logs tokens and httpx2 logs URLs.
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    for name in ("counterfoil", "counterfoil_admin"):
        logging.getLogger(name).setLevel(logging.INFO)
    # These print payloads and tracebacks for faults that a source's owner reports in a line.
    logging.getLogger("mcp.client").setLevel(logging.CRITICAL)
    logging.getLogger("opentelemetry.trace").setLevel(logging.ERROR)  # It quotes a caller's malformed `tracestate`.


def _capture_stderr() -> None:
    """Whatever else writes there, be it a Python source, C or a child process, is logged line by line."""
    global _json_fd
    real = os.dup(2)
    _json_fd = real
    reading, writing = os.pipe()
    os.dup2(writing, 2)
    os.close(writing)
    log = logging.getLogger("stderr")

    def relay() -> None:
        with os.fdopen(reading, errors="replace") as pipe:
            is_cut = False
            while line := pipe.readline(_MAX_LINE):
                continues_cut_line = is_cut
                is_cut = len(line) == _MAX_LINE and not line.endswith("\n")
                if continues_cut_line or not line.strip():
                    continue
                # No piece of a long line is logged: half a secret would not be masked.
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


@contextmanager
def logging_prints() -> Iterator[None]:
    """Turns each printed line into a warning from the logger `stdout` or `stderr`, which is masked like any other.

    A Python source runs in this process, and may print a call's secret.
    """
    logging.raiseExceptions = False  # A handler that fails would report that to stderr, and so to itself.
    with redirect_stdout(_logged("stdout", sys.stdout)), redirect_stderr(_logged("stderr", sys.stderr)):
        yield


def _logged(name: str, real: TextIO) -> TextIO:
    output: Any = _LogOutput(name, real)
    return io.TextIOWrapper(output, encoding="utf-8", errors="backslashreplace", line_buffering=True)


class _LogOutput(io.RawIOBase):
    def __init__(self, name: str, real: TextIO) -> None:
        self.name = f"<{name}>"
        self._real = real
        # Only the present handlers: one that a source adds later may write to this very stream.
        self._log = logging.Logger(name)
        self._log.handlers = list(logging.getLogger().handlers)

    def writable(self) -> bool:
        return True

    def fileno(self) -> int:
        """For a source that hands the stream to a child process."""
        return self._real.fileno()

    def write(self, data: Any) -> int:
        text = bytes(data).decode(errors="replace").rstrip()
        if text:
            self._log.warning("%s", text)
        return len(data)
