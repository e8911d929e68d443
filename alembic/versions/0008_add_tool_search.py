"""Add a client's choice of tool search"""

import sqlalchemy as sa
from alembic import op

revision = "0008"
down_revision = "0007"


def upgrade() -> None:
    op.add_column("clients", sa.Column("tool_search", sa.Boolean(), nullable=True))
