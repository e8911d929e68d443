"""How large a body may be, and what it will cost."""

from counterfoil.config.limits import LimitsConfig, format_size
from counterfoil.errors import Problem
from counterfoil_admin.problems import is_chat, is_page

_LARGEST_FORM = 256 * 1024
_LARGEST_PUBLIC = 16 * 1024
# A body is parsed, masked, digested, stored and sent on. These are about the peaks that an action was seen to reach.
PER_BYTE, _PER_VALUE, _PER_CONTAINER = 12, 128, 512


def largest_body(path: str, client: str, limits: LimitsConfig) -> tuple[int, str | None]:
    """With its key, unless it is fixed."""
    if is_page(path):
        return _LARGEST_FORM, None
    if not client:
        return _LARGEST_PUBLIC, None
    return (limits.chat_body, "chat_body") if is_chat(path) else (limits.body, "body")


def too_large(largest: int, key: str | None) -> Problem:
    setting = f" ([limits] {key})" if key else ""
    return Problem("too_large", f"The request's body is larger than {format_size(largest)}{setting}. Nothing was done.")


def cost_of_structure(text: bytes) -> int:
    """Parsed, `{}` is a hundred times its text. Inside a string counts too, since JSON there is parsed for masking."""
    return _PER_VALUE * text.count(b",") + _PER_CONTAINER * (text.count(b"{") + text.count(b"["))


def too_costly(limits: LimitsConfig) -> Problem:
    return Problem(
        "too_large",
        f"The request's body is too long, or holds too many values, to be handled in half of "
        f"{format_size(limits.body_memory)} ([limits] body_memory). Nothing was done.",
    )
