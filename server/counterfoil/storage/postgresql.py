"""How PostgreSQL is opened and locked.

Every write sees what SQLite would show it: nothing that it depends on changes before it commits. A write that names
its locks runs beside those that name others, and one that names none runs alone. All are taken at the start and in
order, so nodes do not deadlock.
"""

import hashlib
import os
from collections.abc import Collection
from typing import cast

import sqlalchemy as sa

from counterfoil.errors import ConfigError, StorageError, Unreachable
from counterfoil.home import Home
from counterfoil.telemetry import logs

try:
    import psycopg
    from psycopg.types.string import StrDumperUnknown

    from counterfoil.storage.pipeline import Pipeline
except ImportError:
    raise ConfigError('PostgreSQL needs the extra: run pip install ".[postgres]" in Counterfoil\'s folder.') from None

# So that a server which has vanished is noticed within seconds. The URL may say otherwise.
_DEFAULTS = {
    "application_name": "counterfoil",
    "connect_timeout": "5",
    "keepalives_idle": "5",
    "keepalives_interval": "2",
    "tcp_user_timeout": "15000",
}
# A node that freezes inside a transaction is cut off, or its locks would stop the others.
_TIMEOUTS = "SET LOCAL lock_timeout = '5s'; SET LOCAL idle_in_transaction_session_timeout = '10s';"
# An intent or a receipt must survive a crash of the database, whatever its default.
_DURABLE = "set_config('synchronous_commit', replace(current_setting('synchronous_commit'), 'off', 'on'), true)"
# One locked table must not keep the threads that read all the others.
_BEGIN_READING = "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY; SET LOCAL lock_timeout = '2s'"
_FAULTS_OF_A_JOB = ("22", "23", "54")  # SQLSTATE classes: bad data, a constraint, something too large


class _NotConnected(psycopg.OperationalError):
    pass


class _WithoutNul(StrDumperUnknown):
    """PostgreSQL takes no NUL. A name that holds one must find nothing, and not be an error."""

    def dump(self, obj: str) -> bytes:
        return obj.replace("\0", "\ufffd").encode()


def create_engine(home: Home) -> sa.Engine:
    parameters = _DEFAULTS | _parameters(home.database_url or "") | {"client_encoding": "utf8"}
    if _has_several_hosts(parameters):
        parameters.setdefault("target_session_attrs", "read-write")  # or libpq takes the first, even a standby
    if password := parameters.get("password"):
        logs.hide([password] if len(password) >= 12 else [])  # a short one, like "postgres", is also a word

    def connect() -> Pipeline:
        try:
            # If psycopg had prepared statements of its own, each rollback would drop ours with them.
            connection = Pipeline.connect(
                psycopg.conninfo.make_conninfo(**parameters), autocommit=True, prepare_threshold=None
            )
        except psycopg.OperationalError as error:
            raise _NotConnected(str(error)) from None
        connection.adapters.register_dumper(str, _WithoutNul)
        if (encoding := connection.info.parameter_status("server_encoding")) not in ("UTF8", "SQL_ASCII"):
            connection.close()
            raise StorageError(f"The database's encoding is {encoding}. Create it with ENCODING 'UTF8'.")
        return connection

    engine = sa.create_engine(
        "postgresql+psycopg://",
        creator=connect,
        hide_parameters=True,
        pool_size=6,
        max_overflow=-1,
        use_native_hstore=False,
    )

    @sa.event.listens_for(engine, "handle_error")
    def reconnect_if_read_only(context: sa.engine.ExceptionContext) -> None:
        """For statements outside `transaction`, such as a lease's."""
        if is_read_only(context.original_exception):
            context.is_disconnect = True

    return engine


def _has_several_hosts(parameters: dict[str, str]) -> bool:
    """With one host, a read-only database is better than none: it still checks tokens, and can be backed up."""
    hosts = parameters.get("host") or parameters.get("hostaddr") or os.environ.get("PGHOST", "")
    return "," in hosts


def _parameters(url: str) -> dict[str, str]:
    """Read by libpq, so that all its options work. Its own errors would quote the password."""
    scheme, _, rest = url.strip().partition("://")
    try:
        if scheme.partition("+")[0] in ("postgresql", "postgres"):
            given = psycopg.conninfo.conninfo_to_dict(f"postgresql://{rest}")
            if "@" not in str(given.get("host")) and "@" not in str(given.get("dbname")):
                return {name: str(value) for name, value in given.items()}
    except psycopg.Error:
        pass
    raise ConfigError(
        "The database URL is not valid. Write it like postgresql://user:password@host:5432/database, "
        "with any of @ / % in the password percent-encoded."
    )


def begin(connection: sa.Connection, writes: bool, locks: Collection[str] | None, patient: bool) -> None:
    if writes and _is_read_only_session(_driver(connection)):
        # A session stays so after the database has become writable, and only a new one can tell.
        connection.engine.dispose()
        connection.invalidate()
    driver = _driver(connection)
    node = connection.get_execution_options().get("node")
    driver.is_patient = patient and writes
    connection.exec_driver_sql(_begin_writing(node, locks, patient) if writes else _BEGIN_READING)
    driver.is_patient = patient


def _driver(connection: sa.Connection) -> Pipeline:
    return cast(Pipeline, connection.connection.dbapi_connection)


def _is_read_only_session(driver: Pipeline) -> bool:
    return not driver.closed and driver.info.parameter_status("default_transaction_read_only") == "on"


def _begin_writing(node: str | None, locks: Collection[str] | None, patient: bool) -> str:
    taken = [f"pg_advisory_xact_lock_shared({_mark_of(node)})"] if node else []
    taken += [f"pg_advisory_xact_lock{'' if locks is None else '_shared'}({_number('')})"]
    taken += [f"pg_advisory_xact_lock({number})" for number in sorted(map(_number, locks or ()))]
    return f"BEGIN ISOLATION LEVEL READ COMMITTED; {'' if patient else _TIMEOUTS} SELECT {_DURABLE}, {', '.join(taken)}"


def mark_writes(engine: sa.Engine, node: str) -> None:
    """From now on, each holds a lock by which `end_writes` can find it."""
    engine.update_execution_options(node=node)


def end_writes(connection: sa.Connection, node: str) -> None:
    """No timeout ends a write whose node stopped in the middle of a message, and its locks would stop the others."""
    held = f"locktype = 'advisory' AND (classid::bigint << 32 | objid::bigint) = {_mark_of(node)}"
    connection.exec_driver_sql(f"SELECT pg_terminate_backend(pid) FROM pg_locks WHERE {held}")


def is_outage(error: BaseException | None) -> bool:
    state = getattr(error, "sqlstate", None) or ""
    return not (state.startswith(_FAULTS_OF_A_JOB) or isinstance(error, psycopg.DataError))


def is_read_only(error: BaseException | None) -> bool:
    return isinstance(error, psycopg.errors.ReadOnlySqlTransaction)


def fault(error: BaseException | None, message: str) -> StorageError:
    return Unreachable(message) if isinstance(error, _NotConnected) else StorageError(message)


def _mark_of(node: str) -> int:
    return _number(f"node {node}")


def _number(lock: str) -> int:
    return int.from_bytes(hashlib.sha256(f"counterfoil {lock}".encode(errors="replace")).digest()[:7])
