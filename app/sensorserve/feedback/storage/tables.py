"""The database's current tables. `migrations` creates them."""

import sqlalchemy as sql
from sqlalchemy import BigInteger, Boolean, Column, Double, Integer, Table, Text

SCHEMA_VERSION = 4
WAIT_SECONDS = 4  # For a lock, or a connection.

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
    # JSON, as are the next two: the readings, or a pair of those and any measured labels.
    Column("features", Text, nullable=False),
    Column("units", Text, nullable=False),
    Column("history", Text),
    Column("received", BigInteger),
    Column("source", Text),  # JSON: which records of the prediction log belong to it.
    sql.UniqueConstraint("model", "id"),
    sql.Index("sensorserve_by_asset", "model", "asset", "microseconds", "number"),
    sql.Index("sensorserve_by_time", "model", "microseconds", "number"),
)
values = Table(
    "sensorserve_values",
    metadata,
    Column("number", sql.ForeignKey(observations.c.number), primary_key=True),
    Column("output", Text, primary_key=True),
    Column("value", Double, nullable=False),  # 0 for a label, which is kept with the `features`.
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
# The assets that are in the prediction log. Writing to the log raises no revision.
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
