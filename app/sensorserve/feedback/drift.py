"""What is reported of one output's correction."""

from dataclasses import dataclass, replace
from datetime import datetime

from sensorserve.tables.durations import write_duration


@dataclass(frozen=True, slots=True)
class Residual:
    time: datetime
    residual: float
    offset: float
    applied: bool


@dataclass(frozen=True)
class Drift:
    """One output's correction and alarm.

    The offset is the correction at the last sample's readings. The errors are over the last 50
    accepted values, and the coverage over the last 50 whose readings were sound. `stale_after` is
    in seconds.
    """

    offset: float
    applied: int
    mae: float | None
    raw_mae: float | None
    margin: float | None
    coverage: float | None
    alarm: bool
    reason: str | None
    limited: bool
    last_sample: datetime | None
    stale_after: float
    stale: bool = False

    @property
    def stale_from(self) -> float:
        """In seconds since 1970."""
        return self.last_sample.timestamp() + self.stale_after if self.last_sample else float("inf")

    def at(self, now: float) -> "Drift":
        """Returns it with the alarm that the mere passing of time raises."""
        if now <= self.stale_from:
            return self
        why = (
            f"The last applied lab value is from {self.last_sample:%Y-%m-%d %H:%M} UTC, and one is "
            f"expected within {write_duration(self.stale_after)}."
        )
        reason = f"{self.reason} {why}" if self.reason else why
        return replace(self, alarm=True, stale=True, reason=reason)
