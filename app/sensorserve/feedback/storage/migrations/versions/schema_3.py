"""Lets an observation keep the rows before its own, which a model over time needs."""

from alembic import op
from sqlalchemy import Column, Text

revision, down_revision = "3", "2"


def upgrade() -> None:
    op.add_column("sensorserve_observations", Column("history", Text))
