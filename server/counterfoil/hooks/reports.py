"""What a hook reports when a turn ends, and what it is told. These cross HTTP if a server is running."""

from pydantic import BaseModel, Field

from counterfoil.util.models import Input
from counterfoil.verdicts.judge import Verdict
from counterfoil.verdicts.transcripts.sessions import MAX_EARLIER_CALLS, AssistantCall

MAX_TASK = 100_000
MAX_CALLS = 5000
SERVER_SECONDS = 10
"""How long a hook waits for a server. That leaves it time to judge the turn itself."""
_NAME = r"^[A-Za-z0-9][A-Za-z0-9._@-]{0,63}$"


class TurnReport(Input):
    assistant: str = Field(pattern=_NAME)
    session: str = Field(max_length=200, description="The assistant's id for the conversation.")
    client: str | None = Field(
        default=None, pattern=_NAME, description="Only the home's owner can name one. By default, the assistant."
    )
    sent_at: float = Field(ge=0, le=1e11, description="In seconds since 1970, by the clock that timed the calls.")

    task: str | None = Field(default=None, max_length=MAX_TASK)
    calls: list[AssistantCall] = Field(default_factory=list, max_length=MAX_CALLS)
    answer: str | None = Field(default=None, description="Null if the turn was interrupted.")
    awaits_background: bool = Field(default=False, description="If so, a promise is no stall.")
    earlier_calls: list[AssistantCall] = Field(default_factory=list, max_length=MAX_EARLIER_CALLS)
    earlier_tasks: list[str] | None = Field(
        default=None, description="Null unless the report shows the whole session. Only then does `grounded` apply."
    )

    run: str | None = Field(default=None, pattern=_NAME, description="For a correction, the run that it belongs to.")
    times_sent_back: int = Field(default=0, ge=0)


class TurnDecision(BaseModel):
    run: str
    verdict: Verdict
    note: str | None = Field(description="If set, the assistant is to be sent back with this, and the run stays open.")
    message: str | None = Field(description="If set, the answer has failed, and the user is to be told this.")
