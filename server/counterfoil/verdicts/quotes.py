"""A verdict quotes the answer and the task. These functions mask secrets in the quotations, or remove them."""

import re
from collections.abc import Callable, Iterable, Sequence
from os.path import commonprefix
from typing import Any

from counterfoil.util.redaction import MASK
from counterfoil.verdicts.judge import ClaimView, Verdict

NOT_KEPT = "The task is no longer kept."
UNQUOTED_MESSAGE = "The model claimed something that no successful call backs."
GIVEN_CLAIMS = "given_claims"
"""In a stored verdict whose answer was masked or cut: the claims at their offsets in the answer as it was given."""

_WORD = re.compile(r"\w{3,}")
_QUOTATION = re.compile(r'(?<=").*(?=")', re.DOTALL)
_CLOSING_QUOTATION = re.compile(r': ".*"', re.DOTALL)

Mask = Callable[[str], str | None]


def with_masked_quotes(verdict: Verdict, mask: Mask, secrets: Iterable[str]) -> Verdict:
    """`secrets` are those in the answer and the task. A quotation may hold part of one, so its words are masked."""
    secret_words = {word for secret in secrets for word in _WORD.findall(secret)}

    def mask_word(match: re.Match[str]) -> str:
        word = match[0]
        is_last = match.end() == len(match.string)
        is_cut_short = is_last and any(secret.startswith(word) for secret in secret_words)
        return MASK if word in secret_words or is_cut_short else word

    def mask_quote(quote: str) -> str:
        return _WORD.sub(mask_word, mask(quote) or "")

    unbacked = [mask_quote(quote) for quote in verdict.unbacked]
    claims = [claim.model_copy(update={"text": mask_quote(claim.text)}) for claim in verdict.claims]
    task_reason = _QUOTATION.sub(lambda quotation: mask_quote(quotation[0]), mask(verdict.task_reason) or "")
    message = verdict.message.replace(verdict.task_reason, task_reason)
    if unbacked:
        message = message.replace(verdict.unbacked[0], unbacked[0])
    masked = {"message": message, "unbacked": unbacked, "claims": claims, "task_reason": task_reason}
    return verdict.model_copy(update=masked)


def unquoted_reason(task_reason: str) -> str:
    return _CLOSING_QUOTATION.sub("", task_reason)


def claims_as_stored(claims: Sequence[ClaimView], answer: str, stored: str, mask: Mask) -> list[ClaimView]:
    """Moves the claims from `answer` to their places in `stored`, which is that answer masked, and perhaps cut."""
    moved = _masked_offsets([offset for claim in claims for offset in (claim.start, claim.end)], answer, stored, mask)
    placed = []
    for claim in claims:
        start = moved[claim.start]
        end = moved[claim.end]
        if start < end:
            placed.append(claim.model_copy(update={"text": stored[start:end], "start": start, "end": end}))
    return placed


def _masked_offsets(offsets: Iterable[int], text: str, stored: str, mask: Mask) -> dict[int, int]:
    """Where each offset in `text` is in `stored`. One that is inside a secret goes to the end of its mask."""
    if text.startswith(stored):
        return {offset: min(offset, len(stored)) for offset in offsets}
    moved = {}
    read = 0  # `text[:read]` has become `stored[:written]`.
    written = 0
    for offset in sorted(set(offsets)):
        piece = mask(text[read:offset]) or ""
        shared = len(commonprefix([piece, stored[written : written + len(piece)]]))  # noqa: RUF071 (not paths)
        if shared == len(piece) or written + shared == len(stored):
            read = offset
            written += shared
            moved[offset] = written
        else:
            moved[offset] = min(written + shared + len(MASK), len(stored))
    return moved


def as_given(stored: dict[str, Any]) -> Verdict:
    """A stored verdict for the caller, who has the answer whole and unmasked."""
    if GIVEN_CLAIMS in stored:
        stored = stored | {"claims": stored[GIVEN_CLAIMS]}
    return Verdict.model_validate(stored)


def without_quotes(verdict: Any) -> Any:
    """For a stored verdict whose answer and task have expired. Its signature covers none of the changed fields."""
    if not isinstance(verdict, dict):
        return verdict
    message = str(verdict.get("message")).replace(str(verdict.get("task_reason")), NOT_KEPT)
    if verdict.get("code") == "unbacked_claim":
        message = UNQUOTED_MESSAGE
    kept = {name: value for name, value in verdict.items() if name != GIVEN_CLAIMS}
    return kept | {"message": message, "unbacked": [], "claims": [], "task_reason": NOT_KEPT}
