"""The database's current tables, and how to connect to it. `migrations` creates them."""

from typing import Any

import sqlalchemy as sql
from sqlalchemy import BigInteger, Boolean, Column, Double, Integer, Table, Text

from sensorserve.feedback.observation import Selection, microseconds
from sensorserve.feedback.storage.location import StoreError

SCHEMA_VERSION = 4
WAIT_SECONDS = 4

metadata = sql.MetaData()
# One row. Every change raises `revision` first, which also makes writers take turns.
state = Table(
    "sensorserve_state",
    metadata,
    Column("schema_version", Integer, nullable=False),
    Column("revision", BigInteger, nullable=False),
)
assets = Table(
    "sensorserve_assets",
    metadata,
    Column("model", Text, primary_key=True),
    Column("asset", Text, primary_key=True),
    Column("observations", BigInteger, nullable=False),
    Column("revision", BigInteger, nullable=False),  # Of its last change.
    Column("controls", Text),  # JSON.
)
observations = Table(
    "sensorserve_observations",
    metadata,
    # The revision that added it.
    Column("number", BigInteger, primary_key=True, autoincrement=False),
    Column("model", Text, nullable=False),
    Column("id", Text, nullable=False),
    Column("asset", Text, nullable=False),
    Column("microseconds", BigInteger, nullable=False),  # Since 1970, in UTC.
    Column("features", Text, nullable=False),  # JSON, as are the next two.
    Column("units", Text, nullable=False),
    Column("history", Text),
    Column("received", BigInteger),
    Column("source", Text),  # JSON: which recorded predictions belong to it.
    sql.UniqueConstraint("model", "id"),
    sql.Index("sensorserve_by_asset", "model", "asset", "microseconds", "number"),
    sql.Index("sensorserve_by_time", "model", "microseconds", "number"),
)
values = Table(
    "sensorserve_values",
    metadata,
    Column("number", sql.ForeignKey(observations.c.number), primary_key=True),
    Column("output", Text, primary_key=True),
    Column("value", Double, nullable=False),
)
withdrawals = Table(
    "sensorserve_withdrawals",
    metadata,
    # The revision that withdrew it.
    Column("number", BigInteger, primary_key=True, autoincrement=False),
    Column("model", Text, nullable=False),
    Column("id", Text, nullable=False),
    Column("asset", Text, nullable=False),
    Column("microseconds", BigInteger, nullable=False),
    Column("observation", Text, nullable=False),  # All of it as JSON, with when and why.
    sql.Index("sensorserve_withdrawals_by_time", "model", "microseconds", "number"),
)
# The assets that have recorded predictions. Recording raises no revision.
streams = Table(
    "sensorserve_streams",
    metadata,
    Column("model", Text, primary_key=True),
    Column("asset", Text, primary_key=True),
)
predictions = Table(
    "sensorserve_predictions",
    metadata,
    Column("model", Text, primary_key=True),
    Column("asset", Text, primary_key=True),
    Column("microseconds", BigInteger, primary_key=True),
    Column("stored", BigInteger, nullable=False),  # Retention counts from here.
    Column("period", Double, nullable=False),
    Column("running", Boolean, nullable=False),
    Column("quality", Text, nullable=False),
    Column("record", Text, nullable=False),  # All of it, as JSON.
    sql.Index("sensorserve_predictions_by_time", "model", "microseconds", "asset"),
    sql.Index("sensorserve_predictions_by_age", "stored"),
)


def within(table: Table, selection: Selection) -> list[Any]:
    """Returns the tests for the selection's asset and period."""
    tests = [] if selection.asset is None else [table.c.asset == selection.asset]
    if selection.start is not None:
        tests.append(table.c.microseconds >= microseconds(selection.start))
    if selection.end is not None:
        tests.append(table.c.microseconds < microseconds(selection.end))
    return tests


def limit_waits(connection: sql.Connection) -> None:
    """Limits this transaction's waits, so that a stalled replica cannot hold up others' writes."""
    if connection.dialect.name == "postgresql":
        for limit in ("lock_timeout", "idle_in_transaction_session_timeout"):
            connection.exec_driver_sql(f"SET LOCAL {limit} = '{WAIT_SECONDS}s'")


def read_revision(connection: sql.Connection) -> int:
    version, revision = connection.execute(state.select()).one()
    if version != SCHEMA_VERSION:
        raise StoreError(
            f"The database has schema version {version}, and this release reads {SCHEMA_VERSION}. "
            "Upgrade sensorserve."
        )
    return int(revision)
