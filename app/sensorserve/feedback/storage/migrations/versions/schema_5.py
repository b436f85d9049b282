"""Schema 5: what outlives the prediction log's retention, and the journal."""

import json

import sqlalchemy as sql
from alembic import op
from sqlalchemy import BigInteger, Boolean, Column, Text

revision, down_revision = "5", "4"


def upgrade() -> None:
    """Adds one column and six tables."""
    op.add_column("sensorserve_predictions", Column("replaced", BigInteger))
    op.create_table(
        "sensorserve_stretches",
        Column("model", Text, primary_key=True),
        Column("asset", Text, primary_key=True),
        Column("start", BigInteger, primary_key=True),
        Column("finish", BigInteger, nullable=False),
        Column("version", Text),
        Column("totals", Text, nullable=False),
        sql.Index("sensorserve_stretches_by_finish", "model", "finish"),
    )
    delays = op.create_table(
        "sensorserve_delays",
        Column("model", Text, primary_key=True),
        Column("delay", BigInteger, primary_key=True, autoincrement=False),
    )
    op.bulk_insert(delays, [{"model": model, "delay": delay} for model, delay in _stored_delays()])
    _create_journal()


def _stored_delays() -> set[tuple[str, int]]:
    """Returns each model's lab delays, in microseconds, that its stored lab values have."""
    run = op.get_bind().exec_driver_sql
    stored = run("SELECT model, source FROM sensorserve_observations WHERE source IS NOT NULL")
    sources = [(model, json.loads(text)) for model, text in stored]
    withdrawn = run("SELECT model, observation FROM sensorserve_withdrawals")
    sources += ((model, json.loads(text).get("source")) for model, text in withdrawn)
    return {(model, round(s["lag"] * 1e6)) for model, s in sources if s and s["lag"]}


def _create_journal() -> None:
    op.create_table(
        "sensorserve_versions",
        Column("model", Text, primary_key=True),
        Column("version", Text, primary_key=True),
        Column("since", BigInteger, primary_key=True),
        Column("facts", Text, nullable=False),
    )
    op.create_table(
        "sensorserve_changes",
        Column("number", BigInteger, primary_key=True, autoincrement=False),
        Column("model", Text, nullable=False),
        Column("asset", Text, nullable=False),
        Column("change", Text, nullable=False),
        sql.Index("sensorserve_changes_by_asset", "model", "asset", "number"),
    )
    op.create_table(
        "sensorserve_alarms",
        Column("model", Text, primary_key=True),
        Column("asset", Text, primary_key=True),
        Column("kind", Text, primary_key=True),
        Column("output", Text, primary_key=True),
        Column("raised", BigInteger, primary_key=True),
        Column("cleared", BigInteger),
        Column("version", Text, nullable=False),
        Column("reason", Text, nullable=False),
        sql.Index("sensorserve_alarms_by_cleared", "model", "cleared", "asset"),
    )
    op.create_table(
        "sensorserve_refusals",
        Column("model", Text, primary_key=True),
        Column("asset", Text, primary_key=True),
        Column("output", Text, primary_key=True),
        Column("microseconds", BigInteger, primary_key=True),
        Column("number", BigInteger, primary_key=True),
        Column("refused", Boolean, nullable=False),
        Column("reason", Text, nullable=False),
    )
