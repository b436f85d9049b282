"""Indexes each asset's observations in their full order, by time and then by number.

Without `number`, SQLite prefers the index by time, and reads every asset's rows to find one's.
"""

from alembic import op

revision, down_revision = "2", "1"


def upgrade() -> None:
    columns = ["model", "asset", "microseconds", "number"]
    op.drop_index("sensorserve_by_asset")
    op.create_index("sensorserve_by_asset", "sensorserve_observations", columns)
