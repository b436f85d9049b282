"""Judges whether each asset's source, such as its gateway, is alive."""

import math
from collections import Counter
from dataclasses import dataclass, field
from itertools import pairwise

from sensorserve.stream.plant import Plant
from sensorserve.stream.tags.reading import Reading

_ON = frozenset(["1", "true", "on", "online", "up", "ok", "alive", "connected", "ready"])
_OFF = frozenset(["0", "false", "off", "offline", "down", "lost", "dead", "disconnected"])
_STATUSES, _BITS = _ON | _OFF, frozenset(["0", "1", "false", "true"])
_BEATS = 6  # So many at an even pace are no accident, as a gateway's reconnections are.
_MIN_LONGEST_BEAT_SECONDS = 60


@dataclass(slots=True)
class _AliveTag:
    """An `alive` tag is a status, such as a last will, until it shows itself to be a heartbeat."""

    longest_beat: float
    word: str | None = None
    is_heartbeat: bool = False
    toggles: bool = False
    repeats: list[float] = field(default_factory=list)  # The latest times of each.
    flips: list[float] = field(default_factory=list)

    def hear(self, reading: Reading, when: float) -> bool:
        """Takes an update, and returns whether it is a sign of life."""
        before, word = self.word, _word(reading)
        self.word = word
        if word != before:
            self.repeats.clear()
        if word is None:
            return False
        if word not in _STATUSES:
            self.is_heartbeat = True
            return word != before or not word.lstrip("-")[:1].isdigit()  # A counter must move.
        if not reading.is_replayed:
            if word != before and {word, before} <= _BITS and self._beats(self.flips, when):
                self.is_heartbeat = self.toggles = True
            self.is_heartbeat |= word in _ON and self._beats(self.repeats, when)
        return word != before or not self.toggles

    def _beats(self, times: list[float], when: float) -> bool:
        """Adds a time, and returns whether the latest ones are evenly spaced."""
        times[:] = *times[1 - _BEATS :], when
        gaps = [later - earlier for earlier, later in pairwise(times)]
        return len(times) == _BEATS and max(gaps) <= min(2 * min(gaps), self.longest_beat)


def _word(reading: Reading) -> str | None:
    word = reading.text and reading.text.casefold()
    return word if word in _STATUSES or math.isnan(reading.value) else f"{reading.value:.17g}"


class Liveness:
    """Notes when each tag was last heard. Times are on the monotonic clock."""

    def __init__(self, plant: Plant) -> None:
        self._assets, self._is_subscribed = plant.assets, plant.opcua is not None
        users = Counter(tag for asset in plant.assets.values() for tag in asset.readings.values())
        # A tag that assets share, such as the weather, says nothing of any one's source.
        self._own = {
            name: [tag for tag in asset.readings.values() if users[tag] == 1]
            or [*asset.readings.values()]
            for name, asset in plant.assets.items()
        }
        longest = max(plant.stale_after or 2 * (plant.every or 0), _MIN_LONGEST_BEAT_SECONDS)
        self._alive = {a.alive: _AliveTag(longest) for a in plant.assets.values() if a.alive}
        self._heard: dict[str, float] = {}

    def hear(self, address: str, reading: Reading, when: float) -> None:
        """Takes any update of a tag, even a bad or an old one."""
        if (tag := self._alive.get(address)) and (
            # A subscription's first value may be a counter that has stopped.
            not tag.hear(reading, when) or (self._is_subscribed and reading.is_replayed)
        ):
            return
        self._heard[address] = max(when, self._heard.get(address, -math.inf))

    def forget(self) -> None:
        """Makes every source silent, until it is heard again."""
        self._heard = {}

    def is_off(self, address: str) -> bool:
        """Returns whether it is an `alive` tag that says that its source is down."""
        return (
            (tag := self._alive.get(address)) is not None and tag.word in _OFF and not tag.toggles
        )

    def why_silent(self, asset: str, fresh_since: float) -> str | None:
        """Returns why the asset's source may be dead, or None if it is alive."""
        address, witnesses = self._assets[asset].alive, self._own[asset]
        if address:
            tag = self._alive[address]
            if tag.word is None or self.is_off(address):
                return f"Its `alive` tag is {'missing' if tag.word is None else 'off'}"
            if tag.is_heartbeat:
                witnesses = []
        if self._is_subscribed and witnesses:
            return None
        heard = (self._heard.get(tag or "", -math.inf) for tag in (address, *witnesses))
        if any(when > fresh_since for when in heard):
            return None
        return "Its source is silent" + ("" if witnesses else ": its `alive` tag has stopped")
