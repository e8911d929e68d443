"""What the owner of a run, or of a saved conversation, says about it."""

from typing import Annotated, Any

from pydantic import Field

from counterfoil.grounding.values import Given
from counterfoil.util.models import Input
from counterfoil.util.values import scalars
from counterfoil.verdicts.contracts import Contract, Expectation
from counterfoil.verdicts.judge import Mode


class Terms(Input):
    expect: Annotated[list[Expectation], Field(max_length=1000)] | None = None
    """The calls that must happen. Once it is given, even empty, no other action may."""
    allow: list[str] = Field(default_factory=list)
    """Tools, or globs, that may act outside `expect`."""
    known: list[Any] = Field(default_factory=list)
    """Values that the user supplied, and so need no look-up."""
    mode: Mode | None = None
    """By default, the config's `[guard] mode`."""

    @property
    def contract(self) -> Contract | None:
        return None if self.expect is None else Contract(self.expect, self.allow)

    def given(self, text: str) -> Given:
        return Given(text, tuple(scalars([self.known, [entry.arguments for entry in self.expect or ()]])))


class RunTerms(Terms):
    task: str | None = Field(default=None, max_length=100_000)
    """What the user asked for, in their words."""
    capture: bool = False
    """Also take this client's calls that name no run."""
    subject: str = Field(default="", max_length=255, pattern=r"^[^\x00-\x1f]*$")
    """The end user, where several share the client. The Counterfoil-Subject header gives it too."""
