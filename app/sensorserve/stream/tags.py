"""Keeps each tag's latest reading, and picks the new lab values out of the lab tags' readings."""

import logging
import math
import time
from collections.abc import Callable, Collection
from typing import NamedTuple

from sensorserve.feedback.prediction_record import MAX_CLOCK_SKEW
from sensorserve.model.card import Column
from sensorserve.model.categories import MAX_LABEL_LENGTH, UNKNOWN, label_text
from sensorserve.stream.plant import Plant, addresses

log = logging.getLogger(__name__)

_REPEAT_SECONDS = 600  # The same lab value again within this time is a gateway's repeat.
_JUST_NOW_SECONDS = 10  # A time this recent may be the gateway's clock, and not the sample's.


class Reading(NamedTuple):
    """One update of a tag."""

    value: float  # NaN if it is bad, or is no number.
    time: float | None  # From its source, in seconds since 1970.
    is_replayed: bool = False  # It is the server's stored copy, sent because we subscribed.
    has_sample_time: bool = False  # So it may be a new lab value, even if its value is unchanged.
    text: str | None = None  # As it was sent, for a category. None if it is bad.
    local_time: str | None = None  # Its time as written, if that has no zone. `time` assumes UTC.

    def as_value_of(self, column: Column | None) -> float | str:
        """Returns its text for a category, and else its number. NaN is for neither.

        If only the number is among the labels, as 3 is for "3.0" or an enumeration, that is used.
        """
        if column is None or not column.labels:
            return self.value
        for text in (self.text, label_text(self.value)):
            if text and column.index_of(text) != UNKNOWN:
                return text
        text = self.text or label_text(self.value) or ""
        return text if 0 < len(text) <= MAX_LABEL_LENGTH and text.isprintable() else math.nan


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


class Tags:
    """The state of the plant's tags, by address: an MQTT topic or an OPC UA node id."""

    def __init__(self, plant: Plant, on_lab_value: Callable[[LabValue], None]) -> None:
        assets, self._on_lab_value = plant.assets, on_lab_value
        self.addresses = sorted(dict(addresses(plant, "inputs", "tags", "measured")))
        self._lab_tags = {
            address: (name, output)
            for name, asset in assets.items()
            for output, address in asset.measured.items()
        }
        self._assets = assets
        self.hold(())
        self._latest: dict[str, tuple[Reading, float]] = {}  # With the time that it ages from.
        self._connected_since = math.inf
        self.outputs: dict[str, Column] = {}  # The model's, by name, once they are known.
        self._last_heard: dict[str, tuple[float | str, float]] = {}  # These two are by lab tag.
        self._last_forwarded: dict[str, float | str] = {}
        self._warned: set[tuple[str, str]] = set()

    def hold(self, inputs: Collection[str]) -> None:
        """Takes these inputs' tags to be sent only on change, besides those that the file lists."""
        self._steady = {
            address
            for asset in self._assets.values()
            for key, address in asset.readings.items()
            if key in inputs or key in asset.steady
        }

    def update(self, address: str, reading: Reading) -> None:
        """Takes a reading. A replayed one without a time is ignored, unless its tag is steady."""
        now, stamp = time.time(), reading.time
        if address in self._lab_tags:
            self._update_lab_tag(address, reading, now)
        elif stamp is not None or not reading.is_replayed or address in self._steady:
            fresh_at, previous = min(stamp or now, now), self._latest.get(address)
            if stamp and stamp > now + MAX_CLOCK_SKEW.total_seconds():
                self.warn_once(address, "counts as bad: its time is in the future. Check its zone")
                reading = reading._replace(value=math.nan, text=None)
            elif stamp and previous and stamp == previous[0].time:  # A repeat is no fresher.
                fresh_at = previous[1]
            self._latest[address] = reading, fresh_at

    def value(self, address: str, fresh_since: float, column: Column | None = None) -> float | str:
        """Returns the tag's reading, or NaN if it is bad, is stale or has never come.

        It is text if `column` is a category, and else a number.
        """
        if address not in self._latest:
            if self._connected_since < fresh_since:
                self.warn_once(address, "has sent nothing")
            return math.nan
        reading, fresh_at = self._latest[address]
        if fresh_at < fresh_since and address not in self._steady:
            self.warn_once(address, "is stale. If it is only sent on change, list it in `steady`")
            return math.nan
        if is_missing(value := reading.as_value_of(column)) and reading.text and column:
            kind = "label" if column.labels else "number"
            self.warn_once(address, f"counts as bad: its value is not a {kind}")
        return value

    def on_connect(self) -> None:
        """Starts the time after which a silent tag is reported."""
        self._connected_since = time.time()

    def on_disconnect(self) -> None:
        """Forgets every reading, since any of them may now change unseen."""
        self._latest, self._connected_since = {}, math.inf

    def warn_once(self, address: str, problem: str) -> None:
        """Logs a problem, the first time that this tag has it."""
        if (address, problem) not in self._warned:
            self._warned.add((address, problem))
            log.warning("%r %s.", address, problem)

    def _update_lab_tag(self, address: str, reading: Reading, now: float) -> None:
        """Forwards a new lab value. A tag holds one until the next, and is often sent again."""
        column, when = self.outputs.get(self._lab_tags[address][1]), reading.time or now
        value = reading.as_value_of(column)
        if column is None and is_missing(value):  # The service will tell whether text fits.
            value = reading.text or value
        if is_missing(value):
            self.warn_once(address, "has sent a bad or unreadable lab value. These are ignored")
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
            lab = LabValue(*self._lab_tags[address], value, when, forwarded is None)
            if reading.has_sample_time:
                lab = lab._replace(time=now, local_time=reading.local_time)
                lab = lab if lab.local_time else lab.sampled_at(when)
            self._on_lab_value(lab)


def is_missing(value: float | str) -> bool:
    """Returns whether a tag's value is NaN."""
    return not isinstance(value, str) and math.isnan(value)


def finite_number(value: float | str) -> float:
    """Returns the number that a value stands for, or NaN. Devices also write 007 and +1.5."""
    try:
        return number if math.isfinite(number := float(value)) else math.nan
    except (ValueError, OverflowError):
        return math.nan
