"""Turns an MQTT message into readings of the tags on its topic."""

import math
import re
import time
from collections import defaultdict
from collections.abc import Iterator
from datetime import UTC, tzinfo

import msgspec

from sensorserve.feedback.observation import parse_iso
from sensorserve.model.categories import label_text
from sensorserve.stream.json_paths import Document, JsonPaths
from sensorserve.stream.tags.reading import Reading, finite_number
from sensorserve.tables.columns.quality_codes import is_good_code

_MAX_PLAIN_BYTES, _MAX_JSON_BYTES = 4096, 4 * 2**20
_MILLISECONDS_FROM = 1e11  # As seconds, a larger time would be over 3,000 years from 1970.
_UNIX_TIME = re.compile(r"\d{10}(?:\d{3}|\.\d+)?")
_WORDS = {"true": 1.0, "false": 0.0, "on": 1.0, "off": 0.0}
_UNREADABLE = ValueError, OverflowError, RecursionError
# A time or a quality under another name is refused. If ignored, it would pass as fresh and good.
_OTHER_NAMES = {
    "time": re.compile(r"(?i)ts?|.*(?:time|stamp|date).*"),
    "quality": re.compile(r"(?i)qc?|.*(?:qual|stat[eu]|valid|good|bad|err|fault).*"),
}

_decode = msgspec.json.Decoder(dict[str, object]).decode


class Topic:
    """The tags that share a topic. `zone` is that of times without one."""

    def __init__(self, zone: tzinfo | None, *, has_lab_values: bool) -> None:
        self._zone, self._is_lab = zone, has_lab_values
        self.addresses: list[str] = []
        self._plain: str | None = None
        self._paths: dict[str | None, dict[str, JsonPaths]] = defaultdict(dict)  # By their `id`.

    def add(self, address: str, paths: JsonPaths | None) -> None:
        """Adds a tag. One without paths takes the whole message."""
        self.addresses.append(address)
        if paths:
            self._paths[paths.id][address] = paths
        else:
            self._plain = address

    def read(self, payload: bytes, *, is_replayed: bool) -> Iterator[tuple[str, Reading | str]]:
        """Yields the address of each tag in the message, with a reading or with why it has none."""
        zone, is_lab = self._zone, self._is_lab
        if self._plain:
            try:
                reading = parse_reading(payload, retained=is_replayed, zone=zone, is_lab=is_lab)
                yield self._plain, reading
            except _UNREADABLE as error:
                yield self._plain, str(error)
        if not self._paths:
            return
        try:
            if len(payload) > _MAX_JSON_BYTES:
                raise ValueError
            document = Document(payload)
        except _UNREADABLE:
            problem = f"its message is not JSON of at most {_MAX_JSON_BYTES >> 20} MiB"
            yield from ((address, problem) for address in self.addresses if address != self._plain)
            return
        for text in (None, *(document.texts & self._paths.keys())):
            for address, paths in self._paths.get(text, {}).items():
                try:
                    samples = paths.samples(document)
                except _UNREADABLE as error:
                    yield address, str(error)
                    continue
                for sample in samples:
                    try:
                        yield address, _reading(*sample, is_replayed, zone, is_lab)
                    except _UNREADABLE as error:
                        yield address, str(error)


def parse_reading(
    payload: bytes, *, retained: bool, zone: tzinfo | None = None, is_lab: bool = False
) -> Reading:
    """Parses a bare value or {"value", "time", "quality"}, and raises ValueError otherwise."""
    return _reading(*_plain(payload), retained, zone, is_lab)


def _plain(payload: bytes) -> tuple[object, object, object]:
    """Returns the value, time and quality of a message for a tag without paths."""
    if len(payload) > _MAX_PLAIN_BYTES:
        raise ValueError(f"its message is over the limit of {_MAX_PLAIN_BYTES:,} bytes")
    try:
        if not (bare := payload.decode().strip()).startswith("{"):
            if bare.startswith('"'):
                return msgspec.json.decode(bare, type=str), None, None
            return None if bare.lower() in ("null", "nan") else bare, None, None
        fields = _decode(payload)
    except ValueError:
        raise ValueError("its message is neither text nor valid JSON") from None
    if "value" not in fields:
        raise ValueError("its message has no `value`. Give the tag as { topic, value }")
    if "timestamp" in fields:
        fields.setdefault("time", fields["timestamp"])
    for name, aliases in _OTHER_NAMES.items():
        if name not in fields and any(map(aliases.fullmatch, fields)):
            raise ValueError(
                f"its {name} is not called `{name}`. Give the tag as {{ topic, value, {name} }}"
            )
    return fields["value"], fields.get("time"), fields.get("quality")


def _reading(
    value: object,
    when: object,
    quality: object,
    is_replayed: bool,
    zone: tzinfo | None,
    is_lab: bool,
) -> Reading:
    if not isinstance(value, int | float | str | None):
        raise ValueError("its value is a list or an object")
    seconds, local_time = (None, None) if when is None else _seconds(when, zone, is_lab)
    if isinstance(quality, float) and quality.is_integer():
        quality = int(quality)
    is_good = quality is None or (isinstance(quality, str | int) and _is_good(quality))
    if not is_good or value is None or not (text := label_text(value)):
        return Reading(math.nan, seconds, is_replayed, seconds is not None)
    number = _WORDS.get(text.lower(), finite_number(value))
    return Reading(number, seconds, is_replayed, seconds is not None, text, local_time)


def _is_good(quality: str | int) -> bool:
    return quality in ("true", "True") or is_good_code(quality)


def _seconds(when: object, zone: tzinfo | None, is_lab: bool) -> tuple[float, str | None]:
    """Returns a time in seconds since 1970, and its text if its zone is unknown."""
    local_time = None
    if isinstance(when, str) and not _UNIX_TIME.fullmatch(when):
        try:
            written = parse_iso(when)
        except ValueError:
            raise ValueError("its time is neither ISO 8601 nor Unix time") from None
        if written.tzinfo or not zone:
            local_time = None if written.tzinfo else when
            seconds = written.replace(tzinfo=written.tzinfo or UTC).timestamp()
        else:
            first, second = (written.replace(tzinfo=zone, fold=fold).timestamp() for fold in (0, 1))
            seconds = _either(first, second, is_lab)
    elif isinstance(when, int | float | str) and not isinstance(when, bool):
        seconds = float(when) / (1000 if float(when) > _MILLISECONDS_FROM else 1)
    else:
        raise ValueError("its time is neither ISO 8601 nor Unix time")
    if not 0 < seconds < _MILLISECONDS_FROM:
        raise ValueError("its time is null or out of range")
    return seconds, local_time


def _either(first: float, second: float, is_lab: bool) -> float:
    """Picks between the two meanings that a local time has when the clocks change."""
    now = time.time()
    if not is_lab:
        return min(first, second, key=lambda seconds: abs(seconds - now))
    if first == second or now < second > first:  # A sample may be old, but is never in the future.
        return first
    raise ValueError("its time is one that the clocks showed twice, or skipped. Give its offset")
