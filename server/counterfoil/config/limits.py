"""[limits]: how much the gateway takes on. Each is set well above real use. All but `open_runs` count per process."""

import re
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from counterfoil.util.models import Input

_UNITS = {"GiB": 1024**3, "MiB": 1024**2, "KiB": 1024, "B": 1}


def _read_size(size: Any) -> Any:
    if not isinstance(size, str):
        return size
    if match := re.fullmatch(r"([0-9]{1,9}) ?(B|KiB|MiB|GiB)?", size.strip()):
        return int(match[1]) * _UNITS[match[2] or "B"]
    raise ValueError('write a number of bytes, or a size like "256 KiB" or "2 MiB"')


def format_size(size: int) -> str:
    return next(f"{size // unit} {name}" for name, unit in _UNITS.items() if size % unit == 0)


Size = Annotated[int, BeforeValidator(_read_size)]


class LimitsConfig(Input):
    body: Size = Field(default=16 * 1024**2, ge=1024, le=16 * 1024**2)
    chat_body: Size = Field(default=64 * 1024**2, ge=1024)  # images come inline
    body_memory: Size = Field(default=2 * 1024**3, ge=1024**2)
    requests: int = Field(default=4000, ge=2)
    streams: int = Field(default=2000, ge=2)
    sessions: int = Field(default=10_000, ge=2, le=10_000)  # the SDK's own limit
    client_timeout_seconds: float = Field(default=60, gt=0, le=86400)
    open_runs: int = Field(default=10_000, ge=1)
    calls: int = Field(default=2000, ge=1)
    calls_per_source: int = Field(default=500, ge=1)
    write_queue: int = Field(default=10_000, ge=1)
