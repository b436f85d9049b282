"""Schema 3: lab values for models with a window."""

from alembic import op
from sqlalchemy import Column, Text

revision, down_revision = "3", "2"


def upgrade() -> None:
    """Adds the column for an observation's earlier rows."""
    op.add_column("sensorserve_observations", Column("history", Text))
