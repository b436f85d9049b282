"""Keeps each tag's newest reading, and judges whether it still holds.

Ages are on the monotonic clock, so setting the host's clock freshens nothing.
"""

import logging
import math
import time
from collections.abc import Collection
from dataclasses import dataclass

import msgspec

from sensorserve.common.conditions import Condition
from sensorserve.feedback.prediction_record import MAX_CLOCK_SKEW
from sensorserve.model.card import Column
from sensorserve.stream.plant import Plant, addresses
from sensorserve.stream.spool.file import Spool
from sensorserve.stream.tags.lab_tags import LabTags
from sensorserve.stream.tags.liveness import Liveness
from sensorserve.stream.tags.reading import Reading, is_missing

log = logging.getLogger(__name__)

_HELD = "held"  # The kind of state in the spool.
_QUIET_SECONDS = 10  # A tag's first change after so long is stored at once, and others by `save`.
_UNKNOWN_AGE = -math.inf
_decode = msgspec.json.Decoder(tuple[float | None, float | None, str | None]).decode


@dataclass(slots=True)
class _Latest:
    reading: Reading
    fresh_at: float  # The time that it ages from.
    serial: int = 0  # It rises with each new reading.
    changed_at: float = -math.inf


class Tags:
    """The state of the plant's tags, by address: an MQTT topic or an OPC UA node id."""

    def __init__(self, plant: Plant, spool: Spool, labs: LabTags) -> None:
        self._assets, self._spool, self.labs = plant.assets, spool, labs
        self.addresses = sorted(dict(addresses(plant, "inputs", "tags", "measured", "alive")))
        # An OPC UA server reports every change, and gives the current values to a new subscription.
        self._is_subscribed = plant.opcua is not None
        self.liveness = Liveness(plant)
        self._signals = {  # They hold for `running_when`, even if as inputs they go stale.
            asset.readings[name]
            for asset in plant.assets.values()
            for name in (Condition(asset.running_when).columns if asset.running_when else ())
        }
        self.hold(())
        self._latest: dict[str, _Latest] = {}
        for address, state in ({} if self._is_subscribed else spool.recall(_HELD)).items():
            number, stamp, text = _decode(state)
            reading = Reading(math.nan if number is None else number, stamp, True, text=text)
            self._latest[address] = _Latest(reading, _UNKNOWN_AGE)
        self._unsaved: dict[str, bytes] = {}
        self.last_given: dict[str, Reading] = {}  # By the plant, whatever became of it.
        self._connected_since = math.inf
        self._warned: set[tuple[str, str]] = set()

    def hold(self, inputs: Collection[str]) -> None:
        """Takes these inputs' tags to be sent only on change, besides those that the file lists."""
        self._steady = {
            address
            for asset in self._assets.values()
            for key, address in asset.readings.items()
            if key in inputs or key in asset.steady or key in asset.tags
        }

    def is_steady(self, address: str) -> bool:
        """Returns whether the tag is sent only on change, so that no update of it may be lost."""
        return address in self._steady

    def update(self, address: str, reading: Reading) -> None:
        """Takes a reading, unless the tag has a newer one."""
        self.last_given[address] = reading
        if address in self.labs.addresses:
            self.labs.update(address, reading)
            return
        now, stamp, previous = time.monotonic(), reading.time, self._latest.get(address)
        if self._is_subscribed:
            fresh_at = now
        elif stamp is None:
            fresh_at = _UNKNOWN_AGE if reading.is_replayed else now
        elif (age := time.time() - stamp) < -MAX_CLOCK_SKEW.total_seconds():
            self.warn_once(address, "counts as bad: its time is in the future. Check its zone")
            reading, fresh_at = Reading(math.nan, None), now
        else:
            fresh_at = now - max(age, 0)
        self.liveness.hear(address, reading, fresh_at if reading.is_replayed else now)
        if previous is None:
            previous = self._latest[address] = _Latest(Reading(math.nan, None), _UNKNOWN_AGE)
        elif not (self._is_subscribed or _is_newer(reading, fresh_at, previous)):
            return
        if reading.time is not None and reading.time == previous.reading.time:
            if _content(reading) == _content(previous.reading) and previous.fresh_at > _UNKNOWN_AGE:
                return  # A repeat is no fresher.
            fresh_at = fresh_at if previous.fresh_at == _UNKNOWN_AGE else previous.fresh_at
        self._keep(address, reading, previous, now)
        previous.reading, previous.fresh_at = reading, fresh_at
        previous.serial += 1

    def value(
        self,
        address: str,
        fresh_since: float,
        column: Column | None = None,
        *,
        holds: bool = False,
    ) -> float | str:
        """Returns the tag's reading, or NaN if it is bad, is stale or has never come.

        It is text if `column` is a category, and else a number. With `holds`, it is never stale.
        """
        if (latest := self._latest.get(address)) is None:
            if self.has_listened(fresh_since):
                self.warn_once(address, "has sent nothing")
            return math.nan
        reading = latest.reading
        if latest.fresh_at <= fresh_since and not (holds or self.holds(address)):
            if self.has_listened(fresh_since):
                self.warn_once(
                    address, "is stale. If it is only sent on change, list it in `steady`"
                )
            return math.nan
        if is_missing(value := reading.as_value_of(column)) and reading.text and column:
            kind = "label" if column.labels else "number"
            self.warn_once(address, f"counts as bad: its value is not a {kind}")
        return value

    def holds(self, address: str) -> bool:
        """Returns whether the tag's value lasts until the next, for as long as its source lives."""
        return self._is_subscribed or address in self._steady

    def serial(self, address: str) -> int:
        """Returns a number that changes with each new reading of the tag."""
        return latest.serial if (latest := self._latest.get(address)) else 0

    def forget_held(self) -> None:
        """Makes each value that holds missing until it comes again, as a change may be lost."""
        for address in (self._steady | self._signals) & self._latest.keys():
            self._latest[address].reading = Reading(math.nan, None)
            self._latest[address].fresh_at = _UNKNOWN_AGE
            self._unsaved[address] = msgspec.json.encode((None, None, None))
        self.save()

    def save(self) -> None:
        """Stores the values that hold and have changed, for the next start."""
        if self._unsaved:
            self._spool.remember(_HELD, self._unsaved)
            self._unsaved = {}

    def on_connect(self) -> None:
        """Starts the time after which a silent tag is reported."""
        self._connected_since = time.monotonic()

    def has_listened(self, since: float) -> bool:
        """Returns whether the link has been up since this time."""
        return self._connected_since < since

    def on_disconnect(self) -> None:
        """Makes every reading stale, and every source silent."""
        self._connected_since = math.inf
        self.liveness.forget()
        for latest in self._latest.values():
            latest.fresh_at = _UNKNOWN_AGE
            if self._is_subscribed:
                latest.reading = Reading(math.nan, None)

    def warn_once(self, address: str, problem: str) -> None:
        """Logs a problem, the first time that this tag has it."""
        if (address, problem) not in self._warned:
            self._warned.add((address, problem))
            log.warning("%r %s.", address, problem)

    def _keep(self, address: str, reading: Reading, previous: _Latest, now: float) -> None:
        """Notes a held value's change for the spool."""
        if self._is_subscribed or not (address in self._steady or address in self._signals):
            return
        if _content(reading) != _content(previous.reading) or not previous.serial:
            self._unsaved[address] = msgspec.json.encode(
                (reading.value, reading.time, reading.text)
            )
            was_quiet, previous.changed_at = now > previous.changed_at + _QUIET_SECONDS, now
            if was_quiet and not reading.is_replayed:
                self.save()


def _content(reading: Reading) -> tuple[float | None, str | None]:
    return None if math.isnan(reading.value) else reading.value, reading.text


def _is_newer(reading: Reading, fresh_at: float, previous: _Latest) -> bool:
    """Returns whether it replaces the previous one. Without times, the later to come does."""
    if reading.time is None or (stamp := previous.reading.time) is None:
        return not reading.is_replayed or fresh_at >= previous.fresh_at
    # If the previous one lies ahead, the source's clock or ours may have been set back.
    now = time.time()
    is_set_back = stamp - now > min(2 * abs(reading.time - now), MAX_CLOCK_SKEW.total_seconds())
    return reading.time >= stamp or is_set_back
