"""Replays whatever has changed in the database into the served models, a little at a time."""

import logging
import time
from collections import OrderedDict
from dataclasses import dataclass, field, replace
from functools import cache, partial
from itertools import chain
from typing import TYPE_CHECKING
from weakref import WeakKeyDictionary

from sensorserve.feedback.correction.loop import HISTORY
from sensorserve.feedback.correction.predictions import KeptPredictions
from sensorserve.feedback.correction.replay import AssetState, replay
from sensorserve.feedback.observation import NO_CONTROLS, Observation
from sensorserve.feedback.storage.location import StoreError
from sensorserve.inference.served_model import ServedModel
from sensorserve.registry.catalog import Catalog

if TYPE_CHECKING:
    from sensorserve.feedback.storage.observations import ObservationStore

log = logging.getLogger(__name__)

_TURN_SECONDS = 0.2  # Then writes and polls get their turn, however many assets are left.

Key = tuple[str, str]  # A model's name, and an asset.


@dataclass(frozen=True)
class _Progress:
    """Where the queue stood at the end of a turn. It never changes, so any thread may read it."""

    assets_left: int = 0
    known: frozenset[ServedModel] = frozenset()  # Replayed, or else waiting.
    waiting: frozenset[ServedModel] = frozenset()
    failures: dict[tuple[ServedModel, str], str] = field(default_factory=dict)  # By asset.


class ReplayQueue:
    """Keeps the assets that wait for a replay, and works through them.

    Only one thread may call `catch_up`. Others may read `progress` and `states`, and nothing else.
    """

    def __init__(self) -> None:
        self.progress = _Progress()
        # Weak, so that a request under way keeps its version's corrections through a reload.
        self.states = WeakKeyDictionary[ServedModel, dict[str, AssetState]]()
        self._kept = WeakKeyDictionary[ServedModel, dict[str, KeptPredictions]]()
        self._backlog = OrderedDict[Key, set[ServedModel]]()
        self._known: set[ServedModel] = set()
        self._failures: dict[tuple[ServedModel, str], str] = {}
        self._revision = self._generation = 0

    def catch_up(
        self, store: "ObservationStore", catalog: Catalog, first: Key | None = None
    ) -> None:
        """Takes one turn, beginning with the asset `first` if that is waiting."""
        try:
            self._find_work(store, catalog)
            if first is not None and first in self._backlog:
                self._backlog.move_to_end(first, last=False)
            deadline = time.monotonic() + _TURN_SECONDS
            while self._backlog and time.monotonic() < deadline:
                key = next(iter(self._backlog))
                self._replay(store, *key)
                del self._backlog[key]
        finally:
            known, waiting = frozenset(self._known), frozenset().union(*self._backlog.values())
            self._failures = {key: why for key, why in self._failures.items() if key[0] in known}
            self.progress = _Progress(len(self._backlog), known, waiting, dict(self._failures))

    def _replay(self, store: "ObservationStore", name: str, asset: str) -> None:
        """Replays one asset into each waiting version. A fault there costs no other model."""
        controls = store.controls(name, asset)
        latest = cache(partial(_history, store, (name, asset), controls.frozen_revision))
        for model in self._backlog[name, asset] & self._known:
            assets, kept = self.states.setdefault(model, {}), self._kept.setdefault(model, {})
            try:
                history = latest(tuple(model.predictor.outputs))
                if any(history.values()) or controls != NO_CONTROLS:
                    samples = chain.from_iterable(history.values())
                    known = kept.setdefault(asset, KeptPredictions())
                    predictions = known.update(model.predictor, samples, store.histories)
                    assets[asset] = replay(model.predictor, history, controls, predictions)
                else:
                    assets.pop(asset, None)
                    kept.pop(asset, None)
                self._failures.pop((model, asset), None)
            except (StoreError, MemoryError):
                raise
            except Exception as error:
                why = self._failures[model, asset] = (
                    f"{name} version {model.version} keeps its last offsets for the asset "
                    f"{asset!r}, whose lab values could not be replayed: {error!r}"
                )
                log.error("%s", why)
                if asset in assets:
                    assets[asset] = replace(assets[asset], is_outdated=True)

    def _find_work(self, store: "ObservationStore", catalog: Catalog) -> None:
        """Queues changed assets first, then all assets of a new version or a restored database."""
        revision, changed = store.changes(self._revision)
        models = set(catalog)
        restored = revision < self._revision or store.generation != self._generation
        if restored:  # Its numbers may be those of other samples.
            self._kept.clear()
        if new_models := models if restored else models - self._known:
            stored = store.changes(0)[1]
            for model in new_models:
                assets = {asset for name, asset in stored if name == model.name}
                for asset in assets.union(self.states.get(model, ())):
                    self._backlog.setdefault((model.name, asset), set()).add(model)
        for key in changed:
            versions = catalog.versions.get(key[0])
            self._backlog[key] = set(versions.loaded.values() if versions else ())
            self._backlog.move_to_end(key, last=False)
        self._known, self._revision, self._generation = models, revision, store.generation


def _history(
    store: "ObservationStore", key: Key, frozen: int | None, outputs: tuple[str, ...]
) -> dict[str, list[Observation]]:
    """Returns each output's latest values, and those that a frozen correction was made from."""
    latest = store.latest(*key, outputs, HISTORY)
    if frozen is not None:
        before = store.latest(*key, outputs, HISTORY, frozen)
        latest = {k: [*before[k], *(o for o in latest[k] if o.number > frozen)] for k in outputs}
    return latest
