"""Schema 2: an index that spares SQLite from reading every asset's rows to find one's."""

from alembic import op

revision, down_revision = "2", "1"


def upgrade() -> None:
    """Indexes each asset's observations in their full order, by time and then by number."""
    columns = ["model", "asset", "microseconds", "number"]
    op.drop_index("sensorserve_by_asset")
    op.create_index("sensorserve_by_asset", "sensorserve_observations", columns)
