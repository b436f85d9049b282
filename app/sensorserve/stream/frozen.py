"""Finds an asset's frozen sensors by their readings, of which a tick may bring none.

The service counts rows, and would take a slow tag or a set point for a frozen sensor.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from sensorserve.stream.tags.reading import is_missing


@dataclass(slots=True)
class _Run:
    value: float | str | None = None
    readings: int = 0
    rows_since_frozen: float = float("inf")


class Frozen(NamedTuple):
    """A row's frozen inputs."""

    now: list[str]
    rows_ago: dict[str, float]  # For each that ever was, since the last stop or gap.


class FrozenSensors:
    """Counts each input's equal readings in a row, at most one for each row of the history."""

    def __init__(self) -> None:
        self._runs: dict[str, _Run] = {}

    def check(
        self,
        readings: Mapping[str, float | str | None],
        held: Collection[str],
        limits: Mapping[str, int],
        *,
        advances: bool,
    ) -> Frozen:
        """Checks a row. `held` are the inputs with no new reading since the history's last row."""
        found = Frozen([], {})
        for name, limit in limits.items():
            run, value = self._runs.get(name) or _Run(), readings.get(name)
            count, ago = run.readings, run.rows_since_frozen + 1
            if value is None or is_missing(value):
                value = run.value
            elif value != run.value:
                count = 1
            elif (count := count + (name not in held)) > limit:
                found.now.append(name)
                ago = 0
            if ago != float("inf"):
                found.rows_ago[name] = ago
            if advances:
                run.value, run.readings, run.rows_since_frozen = value, count, ago
                self._runs[name] = run
        return found

    def clear(self) -> None:
        """Forgets every run, as after a stop or a gap."""
        self._runs = {}
