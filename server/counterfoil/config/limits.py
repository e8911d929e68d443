"""[limits]: how much the gateway takes on. Each is set well above real use, and counts per server process."""

import re
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from counterfoil.models import Input


def _read_size(size: Any) -> Any:
    if not isinstance(size, str):
        return size
    if match := re.fullmatch(r"([0-9]{1,9}) ?(B|KiB|MiB)?", size.strip()):
        return int(match[1]) * {"KiB": 1024, "MiB": 1024**2}.get(match[2], 1)
    raise ValueError('write a number of bytes, or a size like "256 KiB" or "2 MiB"')


Size = Annotated[int, BeforeValidator(_read_size)]


class LimitsConfig(Input):
    calls: int = Field(default=2000, ge=1)
    calls_per_source: int = Field(default=500, ge=1)
    write_queue: int = Field(default=10_000, ge=1)
