"""The PostgreSQL driver: connecting, locking, and sending the call path's statements in a pipeline.

Every write sees what SQLite would show it: nothing that it depends on changes before it commits. A write that names
its locks runs beside those that name others, and one that names none runs alone. They are advisory locks, all taken at
the start and in order, so nodes do not deadlock.
"""

import hashlib
import os
from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any, TypeVar, cast

import sqlalchemy as sa

from counterfoil.errors import ConfigError, StorageError, Unreachable
from counterfoil.home import Home
from counterfoil.telemetry import logs

try:
    import psycopg
    from psycopg.abc import PQGen
    from psycopg.adapt import PyFormat, Transformer
    from psycopg.errors import error_from_result
    from psycopg.pq import ExecStatus
    from psycopg.pq.abc import PGresult
    from psycopg.types.string import StrDumperUnknown
    from psycopg.waiting import Ready, Wait
except ImportError:
    raise ConfigError('PostgreSQL needs the extra: run pip install ".[postgres]" in Counterfoil\'s folder.') from None

MAX_SILENT_SECONDS = 20
MIN_MASKED_PASSWORD = 12  # A shorter one, like "postgres", may also be an ordinary word of the log.

# With these, a server that has vanished is noticed within seconds. The URL may override them.
_DEFAULT_PARAMETERS = {
    "application_name": "counterfoil",
    "connect_timeout": "5",
    "keepalives_idle": "5",
    "keepalives_interval": "2",
    "tcp_user_timeout": "15000",
}
# A node that freezes inside a transaction is cut off, or its locks would stop the others.
_WRITE_TIMEOUTS = "SET LOCAL lock_timeout = '5s'; SET LOCAL idle_in_transaction_session_timeout = '10s';"
# An intent or a receipt must survive a crash of the database, whatever the server's default.
_MAKE_DURABLE = "set_config('synchronous_commit', replace(current_setting('synchronous_commit'), 'off', 'on'), true)"
# The timeout keeps one locked table from tying up the threads that read all the others.
_BEGIN_READING = "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY; SET LOCAL lock_timeout = '2s'"
_STATEMENT_ERROR_CLASSES = ("22", "23", "54")  # In SQLSTATE: bad data, a constraint, something too large.
_EVERYTHING = ""  # The name of the lock that every write takes, shared or alone.

_T = TypeVar("_T")
_Command = Callable[[], None]


class _NotConnected(psycopg.OperationalError):
    pass


class _DumperWithoutNul(StrDumperUnknown):
    """PostgreSQL takes no NUL in text. A name that holds one must find nothing, and not be an error."""

    def dump(self, obj: str) -> bytes:
        return obj.replace("\0", "\ufffd").encode()


