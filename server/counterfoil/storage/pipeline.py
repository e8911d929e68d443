"""A PostgreSQL connection that sends the call path's statements through libpq's pipeline.

A round trip costs the gateway more than the rest of a statement does, so one whose outcome nobody reads waits, and goes
with the next that somebody does. The server still gets them all in order.
"""

import hashlib
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar

import psycopg
from psycopg.abc import PQGen
from psycopg.adapt import PyFormat, Transformer
from psycopg.errors import error_from_result
from psycopg.pq import ExecStatus
from psycopg.pq.abc import PGresult
from psycopg.waiting import Ready, Wait

_T = TypeVar("_T")
_Command = Callable[[], None]

SILENT_SECONDS = 20


class Pipeline(psycopg.Connection[Any]):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.is_patient = False
        """Until this transaction ends, the server may take as long as it likes."""
        self._posted: list[_Command] = []
        self._names: dict[str, bytes] = {}
        self._dumper: psycopg.abc.Transformer | None = None

    def post(self, sql: str, values: Sequence[Any]) -> None:
        self._dumper = self._dumper or Transformer(self)
        dumped = self._dumper.dump_sequence(values, [PyFormat.TEXT] * len(values))
        name = self._names.get(sql) or self._prepare(sql)
        self._posted.append(partial(self.pgconn.send_query_prepared, name, dumped))

    def change(self, sql: str, values: Sequence[Any]) -> int:
        self.post(sql, values)
        return self._send_posted().command_tuples or 0

    def texts(self, sql: str, values: Sequence[Any]) -> list[tuple[str, ...]]:
        self.post(sql, values)
        result = self._send_posted()
        return [
            tuple(bytes(result.get_value(row, column) or b"").decode() for column in range(result.nfields))
            for row in range(result.ntuples)
        ]

    def flush(self) -> None:
        if self._posted:
            self._send_posted()

    def cursor(self, *args: Any, **kwargs: Any) -> Any:
        self.flush()  # every other statement starts here
        return super().cursor(*args, **kwargs)

    def commit(self) -> None:
        self.flush()
        super().commit()
        self.is_patient = False

    def rollback(self) -> None:
        self._posted, self.is_patient = [], False
        if not self.closed:  # or its error would hide the one that closed it
            super().rollback()

    def wait(self, gen: PQGen[_T], *args: Any, **kwargs: Any) -> _T:
        return super().wait(gen, *args, **kwargs) if self.is_patient else super().wait(self._hurried(gen), 1)

    def _hurried(self, talk: PQGen[_T]) -> PQGen[_T]:
        """A frozen server still answers TCP's keep-alives. This is resumed once a second while it is silent."""
        try:
            wanted, silent = next(talk), 0
            while silent < SILENT_SECONDS:
                ready = yield wanted
                wanted, silent = talk.send(ready), 0 if ready else silent + 1
        except StopIteration as end:
            value: _T = end.value
            return value
        self.close()
        raise psycopg.OperationalError(f"the server has not answered for {SILENT_SECONDS} s")

    def _prepare(self, sql: str) -> bytes:
        """Named by its text, so that behind a pooler that mixes connections a name never runs another statement."""
        name = hashlib.sha256(sql.encode()).hexdigest()[:32].encode()
        self._exchange([partial(self.pgconn.send_prepare, name, sql.encode())])
        self._names[sql] = name
        return name

    def _send_posted(self) -> PGresult:
        commands, self._posted = self._posted, []
        return self._exchange(commands)

    def _exchange(self, commands: list[_Command]) -> PGresult:
        """Returns the last result, or raises the first error."""
        try:
            results = self.wait(self._talk(commands))
        except BaseException:
            self.close()  # it was left in the middle of a pipeline
            raise
        for result in results:
            if result.status not in (ExecStatus.COMMAND_OK, ExecStatus.TUPLES_OK):
                raise error_from_result(result)
        return results[-1]

    def _talk(self, commands: list[_Command]) -> PQGen[list[PGresult]]:
        server, results = self.pgconn, list[PGresult | None]()
        server.enter_pipeline_mode()
        for send in commands:
            send()
        server.pipeline_sync()
        while server.flush():
            if (yield Wait.RW) & Ready.R:  # or both sides could wait, each with a full buffer
                server.consume_input()
        while len(results) <= 2 * len(commands):  # a result and a None for each, and then the mark of the sync
            if not server.is_busy():
                results.append(server.get_result())
            elif (yield Wait.R):
                server.consume_input()
        if not (mark := results.pop()) or mark.status != ExecStatus.PIPELINE_SYNC:
            raise psycopg.OperationalError("the connection was lost")
        server.exit_pipeline_mode()
        return [result for result in results if result]
