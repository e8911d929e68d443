"""Share keys, leases, rate limits, rounds and cancellations between nodes"""

import sqlalchemy as sa
from alembic import op

revision = "0005"
down_revision = "0004"

TWINS = sa.text(
    "fingerprint IS NOT NULL AND status <> 'refused' "
    "AND (NOT delivered OR status NOT IN ('succeeded', 'failed', 'denied'))"
)


def upgrade() -> None:
    op.create_table(
        "hits",
        sa.Column("call", sa.String(), nullable=False),
        sa.Column("client", sa.String(), nullable=False),
        sa.Column("tool", sa.String(), nullable=False),
        sa.Column("time", sa.DateTime(timezone=True), nullable=False),
        sa.Column("expires_at", sa.DateTime(timezone=True), nullable=False),
        sa.PrimaryKeyConstraint("call", name=op.f("pk_hits")),
    )
    with op.batch_alter_table("hits", schema=None) as batch_op:
        batch_op.create_index(batch_op.f("ix_hits_client_tool_time"), ["client", "tool", "time"], unique=False)
        batch_op.create_index(batch_op.f("ix_hits_expires_at"), ["expires_at"], unique=False)

    op.create_table(
        "rounds",
        sa.Column("id", sa.String(), nullable=False),
        sa.Column("node", sa.String(), nullable=False),
        sa.Column("request", sa.String(), nullable=True),
        sa.Column("reply", sa.String(), nullable=True),
        sa.Column("expires_at", sa.DateTime(timezone=True), nullable=False),
        sa.PrimaryKeyConstraint("id", name=op.f("pk_rounds")),
    )
    op.create_index(op.f("ix_rounds_node"), "rounds", ["node"], unique=False)
    op.create_index(op.f("ix_rounds_expires_at"), "rounds", ["expires_at"], unique=False)

    op.create_table(
        "cancels",
        sa.Column("key", sa.String(), nullable=False),
        sa.Column("time", sa.DateTime(timezone=True), nullable=False),
        sa.Column("expires_at", sa.DateTime(timezone=True), nullable=False),
        sa.PrimaryKeyConstraint("key", name=op.f("pk_cancels")),
    )
    op.create_index(op.f("ix_cancels_expires_at"), "cancels", ["expires_at"], unique=False)

    op.create_table(
        "keyring",
        sa.Column("id", sa.Integer(), autoincrement=False, nullable=False),
        sa.Column("content", sa.String(), nullable=False),
        sa.PrimaryKeyConstraint("id", name=op.f("pk_keyring")),
    )
    op.create_table(
        "leases",
        sa.Column("node", sa.String(), nullable=False),
        sa.Column("place", sa.String(), nullable=False),
        sa.Column("renewals", sa.BigInteger(), nullable=False),
        sa.PrimaryKeyConstraint("node", name=op.f("pk_leases")),
    )
    op.add_column("calls", sa.Column("told_unknown", sa.Boolean(), nullable=True))
    with op.batch_alter_table("calls", schema=None) as batch_op:
        batch_op.drop_index(batch_op.f("ix_calls_fingerprint_status_ended_at"))
        batch_op.create_index("ix_twins", ["fingerprint"], unique=False, sqlite_where=TWINS, postgresql_where=TWINS)
    unclosed = sa.text("closed_at IS NULL")
    op.create_index("ix_unclosed", "runs", ["client", "active_at"], sqlite_where=unclosed, postgresql_where=unclosed)

    if op.get_bind().dialect.name == "postgresql":
        _sort_by_bytes()


def _sort_by_bytes() -> None:
    """Ids must sort by time, and some languages' collations put "aa" after "z"."""
    inspector = sa.inspect(op.get_bind())
    tables = (
        "tool_names tools calls bodies copies decisions sightings hits runs run_calls turns steps memories tallies "
        "tally_marks ledger checkpoints leases changes clients tokens operators links sessions grants refresh_tokens "
        "throttles rounds cancels"
    )
    for table in tables.split():
        names = [column["name"] for column in inspector.get_columns(table) if isinstance(column["type"], sa.String)]
        op.execute(f"ALTER TABLE {table} " + ", ".join(f'ALTER "{name}" TYPE varchar COLLATE "C"' for name in names))
