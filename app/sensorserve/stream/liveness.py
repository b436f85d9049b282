"""Judges whether each asset's source, such as its gateway, is alive."""

import math
from collections import Counter
from dataclasses import dataclass

from sensorserve.stream.plant import Plant
from sensorserve.stream.reading import Reading

_ON = frozenset(["1", "true", "on", "online", "up", "ok", "alive", "connected", "ready"])
_OFF = frozenset(["0", "false", "off", "offline", "down", "lost", "dead", "disconnected"])


@dataclass(slots=True)
class _AliveTag:
    """An `alive` tag is a status, such as a last will, until it shows itself to be a heartbeat."""

    word: str | None = None
    is_heartbeat: bool = False
    heard_live: bool = False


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
        self._alive = {asset.alive: _AliveTag() for asset in plant.assets.values() if asset.alive}
        self._heard: dict[str, float] = {}

    def hear(self, address: str, reading: Reading, when: float) -> None:
        """Takes any update of a tag, even a bad or an old one."""
        if tag := self._alive.get(address):
            word = reading.text or (None if math.isnan(reading.value) else f"{reading.value:g}")
            word, is_live = word and word.casefold(), not reading.is_replayed
            is_repeat = word == tag.word and word in _ON and tag.heard_live and is_live
            tag.is_heartbeat |= is_repeat or not (word is None or word in _ON or word in _OFF)
            tag.word, tag.heard_live = word, is_live
            if self._is_subscribed and not is_live:  # The server may show a counter that stopped.
                return
        self._heard[address] = max(when, self._heard.get(address, -math.inf))

    def forget(self) -> None:
        """Makes every source silent, until it is heard again."""
        self._heard = {}

    def why_silent(self, asset: str, fresh_since: float) -> str | None:
        """Returns why the asset's source may be dead, or None if it is alive."""
        address, witnesses = self._assets[asset].alive, self._own[asset]
        if address:
            tag = self._alive[address]
            if tag.word is None or tag.word in _OFF:
                return f"Its `alive` tag is {'missing' if tag.word is None else 'off'}"
            if tag.is_heartbeat:
                witnesses = []
        if self._is_subscribed and witnesses:
            return None
        heard = (self._heard.get(tag or "", -math.inf) for tag in (address, *witnesses))
        return None if any(when > fresh_since for when in heard) else "Its source is silent"
