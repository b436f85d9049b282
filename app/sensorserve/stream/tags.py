"""Keeps each tag's latest reading, and passes lab values on."""

import logging
import math
import time
from collections.abc import Callable
from typing import NamedTuple

from sensorserve.feedback.prediction_record import MOST_AHEAD
from sensorserve.stream.plant import Plant

log = logging.getLogger(__name__)

_POLLED_SECONDS = 600  # The same result again within this long is a gateway's repeat.
_JUST_NOW_SECONDS = 10


class Reading(NamedTuple):
    value: float  # NaN if it is bad.
    time: float | None  # Its source's, in seconds since 1970.
    is_replayed: bool = False  # The server's stored copy, which came because we subscribed.
    is_event: bool = False  # Its time is a sample's, so it may be new even if its value is not.


class LabValue(NamedTuple):
    asset: str
    output: str
    value: float
    time: float
    may_be_held: bool  # It is this stream's first from the tag, so it may repeat an old result.


class Tags:
    def __init__(self, plant: Plant, on_lab_value: Callable[[LabValue], None]) -> None:
        assets, self._on_lab_value = plant.assets, on_lab_value
        self._labs = {at: (k, name) for k, a in assets.items() for name, at in a.measured.items()}
        self._steady = {a.readings[name] for a in assets.values() for name in a.steady}
        self.addresses = sorted(
            {*(at for a in assets.values() for at in a.readings.values()), *self._labs}
        )
        self._latest: dict[str, tuple[Reading, float]] = {}  # With the time that it counts from.
        self._listening_since = math.inf
        self._held: dict[str, Reading] = {}  # What each lab tag last said.
        self._passed_on: dict[str, float] = {}
        self._complained: set[tuple[str, str]] = set()

    def take(self, address: str, reading: Reading) -> None:
        now, stamp = time.time(), reading.time
        if address in self._labs:
            self._take_result(address, reading, now)
        elif stamp is not None or not reading.is_replayed or address in self._steady:
            when, last = min(stamp or now, now), self._latest.get(address)
            if stamp and stamp > now + MOST_AHEAD.total_seconds():
                self.complain(address, "counts as bad: its time is in the future. Check its zone")
                reading = reading._replace(value=math.nan)
            elif stamp and last and stamp == last[0].time:  # A repeat is no fresher.
                when = last[1]
            self._latest[address] = reading, when

    def value(self, address: str, fresh_since: float) -> float:
        """Returns the reading, or NaN if it is bad, stale or has never come."""
        if address not in self._latest:
            if self._listening_since < fresh_since:
                self.complain(address, "has sent nothing")
            return math.nan
        reading, when = self._latest[address]
        if when < fresh_since and address not in self._steady:
            self.complain(
                address, "is stale. If it only comes when it changes, list it in `steady`"
            )
            return math.nan
        return reading.value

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
        value, when = reading.value, reading.time or now
        if math.isnan(value):
            self.complain(address, "has had a bad or unreadable lab value. Such are left out")
            return
        held, passed_on = self._held.get(address), self._passed_on.get(address)
        self._held[address], is_same = reading._replace(time=when), held and held.value == value
        if reading.is_event:
            is_new = not (held and is_same and abs(when - (held.time or 0)) < _POLLED_SECONDS)
        else:  # A server that restarts may show 0 until the last result is restored.
            is_new = not (reading.is_replayed or is_same or value == passed_on)
        if is_new:
            self._passed_on[address] = value
            is_dated = reading.is_event and now - when > _JUST_NOW_SECONDS
            unsure = passed_on is None and not is_dated
            self._on_lab_value(LabValue(*self._labs[address], value, when, unsure))
