"""A verdict quotes its answer and task, so it is masked as they are, and loses its quotations when they expire."""

import re
from collections.abc import Callable, Iterable
from typing import Any

from counterfoil.util.redaction import MASK
from counterfoil.verdicts.judge import Verdict

NOT_KEPT = "The task is no longer kept."
UNQUOTED_MESSAGE = "The model claimed something that no successful call backs."


def with_masked_quotes(verdict: Verdict, mask: Callable[[str], str | None], secrets: Iterable[str]) -> Verdict:
    """`secrets` are those that the answer spells out. A quotation may have split one, or cut it short."""
    pieces = {piece for secret in secrets for piece in re.findall(r"\w{3,}", secret)}

    def masked_word(match: re.Match[str]) -> str:
        is_cut_short = match.end() == len(match.string) and any(piece.startswith(match[0]) for piece in pieces)
        return MASK if match[0] in pieces or is_cut_short else match[0]

    quotes = [re.sub(r"\w{3,}", masked_word, mask(quote) or "") for quote in verdict.unbacked]
    message = verdict.message.replace(verdict.unbacked[0], quotes[0]) if quotes else verdict.message
    return verdict.model_copy(update={"message": message, "unbacked": quotes, "task_reason": mask(verdict.task_reason)})


def without_quotes(verdict: Any) -> Any:
    """For a stored verdict. Its signature covers none of these fields."""
    if not isinstance(verdict, dict):
        return verdict
    message = str(verdict.get("message")).replace(str(verdict.get("task_reason")), NOT_KEPT)
    if verdict.get("code") == "unbacked_claim":
        message = UNQUOTED_MESSAGE
    return verdict | {"message": message, "unbacked": [], "task_reason": NOT_KEPT}
