"""Add labels, kept replies, the columns by which runs are filtered and exported, and several requests to a run"""

import json

import sqlalchemy as sa
from alembic import op

revision = "0007"
down_revision = "0006"

TEXT = sa.String().with_variant(sa.String(collation="C"), "postgresql")  # ids must sort by time


def upgrade() -> None:
    op.create_table(
        "labels",
        sa.Column("run", TEXT, nullable=False),
        sa.Column("client", TEXT, nullable=False),
        sa.Column("label", TEXT, nullable=False),
        sa.Column("passages", TEXT, nullable=True),
        sa.ForeignKeyConstraint(["run"], ["runs.id"], name=op.f("fk_labels_run")),
        sa.PrimaryKeyConstraint("run", name=op.f("pk_labels")),
    )
    op.create_index(op.f("ix_labels_client"), "labels", ["client"], unique=False)

    op.add_column("runs", sa.Column("status", TEXT, nullable=True))
    op.add_column("runs", sa.Column("code", TEXT, nullable=True))
    op.add_column("runs", sa.Column("has_withheld", sa.Boolean(), nullable=True))
    op.add_column("runs", sa.Column("chat", sa.JSON(none_as_null=True), nullable=True))
    _fill_filter_columns()
    op.create_index(op.f("ix_runs_status_id"), "runs", ["status", "id"], unique=False)
    op.create_index(op.f("ix_runs_code_id"), "runs", ["code", "id"], unique=False)
    has_withheld = sa.text("has_withheld")
    op.create_index("ix_withheld", "runs", ["id"], sqlite_where=has_withheld, postgresql_where=has_withheld)

    op.create_table(
        "replies",
        sa.Column("key", TEXT, nullable=False),
        sa.Column("content", TEXT, nullable=False),
        sa.Column("expires_at", sa.DateTime(timezone=True), nullable=False),
        sa.PrimaryKeyConstraint("key", name=op.f("pk_replies")),
    )
    op.create_index(op.f("ix_replies_expires_at"), "replies", ["expires_at"], unique=False)

    op.add_column("turns", sa.Column("id", TEXT, nullable=True))
    op.execute("UPDATE turns SET id = run")
    with op.batch_alter_table("turns") as turns:
        turns.drop_constraint(op.f("pk_turns"), type_="primary")
        turns.alter_column("id", existing_type=TEXT, nullable=False)
        turns.create_primary_key(op.f("pk_turns"), ["id"])
    op.create_index(op.f("ix_turns_run"), "turns", ["run"], unique=False)


def _fill_filter_columns() -> None:
    names = ("id", "verdict", "withheld", "status", "code")
    runs = sa.table("runs", *map(sa.column, names), sa.column("has_withheld", sa.Boolean()))
    connection = op.get_bind()
    connection.execute(runs.update().where(sa.cast(runs.c.withheld, sa.Text) != "[]"), {"has_withheld": True})

    # As bytes on SQLite, where damaged text would otherwise stop the query.
    raw = sa.LargeBinary if connection.dialect.name == "sqlite" else sa.Text
    judged = sa.select(runs.c.id, sa.cast(runs.c.verdict, raw)).where(runs.c.verdict.is_not(None))
    update = runs.update().where(runs.c.id == sa.bindparam("run_id"))
    last = ""
    while page := connection.execute(judged.where(runs.c.id > last).order_by(runs.c.id).limit(1000)).all():
        connection.execute(update, [{"run_id": run_id, **_status_and_code(verdict)} for run_id, verdict in page])
        last = page[-1][0]


def _status_and_code(stored: str | bytes) -> dict[str, str | None]:
    """A damaged verdict has neither, and must not stop the upgrade."""
    try:
        verdict = json.loads(stored)
        return {"status": str(verdict["status"]), "code": str(verdict["code"] or "") or None}
    except (ValueError, TypeError, KeyError, RecursionError):
        return {"status": None, "code": None}
