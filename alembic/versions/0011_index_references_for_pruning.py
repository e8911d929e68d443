"""Index the references to calls and runs, so that deleting one does not read whole tables"""

from alembic import op

revision = "0011"
down_revision = "0010"


def upgrade() -> None:
    op.create_index(op.f("ix_run_calls_call"), "run_calls", ["call"], unique=False)
    op.create_index(op.f("ix_steps_call"), "steps", ["call"], unique=False)
    op.create_index(op.f("ix_memories_run"), "memories", ["run"], unique=False)
