"""Keeps each tag's latest reading, and judges whether it still holds."""

import logging
import math
import time
from collections.abc import Collection

from sensorserve.feedback.prediction_record import MAX_CLOCK_SKEW
from sensorserve.model.card import Column
from sensorserve.stream.lab_tags import LabTags
from sensorserve.stream.plant import Plant, addresses
from sensorserve.stream.reading import Reading, is_missing
from sensorserve.stream.spool import Spool

log = logging.getLogger(__name__)


class Tags:
    """The state of the plant's tags, by address: an MQTT topic or an OPC UA node id."""

    def __init__(self, plant: Plant, spool: Spool, labs: LabTags) -> None:
        self._assets, self._spool, self.labs = plant.assets, spool, labs
        self.addresses = sorted(dict(addresses(plant, "inputs", "tags", "measured", "alive")))
        self.hold(())
        self._latest: dict[str, tuple[Reading, float]] = {}  # With the time that it ages from.
        self._connected_since = math.inf
        self._warned: set[tuple[str, str]] = set()

    def hold(self, inputs: Collection[str]) -> None:
        """Takes these inputs' tags to be sent only on change, besides those that the file lists."""
        self._steady = {
            address
            for asset in self._assets.values()
            for key, address in asset.readings.items()
            if key in inputs or key in asset.steady
        }

    def is_steady(self, address: str) -> bool:
        """Returns whether the tag is sent only on change, so that no update of it may be lost."""
        return address in self._steady

    def update(self, address: str, reading: Reading) -> None:
        """Takes a reading. A replayed one without a time is ignored, unless its tag is steady."""
        now, stamp = time.time(), reading.time
        if address in self.labs.addresses:
            self.labs.update(address, reading)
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
