"""Schema 1: lab values, their assets, and the revision counter."""

import sqlalchemy as sql
from alembic import op
from sqlalchemy import BigInteger, Column, Double, Integer, Text

revision, down_revision = "1", None


def upgrade() -> None:
    """Creates the tables, unless release 0.1.0 did so without Alembic."""
    if sql.inspect(op.get_bind()).has_table("sensorserve_state"):
        return
    state = op.create_table(
        "sensorserve_state",
        Column("schema_version", Integer, nullable=False),
        Column("revision", BigInteger, nullable=False),
    )
    op.bulk_insert(state, [{"schema_version": 1, "revision": 0}])
    op.create_table(
        "sensorserve_assets",
        Column("model", Text, primary_key=True),
        Column("asset", Text, primary_key=True),
        Column("observations", BigInteger, nullable=False),
        Column("revision", BigInteger, nullable=False),
    )
    op.create_table(
        "sensorserve_observations",
        Column("number", BigInteger, primary_key=True, autoincrement=False),
        Column("model", Text, nullable=False),
        Column("id", Text, nullable=False),
        Column("asset", Text, nullable=False),
        Column("microseconds", BigInteger, nullable=False),
        Column("features", Text, nullable=False),
        Column("units", Text, nullable=False),
        sql.UniqueConstraint("model", "id"),
        sql.Index("sensorserve_by_asset", "model", "asset", "microseconds"),
        sql.Index("sensorserve_by_time", "model", "microseconds", "number"),
    )
    observation = sql.ForeignKey("sensorserve_observations.number")
    op.create_table(
        "sensorserve_values",
        Column("number", BigInteger, observation, primary_key=True),
        Column("output", Text, primary_key=True),
        Column("value", Double, nullable=False),
    )