class _Connection(psycopg.Connection[Any]):
    """Runs prepared statements through libpq's pipeline mode, and gives up on a server that has frozen.

    psycopg's own `pipeline()` would be shorter, but it costs 17% to 27% more CPU for each action. Side by side on a
    local PostgreSQL 15, the whole gateway took 2.87 ms with it and 2.45 ms without, for 32 callers.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.no_timeout = False
        """Until this transaction ends, the server may take as long as it likes."""
        self._enqueued: list[_Command] = []
        self._statement_names: dict[str, bytes] = {}
        self._dumper: psycopg.abc.Transformer | None = None

    def enqueue(self, sql: str, values: Sequence[Any]) -> None:
        if self._dumper is None:
            self._dumper = Transformer(self)
        dumped = self._dumper.dump_sequence(values, [PyFormat.TEXT] * len(values))
        name = self._statement_names.get(sql) or self._prepare(sql)
        self._enqueued.append(partial(self.pgconn.send_query_prepared, name, dumped))

    def count_changed(self, sql: str, values: Sequence[Any]) -> int:
        self.enqueue(sql, values)
        return self._send_enqueued().command_tuples or 0

    def fetch_text(self, sql: str, values: Sequence[Any]) -> list[tuple[str, ...]]:
        self.enqueue(sql, values)
        result = self._send_enqueued()
        rows = []
        for row in range(result.ntuples):
            fields = [result.get_value(row, column) or b"" for column in range(result.nfields)]
            rows.append(tuple(bytes(field).decode() for field in fields))
        return rows

    def flush(self) -> None:
        if self._enqueued:
            self._send_enqueued()

    def cursor(self, *args: Any, **kwargs: Any) -> Any:
        self.flush()  # Every statement that is not prepared starts here, and must come after the enqueued ones.
        return super().cursor(*args, **kwargs)

    def commit(self) -> None:
        self.flush()
        super().commit()
        self.no_timeout = False

    def rollback(self) -> None:
        self._enqueued = []
        self.no_timeout = False
        if not self.closed:  # Or its error would hide the one that closed the connection.
            super().rollback()

    def wait(self, gen: PQGen[_T], *args: Any, **kwargs: Any) -> _T:
        """psycopg does all its I/O through this method, by generators that yield what they wait for."""
        if self.no_timeout:
            return super().wait(gen, *args, **kwargs)
        return super().wait(self._with_timeout(gen), 1)

    def _with_timeout(self, exchange: PQGen[_T]) -> PQGen[_T]:
        """A frozen server still answers TCP's keep-alives. While it is silent, `wait` resumes this once a second."""
        silent_seconds = 0
        try:
            awaited = next(exchange)
            while silent_seconds < MAX_SILENT_SECONDS:
                ready = yield awaited
                awaited = exchange.send(ready)
                silent_seconds = 0 if ready else silent_seconds + 1
        except StopIteration as end:
            value: _T = end.value
            return value
        self.close()
        raise psycopg.OperationalError(f"the server has not answered for {MAX_SILENT_SECONDS} s")

    def _prepare(self, sql: str) -> bytes:
        """The name is a hash of the text, so that behind a connection pooler it can never mean another statement."""
        name = hashlib.sha256(sql.encode()).hexdigest()[:32].encode()
        self._send([partial(self.pgconn.send_prepare, name, sql.encode())])
        self._statement_names[sql] = name
        return name

    def _send_enqueued(self) -> PGresult:
        commands = self._enqueued
        self._enqueued = []
        return self._send(commands)

    def _send(self, commands: list[_Command]) -> PGresult:
        """One round trip. Returns the last result, or raises the first error."""
        try:
            results = self.wait(self._pipeline_exchange(commands))
        except BaseException:
            self.close()  # It was left in the middle of a pipeline.
            raise
        for result in results:
            if result.status not in (ExecStatus.COMMAND_OK, ExecStatus.TUPLES_OK):
                raise error_from_result(result)
        return results[-1]

    def _pipeline_exchange(self, commands: list[_Command]) -> PQGen[list[PGresult]]:
        libpq = self.pgconn
        libpq.enter_pipeline_mode()
        for send in commands:
            send()
        libpq.pipeline_sync()
        while libpq.flush():
            ready = yield Wait.RW
            if ready & Ready.R:  # Read meanwhile, or both sides could wait with full buffers.
                libpq.consume_input()

        expected = 2 * len(commands) + 1  # A result and a None for each command, and then the result of the sync.
        results: list[PGresult | None] = []
        while len(results) < expected:
            if not libpq.is_busy():
                results.append(libpq.get_result())
                continue
            ready = yield Wait.R
            if ready:
                libpq.consume_input()
        sync = results.pop()
        if not sync or sync.status != ExecStatus.PIPELINE_SYNC:
            raise psycopg.OperationalError("the connection was lost")
        libpq.exit_pipeline_mode()
        return [result for result in results if result]


def create_engine(home: Home) -> sa.Engine:
    parameters = _DEFAULT_PARAMETERS | _parse_url(home.database_url or "") | {"client_encoding": "utf8"}
    if _has_several_hosts(parameters):
        # Otherwise libpq takes the first, even a standby. With one host, a read-only database is better than none:
        # it still checks tokens, and can be backed up.
        parameters.setdefault("target_session_attrs", "read-write")
    password = parameters.get("password", "")
    if len(password) >= MIN_MASKED_PASSWORD:
        logs.hide([password])

    engine = sa.create_engine(
        "postgresql+psycopg://",
        creator=lambda: _connect(parameters),
        hide_parameters=True,
        pool_size=6,
        max_overflow=-1,
        use_native_hstore=False,
    )

    @sa.event.listens_for(engine, "handle_error")
    def reconnect_if_read_only(context: sa.engine.ExceptionContext) -> None:
        """For statements outside `transaction`, such as the renewal of a lease."""
        if is_read_only(context.original_exception):
            context.is_disconnect = True

    return engine


def _connect(parameters: dict[str, str]) -> _Connection:
    try:
        address = psycopg.conninfo.make_conninfo(**parameters)
        # If psycopg prepared statements of its own, each rollback would drop ours with them.
        connection = _Connection.connect(address, autocommit=True, prepare_threshold=None)
    except psycopg.OperationalError as error:
        raise _NotConnected(str(error)) from None
    connection.adapters.register_dumper(str, _DumperWithoutNul)
    encoding = connection.info.parameter_status("server_encoding")
    if encoding not in ("UTF8", "SQL_ASCII"):
        connection.close()
        raise StorageError(f"The database's encoding is {encoding}. Create it with ENCODING 'UTF8'.")
    return connection


