"""Picks the new lab values out of the lab tags' readings.

A tag holds its value until the next result, and is often sent again. Some gateways stamp each such
repeat with the time of sending. One message cannot be told from a new sample with an equal result,
but a run of them can: so a suspect waits in the spool until the next message would be due.
"""

import logging
import math
import time
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime

import msgspec
from msgspec.structs import replace

from sensorserve.client.errors import InvalidRequestError
from sensorserve.client.sample import sample_time
from sensorserve.feedback.prediction_record import MAX_CLOCK_SKEW
from sensorserve.model.card import Column
from sensorserve.stream.plant import Plant
from sensorserve.stream.spool.backlog import Backlog
from sensorserve.stream.spool.backlog import LabValue as LabValue
from sensorserve.stream.spool.file import Spool, SpoolError
from sensorserve.stream.tags.reading import Reading, is_missing

log = logging.getLogger(__name__)

_REPEAT_SECONDS = 600  # A gateway repeats a value at least this often.
_JITTER_SECONDS = 1.5  # How much its stamps' lag may vary. They may be whole seconds.
_RAPID_SECONDS, _RAPID_RUN = 60, 5  # So many equal values, each this soon after the last.
_LOG_SECONDS = 60


class _TagState(msgspec.Struct):
    """What the spool keeps of a lab tag."""

    heard: float | str  # The last value, with its time and its arrival.
    time: float
    received: float
    taken: float | str | None = None  # The last that counted as new.
    restamps: bool = False  # Its source has been seen to stamp repeats with the time of sending.
    was_restamped: bool = False  # As it has done with `heard`.
    suspects: list[LabValue] = []  # The latest run of equal values that look like such repeats.


