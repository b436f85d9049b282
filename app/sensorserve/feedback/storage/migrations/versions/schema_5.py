"""Schema 5: what outlives the prediction log's retention, and the journal."""

import json
import re

import sqlalchemy as sql
from alembic import op
from sqlalchemy import BigInteger, Boolean, Column, Text

revision, down_revision = "5", "4"

# Schema 4 had a source's sensor faults as words in its `doubt`, among any other flags.
_FLAGGED = re.compile(r"(.+?) was flagged ([a-z_]+)(?:, |\Z)", re.DOTALL)
_FAULTS = "frozen", "spike", "inconsistent"


def upgrade() -> None:
    """Adds one column and six tables, and lists the sensor faults of stored lab values."""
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
    _list_faults("sensorserve_observations", "source")
    _list_faults("sensorserve_withdrawals", "observation")


def _list_faults(name: str, column: str) -> None:
    """Moves them from `doubt` to `faults`, so that a version can judge the readings itself."""
    table, run = (
        sql.table(name, sql.column("number"), sql.column(column, Text)),
        op.get_bind().execute,
    )
    for number, text in run(table.select().where(table.c[column].like("% was flagged %"))).all():
        document = json.loads(text)
        source = (document if column == "source" else document.get("source")) or {}
        flags = _FLAGGED.findall(source.get("doubt") or "")
        if faults := [flag for flag in flags if flag[1] in _FAULTS]:
            others = (f"{input} was flagged {code}" for input, code in flags if code not in _FAULTS)
            source |= {"doubt": ", ".join(others) or None, "faults": faults}
            run(table.update().where(table.c.number == number), {column: json.dumps(document)})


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
        Column("version", Text, primary_key=True),
        Column("refused", Boolean, nullable=False),
        Column("reason", Text, nullable=False),
    )
