"""Keeps track of the versions that callers ask for by number, so that the rest stay unloaded."""

import asyncio
import contextlib
import time

from sensorserve.inference.served_model import ServedModel

IDLE_SECONDS = 60
_MOST_ASKED = 1024  # Numbers that do not exist count too, until the next look at the folder.


class Demand:
    def __init__(self) -> None:
        self.used: set[ServedModel] = set()  # Since the last look at the folder.
        self._last_used: dict[tuple[str, str], float] = {}
        self._asked: set[tuple[str, str]] = set()
        self._urgent, self._looked = asyncio.Event(), asyncio.Event()

    async def ask(self, name: str, version: str) -> None:
        """Waits until the folder has been looked at for this version."""
        if len(self._asked) < _MOST_ASKED:
            self._asked.add((name, version))
        self._urgent.set()
        await self._looked.wait()

    async def next_look(self, seconds: float) -> tuple[set[tuple[str, str]], asyncio.Event]:
        """Waits that long, unless someone asks. Returns what is wanted, and what they wait on."""
        await asyncio.sleep(seconds / 20)
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._urgent.wait(), seconds)
        now, asked, looked = time.monotonic(), self._asked, self._looked
        self._last_used |= {(model.name, model.version): now for model in self.used}
        self._last_used = {k: t for k, t in self._last_used.items() if now - t < IDLE_SECONDS}
        self._asked, self._looked = set(), asyncio.Event()
        self.used.clear()
        self._urgent.clear()
        return asked | self._last_used.keys(), looked
