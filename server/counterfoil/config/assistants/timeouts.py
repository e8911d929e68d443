"""The time limit that a server's entry sets for its tools."""

from pathlib import Path

from pydantic import FiniteFloat, TypeAdapter, ValidationError

from counterfoil.config.documents import value_at
from counterfoil.errors import ConfigError
from counterfoil.util.jsontext import JsonObject

_LONGEST_SECONDS = 86400  # that a policy takes
_CLINE_KEYS = {"alwaysAllow", "autoApprove", "transportType"}
_CLINE_LONGEST_SECONDS = 3600
_FOLDERS_IN_SECONDS = (".roo", ".kilocode", ".zed", "zed")


def timeout_seconds(name: str, entry: JsonObject, path: Path) -> float | None:
    if entry.get("tool_timeout_sec"):
        seconds = _number(entry["tool_timeout_sec"], f"{name}.tool_timeout_sec")
    elif value_at(entry, "timeout", "execution"):
        seconds = _number(entry["timeout"]["execution"], f"{name}.timeout.execution") / 1000
    elif entry.get("timeout") and not isinstance(entry["timeout"], dict):
        number = _number(entry["timeout"], f"{name}.timeout")
        seconds = number if _is_in_seconds(number, entry, path) else number / 1000
    else:
        return None
    return min(seconds, _LONGEST_SECONDS) if seconds > 0 else None


def _is_in_seconds(number: float, entry: JsonObject, path: Path) -> bool:
    """`timeout` is in seconds for Cline, Roo Code and Zed, and in milliseconds for the other assistants."""
    if number < 1000:
        return True  # nobody gives a tool less than a second
    if number > _CLINE_LONGEST_SECONDS:
        return False
    if path.name.endswith("mcp_settings.json") or path.parent.name in _FOLDERS_IN_SECONDS:
        return True
    return not _CLINE_KEYS.isdisjoint(entry)


def _number(value: object, where: str) -> float:
    try:
        return TypeAdapter(FiniteFloat).validate_python(value)
    except ValidationError:
        raise ConfigError(f"{where}: write a number.") from None
