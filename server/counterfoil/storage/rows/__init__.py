"""The models. Only portable types are used; every change needs a migration under alembic/versions."""