def _has_several_hosts(parameters: dict[str, str]) -> bool:
    hosts = parameters.get("host") or parameters.get("hostaddr") or os.environ.get("PGHOST", "")
    return "," in hosts


def _parse_url(url: str) -> dict[str, str]:
    """libpq reads it, so that all its options work. Its own errors are not shown, since they quote the password."""
    invalid = ConfigError(
        "The database URL is not valid. Write it like postgresql://user:password@host:5432/database, "
        "with any of @ / % in the password percent-encoded."
    )
    scheme, _, rest = url.strip().partition("://")
    if scheme.partition("+")[0] not in ("postgresql", "postgres"):
        raise invalid
    try:
        parameters = psycopg.conninfo.conninfo_to_dict(f"postgresql://{rest}")
    except psycopg.Error:
        raise invalid from None
    if "@" in str(parameters.get("host")) or "@" in str(parameters.get("dbname")):  # Part of the password.
        raise invalid
    return {name: str(value) for name, value in parameters.items()}


def begin(connection: sa.Connection, writes: bool, locks: Collection[str] | None, no_timeout: bool) -> None:
    if writes and _is_read_only_session(_raw(connection)):
        # A session stays read-only after the database has become writable, and only a new one can tell.
        connection.engine.dispose()
        connection.invalidate()
    raw = _raw(connection)
    if writes:
        raw.no_timeout = no_timeout  # It may have to wait long for its locks.
        node = connection.engine.get_execution_options().get("node")
        connection.exec_driver_sql(_begin_writing(node, locks, no_timeout))
    else:
        raw.no_timeout = False
        connection.exec_driver_sql(_BEGIN_READING)
        raw.no_timeout = no_timeout


def _raw(connection: sa.Connection) -> _Connection:
    return cast(_Connection, connection.connection.dbapi_connection)


def _is_read_only_session(raw: _Connection) -> bool:
    return not raw.closed and raw.info.parameter_status("default_transaction_read_only") == "on"


def _begin_writing(node: str | None, locks: Collection[str] | None, no_timeout: bool) -> str:
    functions = [_MAKE_DURABLE]
    if node:
        functions.append(f"pg_advisory_xact_lock_shared({_node_lock_id(node)})")
    if locks is None:
        functions.append(f"pg_advisory_xact_lock({_lock_id(_EVERYTHING)})")
    else:
        functions.append(f"pg_advisory_xact_lock_shared({_lock_id(_EVERYTHING)})")
        for lock_id in sorted(map(_lock_id, locks)):
            functions.append(f"pg_advisory_xact_lock({lock_id})")
    timeouts = "" if no_timeout else _WRITE_TIMEOUTS
    return f"BEGIN ISOLATION LEVEL READ COMMITTED; {timeouts} SELECT {', '.join(functions)}"


def mark_writes(engine: sa.Engine, node: str) -> None:
    """From now on each write holds a lock named after this node, by which `terminate_writes` can find it."""
    engine.update_execution_options(node=node)


def terminate_writes(connection: sa.Connection, node: str) -> None:
    """No timeout ends a write whose node stopped in the middle of a message, and its locks would stop the others."""
    holds_lock = f"locktype = 'advisory' AND (classid::bigint << 32 | objid::bigint) = {_node_lock_id(node)}"
    connection.exec_driver_sql(f"SELECT pg_terminate_backend(pid) FROM pg_locks WHERE {holds_lock}")


def is_outage(error: BaseException | None) -> bool:
    if isinstance(error, psycopg.DataError):
        return False
    sqlstate = getattr(error, "sqlstate", None) or ""
    return not sqlstate.startswith(_STATEMENT_ERROR_CLASSES)


def is_read_only(error: BaseException | None) -> bool:
    return isinstance(error, psycopg.errors.ReadOnlySqlTransaction)


def storage_error(error: BaseException | None, message: str) -> StorageError:
    if isinstance(error, _NotConnected):
        return Unreachable(message)
    return StorageError(message)


def _node_lock_id(node: str) -> int:
    return _lock_id(f"node {node}")


def _lock_id(name: str) -> int:
    """An advisory lock is a signed 64-bit number. Seven bytes are always positive."""
    hashed = hashlib.sha256(f"counterfoil {name}".encode(errors="replace")).digest()
    return int.from_bytes(hashed[:7])
