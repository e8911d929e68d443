"""The folder that holds a gateway's state, readable by its owner only."""

import fcntl
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from platformdirs import user_data_path

from counterfoil.errors import Problem


@dataclass(frozen=True)
class Home:
    path: Path

    @classmethod
    def locate(cls, given: Path | None = None) -> "Home":
        path = given or os.environ.get("COUNTERFOIL_HOME") or user_data_path("counterfoil")
        return cls(Path(path).expanduser().absolute())

    @property
    def database(self) -> Path:
        return self.path / "counterfoil.db"

    @property
    def keys(self) -> Path:
        return self.path / "keys.json"

    @property
    def nodes(self) -> Path:
        return self.path / "nodes"

    def create(self) -> None:
        try:
            self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
            if not any(self.path.iterdir()):  # a folder that holds other things keeps its permissions
                self.path.chmod(0o700)
            create_private(self.database)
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
    folder = os.open(path.parent, os.O_RDONLY)
    try:
        os.fsync(folder)
    finally:
        os.close(folder)
