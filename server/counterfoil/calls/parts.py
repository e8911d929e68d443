"""What the steps of the call path work with."""

from collections.abc import Callable
from dataclasses import dataclass

import sqlalchemy as sa

from counterfoil.calls.masking import Masker
from counterfoil.catalog.catalog import Catalog
from counterfoil.catalog.tool import Tool
from counterfoil.config.loading import LoadedConfig
from counterfoil.receipts.keys import Keys
from counterfoil.sources.sources import Sources
from counterfoil.storage.database import Database, ReadLane


@dataclass
class Parts:
    database: Database
    catalog: Catalog
    sources: Sources
    loaded: LoadedConfig
    issuer: str
    node: str
    is_alive: Callable[[sa.Connection, str], bool]
    """Whether the node with that id is still running."""

    def __post_init__(self) -> None:
        self.key_reads = ReadLane(self.database)

    @property
    def is_backed_up(self) -> bool:
        return self.database.backlog >= self.loaded.config.limits.write_queue

    @property
    def keys(self) -> Keys:
        return self.database.keys

    def masker(self, tool: Tool | None) -> Masker:
        return Masker(tool, self.loaded.config.traces.max_body)
