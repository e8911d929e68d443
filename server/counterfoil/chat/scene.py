"""What is settled about a guarded request before the model is asked."""

from dataclasses import dataclass

from counterfoil.auth.principal import Principal
from counterfoil.calls.gateway import Gateway
from counterfoil.calls.masking import Masker
from counterfoil.chat.backend import Backend
from counterfoil.chat.history import History
from counterfoil.chat.journal import Journal
from counterfoil.chat.replies import Replier
from counterfoil.chat.request import ChatRequest
from counterfoil.chat.toolbox import Toolbox
from counterfoil.config.model import GuardConfig, ModelConfig
from counterfoil.runs.lifecycle import RunKeeper
from counterfoil.storage.database import Database
from counterfoil.verdicts.facts import Fact
from counterfoil.verdicts.tasks import Task
from counterfoil.verdicts.terms import RunTerms


@dataclass(frozen=True)
class Scene:
    database: Database
    max_body: int
    gateway: Gateway
    keeper: RunKeeper
    backend: Backend
    config: ModelConfig
    guard: GuardConfig
    principal: Principal
    request: ChatRequest
    fingerprint: str
    toolbox: Toolbox
    action_tools: list[str]
    history: History
    reported: list[Fact]
    """The client's calls so far in this turn."""
    terms: RunTerms
    task: Task
    journal: Journal
    replier: Replier

    def masker(self, tool: str) -> Masker:
        return Masker(self.toolbox.gateway.get(tool), self.max_body)

    async def recall(self) -> None:
        if not self.history.is_recalled:
            await self.database.catch_up()
            await self.database.read(self.history.recall_earlier_turns)

    @property
    def is_live(self) -> bool:
        """Whether text goes to the client as it comes, and not once it has been judged."""
        acts = self.terms.contract or self.toolbox.out_of_reach or self.toolbox.schemas.keys() & self.action_tools
        return self.request.streams and not self.journal.is_resumed and (self.guard.on_failure == "flag" or not acts)
