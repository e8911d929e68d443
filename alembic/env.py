"""Run by `counterfoil.storage.migrate`, which supplies the connection and the transaction."""

from alembic import context

from counterfoil.storage.tables import calls

context.configure(
    connection=context.config.attributes["connection"], target_metadata=calls.metadata, render_as_batch=True
)
context.run_migrations()
