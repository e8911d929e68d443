"""A session's hook events, kept in the home until its turns have been judged and can no longer back a recap.

Every tool call starts a process that appends here, so this module imports little. It cannot know yet what a policy
masks, so each event is encrypted whole. A session has a file for each day, and old files are deleted.
"""

import json
import math
import os
import time
from binascii import a2b_base64, b2a_base64
from contextlib import suppress
from pathlib import Path
from typing import Any
from zlib import crc32

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

KEPT_SECONDS = 7 * 86400
MAX_TEXT = 32_000
CUT_MARK = "\n[counterfoil cut this text]\n"

_SHORTEST_KEPT_SECONDS = 3600  # A turn that is still going needs its events.
_DEEPEST = 40
_NONCE_BYTES = 12


class Journal:
    def __init__(self, home: Path, assistant: str, session: str) -> None:
        """Raises OSError if the home cannot be written."""
        self._folder = home / "hooks"
        home.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._folder.mkdir(mode=0o700, exist_ok=True)
        self._cipher = AESGCM(_read_key(self._folder))
        # Two sessions may share a checksum, and so a file. An event decrypts only for its own session.
        self._session = json.dumps([assistant, session]).encode()
        self._name = f"{assistant}-{crc32(self._session):08x}"

    def append(self, event: dict[str, Any]) -> None:
        now = time.time()
        nonce = os.urandom(_NONCE_BYTES)
        encrypted = self._cipher.encrypt(nonce, json.dumps([now, event]).encode(), self._session)
        # It starts with a line break, so that an earlier line which a full disk cut off spoils only itself.
        line = b"\n" + b2a_base64(nonce + encrypted, newline=False)
        path = self._folder / f"{self._name}.{time.strftime('%Y-%m-%d', time.gmtime(now))}.events"
        descriptor = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
        try:
            if os.write(descriptor, line) < len(line):  # One write, so that parallel hooks cannot mix their lines.
                raise OSError(f"{path} could not be written in full.")
        finally:
            os.close(descriptor)

    def read(self) -> list[tuple[float, dict[str, Any]]]:
        """Each event with the time when it was recorded, oldest first."""
        events = []
        for path in sorted(self._folder.glob(f"{self._name}.*.events")):
            for line in path.read_bytes().split():
                with suppress(InvalidTag, ValueError):
                    data = a2b_base64(line)
                    plain = self._cipher.decrypt(data[:_NONCE_BYTES], data[_NONCE_BYTES:], self._session)
                    recorded_at, event = json.loads(plain)
                    events.append((recorded_at, event))
        return events


def drop_old_events(home: Path, keep_seconds: float = KEPT_SECONDS) -> None:
    oldest_kept = time.time() - max(_SHORTEST_KEPT_SECONDS, min(keep_seconds, KEPT_SECONDS))
    for path in (home / "hooks").glob("*.events"):
        with suppress(FileNotFoundError):  # Another process has just deleted it.
            if path.stat().st_mtime < oldest_kept:
                path.unlink()


def shortened(value: Any, longest: int = MAX_TEXT, depth: int = 0) -> Any:
    """A copy without the middle of any long text. A command reports how it ended at the start or the end."""
    if isinstance(value, str) and len(value) > longest:
        edge = (longest - len(CUT_MARK)) // 2
        return value[:edge] + CUT_MARK + value[-edge:]
    if depth > _DEEPEST or (isinstance(value, float) and not math.isfinite(value)):
        return None
    if isinstance(value, dict):
        return {key: shortened(item, longest, depth + 1) for key, item in value.items()}
    if isinstance(value, list):
        return [shortened(item, longest, depth + 1) for item in value]
    return value


def _read_key(folder: Path) -> bytes:
    """The first hook makes it. A link appears whole or not at all, so parallel hooks all end up with the same key."""
    path = folder / "key"
    if not path.exists():
        draft = folder / f"key.{os.urandom(8).hex()}"
        try:
            with os.fdopen(os.open(draft, os.O_WRONLY | os.O_CREAT, 0o600), "wb") as file:
                file.write(os.urandom(32))
                file.flush()
                os.fsync(file.fileno())
            with suppress(FileExistsError):
                os.link(draft, path)
        finally:
            draft.unlink(missing_ok=True)
    key = path.read_bytes()
    if len(key) != 32:
        raise OSError(f"{path} is damaged. Delete it.")
    return key