class LabTags:
    """The state of the `measured` tags, by address."""

    def __init__(
        self, plant: Plant, spool: Spool, on_lab_value: Callable[[LabValue], None]
    ) -> None:
        self._spool, self._on_lab_value, self._zone = spool, on_lab_value, plant.time_zone
        self.addresses = {
            address: (name, output)
            for name, asset in plant.assets.items()
            for output, address in asset.measured.items()
        }
        self.outputs: dict[str, Column] = {}  # The model's, by name, once they are known.
        self._states = {
            address: msgspec.json.decode(state, type=_TagState)
            for address, state in spool.recall("lab").items()
        }
        self._is_opcua = plant.opcua is not None
        self._started = time.time()
        self._interrupted: set[str] = set()  # The tags whose last reading was bad.
        self._logged: dict[str, float] = {}  # When a repeat of the tag's value was last logged.

    def update(self, address: str, reading: Reading) -> None:
        """Takes a lab tag's reading. A new value is on disk when this returns."""
        if (lab := self._lab_value(address, reading)) is None:
            log.warning("%r has sent a bad or unreadable lab value, which is ignored.", address)
            self._interrupted.add(address)
            return
        last = self._states.get(address)
        is_older = last and reading.has_sample_time and 0 < last.time - lab.time < _REPEAT_SECONDS
        if last and last.restamps and is_older:  # A broker may deliver a message twice.
            self._log_repeat(address, lab, _LOG_SECONDS)
            return
        if last and last.heard == lab.value:
            state, new = self._judge_equal(address, reading, lab, last)
        else:
            state, new = self._judge_changed(address, reading, lab, last)
        self._interrupted.discard(address)
        try:
            with self._spool.transaction(synced=new is not None):
                if new:
                    self._on_lab_value(new)
                elif last and state.was_restamped:
                    Backlog(self._spool).remove_lab_values(last.suspects)
                self._spool.remember("lab", {address: msgspec.json.encode(state)})
        except SpoolError:
            if new:
                log.error("%s is not stored: the spool cannot be written.", describe(new))
            raise
        self._states[address] = state

    def _lab_value(self, address: str, reading: Reading) -> LabValue | None:
        asset, output = self.addresses[address]
        value = reading.as_value_of(column := self.outputs.get(output))
        if column is None and is_missing(value):  # The service will tell whether text fits.
            value = reading.text or value
        if is_missing(value):
            return None
        now = time.time()
        lab = LabValue(asset, output, value, reading.time or now, now)
        if reading.local_time and self._zone:
            with suppress(InvalidRequestError):  # The outbox will log it, with the cause.
                return lab._replace(time=sample_time(reading.local_time, self._zone).timestamp())
        return lab._replace(local_time=reading.local_time)

    def _judge_changed(
        self, address: str, reading: Reading, lab: LabValue, last: _TagState | None
    ) -> tuple[_TagState, LabValue | None]:
        """Returns the tag's next state, and the value if it is new. It differs from the last."""
        taken = last.taken if last else None
        state = _TagState(
            lab.value, lab.time, lab.received, taken, bool(last and last.was_restamped)
        )
        self._logged.pop(address, None)
        if not reading.has_sample_time:
            if lab.value == taken:
                self._log_repeat(address, lab, math.inf)
                return state, None
            # A server that restarts may show 0, with a new time, until its last value is restored.
            if reading.is_replayed and not (last and reading.time and reading.value != 0):
                log.info("%s was there on connecting, and is not known to be new.", describe(lab))
                return state, None
        state.taken = lab.value
        return state, lab._replace(may_be_repeat=taken is None)

    def _judge_equal(
        self, address: str, reading: Reading, lab: LabValue, last: _TagState
    ) -> tuple[_TagState, LabValue | None]:
        """Returns the tag's next state, and the value if it is new. It equals the last."""
        state, gap = replace(last, time=lab.time, received=lab.received), lab.time - last.time
        # An OPC UA server also gives a value a new time when it restarts or regains its device.
        is_rewritten = self._is_opcua and not (reading.is_replayed or address in self._interrupted)
        is_dated = reading.has_sample_time or (reading.time and is_rewritten)
        if not is_dated or not gap or (not reading.has_sample_time and lab.value != last.taken):
            self._log_repeat(address, lab, math.inf)
            return state, None
        lag = lab.received - lab.time
        is_recent = abs(lag) <= MAX_CLOCK_SKEW.total_seconds() or lab.local_time
        is_in_step = is_recent and abs(lag - (last.received - last.time)) <= _JITTER_SECONDS
        is_suspect = 0 < gap < (_REPEAT_SECONDS if is_in_step else _RAPID_SECONDS)
        if last.restamps:
            silence = lab.received - max(last.received, self._started)
            was_missed = last.was_restamped and (reading.is_replayed or silence < _REPEAT_SECONDS)
            is_repeat = abs(gap) < _REPEAT_SECONDS or (gap > 0 and is_recent and was_missed)
        else:
            is_repeat = is_suspect and len(last.suspects) >= (1 if is_in_step else _RAPID_RUN - 2)
        if is_repeat or (is_suspect and is_in_step and not reading.has_sample_time):
            for suspect in last.suspects:
                self._log_repeat(address, suspect, 0)
            self._log_repeat(address, lab, _LOG_SECONDS)
            return replace(state, restamps=True, was_restamped=True, suspects=[]), None
        if is_suspect:
            pause = min(gap, max(lab.received - last.received, 0))
            lab = lab._replace(due=lab.received + 1.5 * pause + _JITTER_SECONDS)
        suspects = [*last.suspects, lab] if is_suspect else []
        return _TagState(lab.value, lab.time, lab.received, lab.value, suspects=suspects), lab

    def _log_repeat(self, address: str, lab: LabValue, pause: float) -> None:
        """Logs a repeat, unless one of this value was logged in the last `pause` seconds."""
        if address not in self._logged or time.monotonic() - self._logged[address] >= pause:
            self._logged[address] = time.monotonic()
            log.info("%s is taken for a repeat.", describe(lab))


def describe(lab: LabValue) -> str:
    """Returns a lab value in full, as the subject of a line of the log."""
    when = lab.local_time or datetime.fromtimestamp(lab.time, UTC).isoformat()
    return f"The lab value {lab.output} = {lab.value!r} of {lab.asset} at {when}"
