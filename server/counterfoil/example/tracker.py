"""A small task tracker, kept in its own SQLite file in the gateway's home."""

import re
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Annotated, Any, Literal

from pydantic import Field

from counterfoil import ToolError, tool
from counterfoil.home import Home, create_private

Task = dict[str, Any]
TaskId = Annotated[str, Field(description="Such as T-1")]
Title = Annotated[str, Field(min_length=1, max_length=500)]
TaskStatus = Literal["open", "done"]

_FIRST_TASKS = ("Renew the TLS certificate", "Write the release notes", "Archive last year's invoices")
_COLUMNS = "'T-' || number AS id, title, status"


@tool(require_receipt=False)
def list_tasks(
    query: str = "", status: TaskStatus | None = None, limit: Annotated[int, Field(ge=1, le=500)] = 50
) -> Task:
    """List tasks, oldest first. `query` matches part of a title."""
    with _tracker() as database:
        rows = database.execute(
            f"SELECT {_COLUMNS} FROM tasks WHERE instr(lower(title), lower(?)) AND status = coalesce(?, status) "
            "AND status != 'deleted' ORDER BY number LIMIT ?",
            (query, status, limit),
        )
        return {"tasks": [dict(row) for row in rows]}


@tool(require_receipt=False)
def get_task(task_id: TaskId) -> Task:
    """Get one task, even a deleted one."""
    with _tracker() as database:
        return _find(database, task_id)


@tool(require_receipt=True)
def create_task(title: Title) -> Task:
    """Create a task."""
    with _tracker() as database:
        number = database.execute("INSERT INTO tasks (title) VALUES (?)", (title,)).lastrowid
        return _find(database, f"T-{number}")


@tool(require_receipt=True)
def update_task(task_id: TaskId, title: Title | None = None, status: TaskStatus | None = None) -> Task:
    """Change a task's title or status."""
    with _tracker() as database:
        if _find(database, task_id)["status"] == "deleted":
            raise ToolError(f"Task {task_id} is deleted.")
        database.execute(
            "UPDATE tasks SET title = coalesce(?, title), status = coalesce(?, status) WHERE number = ?",
            (title, status, _number(task_id)),
        )
        return _find(database, task_id)


@tool(require_receipt=True)
def delete_task(task_id: TaskId) -> Task:
    """Delete a task."""
    with _tracker() as database:
        _find(database, task_id)
        database.execute("UPDATE tasks SET status = 'deleted' WHERE number = ?", (_number(task_id),))
        return _find(database, task_id)


def _number(task_id: str) -> int | None:
    return int(task_id[2:]) if re.fullmatch(r"T-[1-9][0-9]{0,17}", task_id) else None


def _find(database: sqlite3.Connection, task_id: str) -> Task:
    row = database.execute(f"SELECT {_COLUMNS} FROM tasks WHERE number = ?", (_number(task_id),)).fetchone()
    if row is None:
        raise ToolError(f"There is no task {task_id}.")
    return dict(row)


@contextmanager
def _tracker() -> Iterator[sqlite3.Connection]:
    path = Home.locate().path / "example-tasks.db"
    create_private(path)
    with closing(sqlite3.connect(path, timeout=30, isolation_level=None)) as database, database:
        database.row_factory = sqlite3.Row
        database.execute("BEGIN IMMEDIATE")
        if not database.execute("SELECT 1 FROM sqlite_master WHERE name = 'tasks'").fetchone():
            database.execute(
                "CREATE TABLE tasks (number INTEGER PRIMARY KEY, title TEXT NOT NULL, "
                "status TEXT NOT NULL DEFAULT 'open')"
            )
            database.executemany("INSERT INTO tasks (title) VALUES (?)", [(title,) for title in _FIRST_TASKS])
        yield database
