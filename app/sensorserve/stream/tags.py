"""Keeps each tag's latest reading, and passes lab values on."""

import logging
import math
import time
from collections.abc import Callable
from typing import NamedTuple

from sensorserve.stream.plant import Plant

log = logging.getLogger(__name__)


class Reading(NamedTuple):
    value: float  # NaN if it is bad.
    time: float | None  # Its source's, in seconds since 1970.
    is_replayed: bool = False  # The server's stored copy, which came because we subscribed.
    is_event: bool = False  # It says by itself that it is new, even if its value is not.


class LabValue(NamedTuple):
    asset: str
    output: str
    value: float
    time: float
    may_be_held: bool  # It is the tag's first, so it may only repeat an old result.


class Tags:
    def __init__(self, plant: Plant, on_lab_value: Callable[[LabValue], None]) -> None:
        assets, self._on_lab_value = plant.assets, on_lab_value
        self._labs = {at: (k, name) for k, a in assets.items() for name, at in a.measured.items()}
        self._steady = {a.readings[name] for a in assets.values() for name in a.steady}
        self.addresses = sorted(
            {*(at for a in assets.values() for at in a.readings.values()), *self._labs}
        )
        self._latest: dict[str, tuple[float, float]] = {}  # Each one's value and time.
        self._listening_since = math.inf
        self._last_result: dict[str, float] = {}
        self._complained: set[tuple[str, str]] = set()

    def take(self, address: str, reading: Reading) -> None:
        now = time.time()
        if address in self._labs:
            self._take_result(address, reading, now)
        elif reading.time is not None or not reading.is_replayed or address in self._steady:
            # A clock that runs ahead must not keep a reading fresh.
            when = now if reading.time is None else min(reading.time, now)
            is_late = when < self._latest.get(address, (0, -math.inf))[1]
            if not is_late or math.isnan(reading.value):
                self._latest[address] = reading.value, when

    def value(self, address: str, fresh_since: float) -> float:
        """Returns the reading, or NaN if it is bad, stale or has never come."""
        if address not in self._latest:
            if self._listening_since < fresh_since:
                self.complain(address, "has sent nothing")
            return math.nan
        value, when = self._latest[address]
        if when < fresh_since and address not in self._steady:
            self.complain(
                address, "is stale. If it only comes when it changes, list it in `steady`"
            )
            return math.nan
        return value

    def listen(self) -> None:
        self._listening_since = time.time()

    def forget(self) -> None:
        """Call it when the connection is lost: any of them may change unseen."""
        self._latest, self._listening_since = {}, math.inf

    def complain(self, address: str, why: str) -> None:
        """Logs it once for each tag."""
        if (address, why) not in self._complained:
            self._complained.add((address, why))
            log.warning("%r %s.", address, why)

    def _take_result(self, address: str, reading: Reading, now: float) -> None:
        """A tag holds the last result until the next, and is often sent again meanwhile."""
        if math.isnan(reading.value):
            log.warning("%r has a bad or unreadable lab value, which is left out.", address)
            return
        last, self._last_result[address] = self._last_result.get(address), reading.value
        if reading.is_event or not (reading.is_replayed or reading.value == last):
            when, unsure = reading.time or now, last is None and not reading.is_event
            self._on_lab_value(LabValue(*self._labs[address], reading.value, when, unsure))
