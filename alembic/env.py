"""Run by `counterfoil.storage.migrate`, which supplies the connection and the transaction."""

from alembic import context

from counterfoil.storage.tables import Row

context.configure(
    connection=context.config.attributes["connection"], target_metadata=Row.metadata, render_as_batch=True
)
context.run_migrations()
