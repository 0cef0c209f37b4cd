"""Alembic runs this file to apply migrations on the connection that Database hands it."""

from alembic import context

from jetfleet_server.store.tables import SCHEMA

context.configure(connection=context.config.attributes["connection"], target_metadata=SCHEMA, render_as_batch=True)
context.run_migrations()
