"""The database's current tables. `migrations` creates them."""

import sqlalchemy as sql
from sqlalchemy import BigInteger, Boolean, Column, Double, Integer, Table, Text

SCHEMA_VERSION = 5
WAIT_SECONDS = 4  # For a lock, or a connection.
KEPT = 2**62  # The `stored` of a record that has expired, but matches a lab value.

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
    Column("replaced", BigInteger),  # Of a kept record: the time of the next, which may be gone.
    sql.Index("sensorserve_predictions_by_time", "model", "microseconds", "asset"),
    sql.Index("sensorserve_predictions_by_age", "stored"),
)
# What remains of expired records: a row is a `Stretch`.
stretches = Table(
    "sensorserve_stretches",
    metadata,
    Column("model", Text, primary_key=True),
    Column("asset", Text, primary_key=True),
    Column("start", BigInteger, primary_key=True),
    Column("finish", BigInteger, nullable=False),
    Column("version", Text),
    Column("totals", Text, nullable=False),  # JSON: the microseconds in each state.
    sql.Index("sensorserve_stretches_by_finish", "model", "finish"),
)
# Each lab delay that a model's versions or lab values have had, in microseconds.
delays = Table(
    "sensorserve_delays",
    metadata,
    Column("model", Text, primary_key=True),
    Column("delay", BigInteger, primary_key=True, autoincrement=False),
)
# The other tables are the journal, for `report`.
versions = Table(
    "sensorserve_versions",
    metadata,
    Column("model", Text, primary_key=True),
    Column("version", Text, primary_key=True),
    # When the service first had it. A new model folder may give the number to another version.
    Column("since", BigInteger, primary_key=True),
    Column("facts", Text, nullable=False),  # JSON.
)
changes = Table(
    "sensorserve_changes",
    metadata,
    # The revision that made it.
    Column("number", BigInteger, primary_key=True, autoincrement=False),
    Column("model", Text, nullable=False),
    Column("asset", Text, nullable=False),
    Column("change", Text, nullable=False),  # JSON: of the controls, or a restored lab value.
    sql.Index("sensorserve_changes_by_asset", "model", "asset", "number"),
)
alarms = Table(
    "sensorserve_alarms",
    metadata,
    Column("model", Text, primary_key=True),
    Column("asset", Text, primary_key=True),
    Column("kind", Text, primary_key=True),
    Column("output", Text, primary_key=True),  # Empty if it is about the sensors.
    Column("raised", BigInteger, primary_key=True),
    Column("cleared", BigInteger),
    Column("version", Text, nullable=False),
    Column("reason", Text, nullable=False),
    sql.Index("sensorserve_alarms_by_cleared", "model", "cleared", "asset"),
)
refusals = Table(
    "sensorserve_refusals",
    metadata,
    Column("model", Text, primary_key=True),
    Column("asset", Text, primary_key=True),
    Column("output", Text, primary_key=True),
    Column("microseconds", BigInteger, primary_key=True),  # These two are the observation's.
    Column("number", BigInteger, primary_key=True),
    Column("version", Text, primary_key=True),  # Whose verdict it is.
    Column("refused", Boolean, nullable=False),  # Or else it is only set aside.
    Column("reason", Text, nullable=False),
)
