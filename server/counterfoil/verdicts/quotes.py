"""A verdict quotes the answer and the task. These functions mask secrets in the quotations, or remove them."""

import re
from collections.abc import Callable, Iterable
from typing import Any

from counterfoil.util.redaction import MASK
from counterfoil.verdicts.judge import Verdict

NOT_KEPT = "The task is no longer kept."
UNQUOTED_MESSAGE = "The model claimed something that no successful call backs."
_WORD = re.compile(r"\w{3,}")


def with_masked_quotes(verdict: Verdict, mask: Callable[[str], str | None], secrets: Iterable[str]) -> Verdict:
    """`secrets` are those in the answer. A quotation may hold only part of one, so each of their words is masked."""
    secret_words = {word for secret in secrets for word in _WORD.findall(secret)}

    def mask_word(match: re.Match[str]) -> str:
        word = match[0]
        is_last = match.end() == len(match.string)
        is_cut_short = is_last and any(secret.startswith(word) for secret in secret_words)
        return MASK if word in secret_words or is_cut_short else word

    quotes = [_WORD.sub(mask_word, mask(quote) or "") for quote in verdict.unbacked]
    message = verdict.message
    if quotes:
        message = message.replace(verdict.unbacked[0], quotes[0])
    return verdict.model_copy(update={"message": message, "unbacked": quotes, "task_reason": mask(verdict.task_reason)})


def without_quotes(verdict: Any) -> Any:
    """For a stored verdict whose answer and task have expired. Its signature covers none of the changed fields."""
    if not isinstance(verdict, dict):
        return verdict
    message = str(verdict.get("message")).replace(str(verdict.get("task_reason")), NOT_KEPT)
    if verdict.get("code") == "unbacked_claim":
        message = UNQUOTED_MESSAGE
    return verdict | {"message": message, "unbacked": [], "task_reason": NOT_KEPT}
