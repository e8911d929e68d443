"""The folder that holds a gateway's state, readable by its owner only."""

import fcntl
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

from platformdirs import user_data_path

from counterfoil.errors import Problem


@dataclass(frozen=True)
class Home:
    path: Path
    database_url: str | None = field(default=None, repr=False)
    """PostgreSQL, in place of the SQLite file."""
    keys_file: Path | None = None
    keys_text: str | None = field(default=None, repr=False)
    sqlite_name: str = "counterfoil.db"

    @classmethod
    def locate(cls, given: Path | None = None) -> "Home":
        path = given or os.environ.get("COUNTERFOIL_HOME") or user_data_path("counterfoil")
        keys_file = os.environ.get("COUNTERFOIL_KEYS_FILE")
        keys_text = os.environ.get("COUNTERFOIL_KEYS")
        if keys_file and keys_text:
            raise Problem("invalid_option", "Both COUNTERFOIL_KEYS_FILE and COUNTERFOIL_KEYS are set. Unset one.")
        return cls(
            path=_absolute(path),
            database_url=os.environ.get("COUNTERFOIL_DATABASE_URL") or None,
            keys_file=_absolute(keys_file) if keys_file else None,
            keys_text=keys_text or None,
        )

    @property
    def database(self) -> Path:
        return self.path / self.sqlite_name

    def left_by_moves(self) -> list["Home"]:
        """A home for each SQLite file that `counterfoil move` has kept here."""
        return [replace(self, database_url=None, sqlite_name=file.name) for file in self.path.glob("moved-*.db")]

    @property
    def keys(self) -> Path:
        return self.keys_file or self.path / "keys.json"

    @property
    def next_keys(self) -> Path:
        """Where a rotation of the storage key keeps the new keys, until the database is encrypted with them."""
        return self.path / "keys.next.json"

    @property
    def has_own_keys(self) -> bool:
        """False if the user supplies them. Those are only ever read."""
        return not (self.keys_text or self.keys_file)

    @property
    def has_keys(self) -> bool:
        """If not, they are generated. That never happens for keys that the user named, even if the file is missing."""
        return bool(self.keys_text or self.keys_file) or self.keys.exists()

    @property
    def _postgresql_marker(self) -> Path:
        return self.path / "uses-postgresql"

    def check_database_is_named(self) -> None:
        """A command that forgot the URL would start an empty SQLite file, and make tokens that work nowhere."""
        if not self.database_url and self._postgresql_marker.exists() and not self.database.exists():
            raise Problem(
                "invalid_home",
                f"{self.path} keeps its state in PostgreSQL. Set COUNTERFOIL_DATABASE_URL or, to start afresh on "
                f"SQLite, delete {self._postgresql_marker}.",
            )

    @property
    def nodes(self) -> Path:
        """The folder in which each running node keeps a locked file."""
        return self.path / "nodes"

    def create(self) -> None:
        self.check_database_is_named()
        try:
            self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
            if not any(self.path.iterdir()):  # A folder that holds other things keeps its permissions.
                self.path.chmod(0o700)
            create_private(self._postgresql_marker if self.database_url else self.database)
        except OSError as error:
            message = f"Cannot keep state in {self.path}: {error.strerror}. Choose another folder with --home."
            raise Problem("invalid_home", message) from None

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Holds off other processes that would migrate the database or change the keys."""
        descriptor = os.open(self.path / "lock", os.O_CREAT | os.O_RDWR, 0o600)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            yield
        finally:
            os.close(descriptor)


def _absolute(path: str | Path) -> Path:
    return Path(path).expanduser().absolute()


def create_private(path: Path) -> None:
    # An existing file is left unopened: closing it would drop this process's SQLite locks on it.
    if not path.exists():
        path.touch(mode=0o600)


def write_private(path: Path, text: str) -> None:
    """Replaces a file whole and durably, or not at all."""
    descriptor, temporary = tempfile.mkstemp(dir=path.parent, prefix=f".{path.name}.")
    with os.fdopen(descriptor, "w", encoding="utf-8") as file:
        file.write(text)
        file.flush()
        os.fsync(descriptor)
    Path(temporary).replace(path)
    sync_to_disk(path.parent)


def sync_to_disk(*paths: Path) -> None:
    """Files or folders. A new name in a folder is durable only once the folder has been synced."""
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
