"""Alembic runs this file, inside the transaction that `migrate` has begun."""

from alembic import context

# The database may also hold another program's `alembic_version`.
context.configure(context.config.attributes["connection"], version_table="sensorserve_migrations")
context.run_migrations()
