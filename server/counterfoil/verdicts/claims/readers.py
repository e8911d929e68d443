"""Chooses the claim reader. Only this module names an implementation."""

from counterfoil.config.model import GuardConfig
from counterfoil.verdicts.claims.base import ClaimReader
from counterfoil.verdicts.claims.english.reader import EnglishReader


def claim_reader(guard: GuardConfig) -> ClaimReader:
    """Called for every run, chat turn and check, so it must be cheap."""
    return EnglishReader(guard.vocabulary)
