"""What an operator has set for one asset's correction."""

from datetime import datetime

from msgspec import Struct


class Controls(Struct, frozen=True):
    limits: dict[str, float] = {}  # The largest size of each output's correction.
    frozen: datetime | None = None  # Since when.
    frozen_revision: int | None = None  # Values that were stored after it are not applied.
    reset: datetime | None = None  # Nor are samples from before it.
    stale_after: float | None = None  # Seconds. None leaves these two to the lab's own rhythm.
    lab_delay: float | None = None
    check_sensors: bool = True  # Whether a sample's readings must pass the sensor checks.


NO_CONTROLS = Controls()
