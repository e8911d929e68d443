"""Add tallies"""

import sqlalchemy as sa
from alembic import op

revision = "0004"
down_revision = "0003"


def upgrade() -> None:
    op.create_table(
        "tallies",
        sa.Column("hour", sa.DateTime(timezone=True), nullable=False),
        sa.Column("kind", sa.String(), nullable=False),
        sa.Column("status", sa.String(), nullable=False),
        sa.Column("code", sa.String(), nullable=False),
        sa.Column("latency", sa.Integer(), nullable=False),
        sa.Column("count", sa.Integer(), nullable=False),
        sa.PrimaryKeyConstraint("hour", "kind", "status", "code", "latency", name=op.f("pk_tallies")),
    )
    op.create_table(
        "tally_marks",
        sa.Column("kind", sa.String(), nullable=False),
        sa.Column("until", sa.DateTime(timezone=True), nullable=False),
        sa.PrimaryKeyConstraint("kind", name=op.f("pk_tally_marks")),
    )
    with op.batch_alter_table("calls", schema=None) as batch_op:
        batch_op.create_index(batch_op.f("ix_calls_ended_at"), ["ended_at"], unique=False)
        for columns in ("tool status", "client tool", "client status", "client tool status"):
            names = [*columns.split(), "id"]
            batch_op.create_index(batch_op.f(f"ix_calls_{'_'.join(names)}"), names, unique=False)
        batch_op.create_index(
            "ix_replayed",
            ["id", "replays"],
            unique=False,
            sqlite_where=sa.text("replays > 0"),
            postgresql_where=sa.text("replays > 0"),
        )
        batch_op.create_index(
            "ix_undecided",
            ["status", "id"],
            unique=False,
            sqlite_where=sa.text("action AND status IN ('awaiting_approval', 'unknown')"),
            postgresql_where=sa.text("action AND status IN ('awaiting_approval', 'unknown')"),
        )

    with op.batch_alter_table("runs", schema=None) as batch_op:
        batch_op.create_index(batch_op.f("ix_runs_closed_at"), ["closed_at"], unique=False)
