"""Replays whatever has changed in the database into the served models, a little at a time."""

import time
import weakref
from collections import OrderedDict
from functools import cache, partial
from typing import TYPE_CHECKING

from sensorserve.feedback.replay import HISTORY, replay
from sensorserve.serving.catalog import Catalog, ServedModel

if TYPE_CHECKING:
    from sensorserve.feedback.store import Store

_TURN_SECONDS = 0.2  # Then writes and polls get their turn, however many assets are left.

Key = tuple[str, str]  # A model's name, and an asset.


class ReplayQueue:
    """One thread at a time may use it."""

    def __init__(self) -> None:
        self.backlog = OrderedDict[Key, set[ServedModel]]()
        self.known = weakref.WeakSet[ServedModel]()  # Replayed, or else in the backlog.
        self._revision = 0

    def catch_up(self, store: "Store", catalog: Catalog, first: Key | None = None) -> None:
        self._find_work(store, catalog)
        if first is not None and first in self.backlog:
            self.backlog.move_to_end(first, last=False)
        deadline = time.monotonic() + _TURN_SECONDS
        while self.backlog and time.monotonic() < deadline:
            name, asset = key = next(iter(self.backlog))
            latest = cache(partial(store.latest, name, asset, limit=HISTORY))
            for model in self.backlog[key]:
                history = {output: latest(output) for output in model.predictor.outputs}
                if any(history.values()):
                    model.assets[asset] = replay(model.predictor, history)
                else:
                    model.assets.pop(asset, None)
            del self.backlog[key]

    def _find_work(self, store: "Store", catalog: Catalog) -> None:
        revision, changed = store.changes(self._revision)
        if revision < self._revision:  # It was restored from a backup.
            self.known.clear()
        models = (model for versions in catalog.versions.values() for model in versions.values())
        if fresh := [model for model in models if model not in self.known]:
            stored = store.changes(0)[1]
            for model in fresh:
                for asset in {a for name, a in stored if name == model.name} | model.assets.keys():
                    self.backlog.setdefault((model.name, asset), set()).add(model)
        for key in changed:
            self.backlog[key] = set(catalog.versions.get(key[0], {}).values())
            self.backlog.move_to_end(key, last=False)
        self._revision = revision
        self.known.update(fresh)
