"""Keeps track of the versions that are being loaded."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from sensorserve.common.load_turns import Load, LoadInterrupted
from sensorserve.inference.backends.device import use_threads
from sensorserve.registry.version_loader import VersionLoader, VersionState, stamp_of

_Key = tuple[str, int]  # A model's name, and a version.


@dataclass(frozen=True)
class Loading:
    """A version that will serve once it has been compiled, checked and given its corrections."""

    name: str
    version: str
    waits_for: str | None
    started: float = field(default_factory=time.monotonic, compare=False)

    @property
    def seconds(self) -> float:
        """How long it has been loading."""
        return time.monotonic() - self.started

    def describe(self) -> str:
        """Returns a sentence that says so."""
        cause = f", and waits for {self.waits_for}" if self.waits_for else ""
        return (
            f"{self.name} version {self.version} has been loading for {self.seconds:.0f} s{cause}."
        )


class Loads:
    """Loads versions in the caller's thread or, once `on_done` is set, in threads of their own."""

    def __init__(self, loader: VersionLoader) -> None:
        self.on_done: Callable[[], None] | None = None  # It is called in the load's thread.
        self._loader = loader
        self._running: dict[_Key, tuple[object, Load[VersionState]]] = {}  # With the file's stamp.
        self._asked: set[_Key] = set()

    def load(
        self, name: str, version: int, path: Path, last: VersionState, *, urgent: bool = False
    ) -> VersionState | None:
        """Returns the version's new state, or None if it is still loading."""
        key, work = (name, version), partial(self._loader.load, name, version, path, last)
        if self.on_done is None:
            try:
                return work()
            except LoadInterrupted:  # Start-up has waited long enough for its plug-in.
                return None
        self._asked.add(key)
        stamp, (loaded_stamp, load) = stamp_of(path), self._running.get(key, (None, None))
        if load is None or loaded_stamp != stamp:
            self._cancel(key)
            load, on_done = Load(partial(_on_one_core, work), urgent), self.on_done
            load.future.add_done_callback(lambda _: on_done())
            self._running[key] = stamp, load
        load.urgent |= urgent
        return None

    def finished(self, name: str, version: int) -> VersionState | None:
        """Returns the result of the version's load, once, if it has ended."""
        _, load = self._running.get((name, version), (None, None))
        if load is None or not load.future.done():
            return None
        del self._running[name, version]
        return load.future.result()

    def describe(self, name: str, version: int) -> Loading:
        """Describes a version for which `load` has returned None."""
        if (name, version) not in self._running:
            return Loading(name, str(version), "a plug-in")
        _, load = self._running[name, version]
        return Loading(name, str(version), load.waits_for, load.started)

    def cancel_unasked(self) -> None:
        """Ends each load that has not been asked for since the last call."""
        for key in self._running.keys() - self._asked:
            self._cancel(key)
        self._asked = set()

    def cancel_all(self) -> None:
        """Ends every load."""
        self._asked.clear()
        self.cancel_unasked()

    def _cancel(self, key: _Key) -> None:
        if key in self._running:
            self._running.pop(key)[1].cancel()


def _on_one_core(work: Callable[[], VersionState]) -> VersionState:
    use_threads(1)
    return work()
