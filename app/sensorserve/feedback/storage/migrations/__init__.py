"""Brings the database to this release's schema, with Alembic."""

import logging
from pathlib import Path

import sqlalchemy as sql

from sensorserve.feedback.storage.tables import SCHEMA_VERSION, WAIT_SECONDS, state

log = logging.getLogger(__name__)

_LOCK_KEY = 7365276  # Every release takes this PostgreSQL advisory lock.
_LOCK_WAIT_MILLISECONDS = 3_600_000


def migrate(engine: sql.Engine) -> None:
    """Creates or upgrades the tables, and leaves a current or newer schema alone.

    It is one transaction, under a lock. So processes may start at once, and one that is killed
    leaves the old schema whole.
    """
    with engine.begin() as connection:
        if stored_version(connection) >= SCHEMA_VERSION:
            return
    from alembic import command
    from alembic.config import Config

    with engine.begin() as connection:
        _lock(connection)
        if (version := stored_version(connection)) < SCHEMA_VERSION:
            if version:
                log.info("Migrating the database from schema %d to %d", version, SCHEMA_VERSION)
            config = Config(attributes={"connection": connection})
            config.set_main_option("script_location", str(Path(__file__).parent).replace("%", "%%"))
            command.upgrade(config, str(SCHEMA_VERSION))
            connection.execute(state.update().values(schema_version=SCHEMA_VERSION))


def stored_version(connection: sql.Connection) -> int:
    """Returns the database's schema version, or 0 if it has no tables yet."""
    if not sql.inspect(connection).has_table(state.name):
        return 0
    return int(connection.execute(sql.select(state.c.schema_version)).scalar_one())


def _lock(connection: sql.Connection) -> None:
    """Waits for as long as another process's migration may take."""
    if connection.dialect.name == "postgresql":
        connection.exec_driver_sql(f"SELECT pg_advisory_xact_lock({_LOCK_KEY})")
        return
    connection.exec_driver_sql(f"PRAGMA busy_timeout = {_LOCK_WAIT_MILLISECONDS}")
    try:
        connection.exec_driver_sql("BEGIN IMMEDIATE")
    finally:
        connection.exec_driver_sql(f"PRAGMA busy_timeout = {WAIT_SECONDS * 1000}")
