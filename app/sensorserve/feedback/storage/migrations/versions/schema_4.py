"""Schema 4: the prediction log, withdrawn lab values, and operators' controls."""

import sqlalchemy as sql
from alembic import op
from sqlalchemy import BigInteger, Boolean, Column, Double, Text

revision, down_revision = "4", "3"


def upgrade() -> None:
    """Adds three columns and three tables."""
    op.add_column("sensorserve_observations", Column("received", BigInteger))
    op.add_column("sensorserve_observations", Column("source", Text))
    op.add_column("sensorserve_assets", Column("controls", Text))
    op.create_table(
        "sensorserve_withdrawals",
        Column("number", BigInteger, primary_key=True, autoincrement=False),
        Column("model", Text, nullable=False),
        Column("id", Text, nullable=False),
        Column("asset", Text, nullable=False),
        Column("microseconds", BigInteger, nullable=False),
        Column("observation", Text, nullable=False),
        sql.Index("sensorserve_withdrawals_by_time", "model", "microseconds", "number"),
    )
    op.create_table(
        "sensorserve_streams",
        Column("model", Text, primary_key=True),
        Column("asset", Text, primary_key=True),
    )
    op.create_table(
        "sensorserve_predictions",
        Column("model", Text, primary_key=True),
        Column("asset", Text, primary_key=True),
        Column("microseconds", BigInteger, primary_key=True),
        Column("stored", BigInteger, nullable=False),
        Column("period", Double, nullable=False),
        Column("running", Boolean, nullable=False),
        Column("quality", Text, nullable=False),
        Column("record", Text, nullable=False),
        sql.Index("sensorserve_predictions_by_time", "model", "microseconds", "asset"),
        sql.Index("sensorserve_predictions_by_age", "stored"),
    )
