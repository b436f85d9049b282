"""Picks the new lab values out of the lab tags' readings."""

import logging
import time
from collections.abc import Callable
from typing import NamedTuple

from sensorserve.model.card import Column
from sensorserve.stream.plant import Plant
from sensorserve.stream.reading import Reading, is_missing
from sensorserve.stream.spool import Spool

log = logging.getLogger(__name__)

_REPEAT_SECONDS = 600  # The same lab value again within this time is a gateway's repeat.
_JUST_NOW_SECONDS = 10  # A time this recent may be the gateway's clock, and not the sample's.


class LabValue(NamedTuple):
    """One result for an output of an asset."""

    asset: str
    output: str
    value: float | str
    time: float
    may_be_repeat: bool  # It is this stream's first from the tag, so it may be stored already.
    local_time: str | None = None  # As written, if it has no zone. `time` is then when it came.

    def sampled_at(self, when: float) -> "LabValue":
        """Returns it with its sample's time, in place of the time at which it came."""
        is_dated = self.time - when > _JUST_NOW_SECONDS
        return self._replace(
            time=when, may_be_repeat=self.may_be_repeat and not is_dated, local_time=None
        )


class LabTags:
    """The state of the `measured` tags, by address."""

    def __init__(
        self, plant: Plant, spool: Spool, on_lab_value: Callable[[LabValue], None]
    ) -> None:
        self._spool, self._on_lab_value = spool, on_lab_value
        self.addresses = {
            address: (name, output)
            for name, asset in plant.assets.items()
            for output, address in asset.measured.items()
        }
        self.outputs: dict[str, Column] = {}  # The model's, by name, once they are known.
        self._last_heard: dict[str, tuple[float | str, float]] = {}
        self._last_forwarded: dict[str, float | str] = {}

    def update(self, address: str, reading: Reading) -> None:
        """Forwards a new lab value. A tag holds one until the next, and is often sent again."""
        now = time.time()
        column, when = self.outputs.get(self.addresses[address][1]), reading.time or now
        value = reading.as_value_of(column)
        if column is None and is_missing(value):  # The service will tell whether text fits.
            value = reading.text or value
        if is_missing(value):
            log.warning("%r has sent a bad or unreadable lab value, which is ignored.", address)
            return
        heard, forwarded = self._last_heard.get(address), self._last_forwarded.get(address)
        self._last_heard[address] = value, when
        is_same = heard and heard[0] == value
        if reading.has_sample_time:
            is_new = not (heard and is_same and abs(when - heard[1]) < _REPEAT_SECONDS)
        else:  # A server that restarts may show 0 until its last value is restored.
            is_new = not (reading.is_replayed or is_same or value == forwarded)
        if is_new:
            self._last_forwarded[address] = value
            lab = LabValue(*self.addresses[address], value, when, forwarded is None)
            if reading.has_sample_time:
                lab = lab._replace(time=now, local_time=reading.local_time)
                lab = lab if lab.local_time else lab.sampled_at(when)
            self._on_lab_value(lab)
