"""Time, durations, and ids that sort by time."""

import re
import secrets
from datetime import UTC, datetime, timedelta

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
MICROSECOND = timedelta(microseconds=1)
_UNITS = {"s": "seconds", "m": "minutes", "h": "hours", "d": "days", "w": "weeks"}
_LONGEST = timedelta(days=36500)
_suffixes: list[str] = []


def now() -> datetime:
    return datetime.now(UTC)


def parse_duration(text: str) -> timedelta:
    match = re.fullmatch(r"([0-9]{1,9}) ?([smhdw]?)", text.strip())
    duration = timedelta(**{_UNITS[match[2] or "s"]: min(int(match[1]), 10**8)}) if match else None
    if not duration or duration > _LONGEST:
        raise ValueError(
            f"{text[:40]!r} is not a duration between 1s and 100 years; write it like 90s, 15m, 12h or 30d"
        )
    return duration


def id_floor(kind: str, moment: datetime) -> str:
    """Sorts before every id made at `moment` or later, so that a time range is a range of the primary key."""
    microseconds = (moment - _EPOCH) // MICROSECOND
    clamped = min(max(0, microseconds), 16**14 - 1)
    return f"{kind}_{clamped:014x}"


def new_id(kind: str, moment: datetime | None = None) -> str:
    return id_floor(kind, moment or now()) + _random_suffix()


def _random_suffix() -> str:
    """Many are drawn at once, since each draw hands the interpreter to another thread."""
    while True:
        try:
            return _suffixes.pop()
        except IndexError:
            _suffixes.extend(secrets.token_bytes(7 * 256).hex(" ", 7).split())
