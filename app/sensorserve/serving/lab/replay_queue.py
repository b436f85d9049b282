"""Replays whatever has changed in the database into the served models, a little at a time."""

import logging
import time
from collections import OrderedDict
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial
from itertools import chain
from typing import TYPE_CHECKING
from weakref import WeakKeyDictionary

from sensorserve.feedback.correction.loop import HISTORY
from sensorserve.feedback.correction.predictions import KeptPredictions
from sensorserve.feedback.correction.replay import AssetState, replay
from sensorserve.feedback.observation import NO_CONTROLS, Controls, Observation
from sensorserve.feedback.storage.location import StoreError
from sensorserve.inference.served_model import ServedModel

if TYPE_CHECKING:
    from sensorserve.feedback.storage.observations import ObservationStore

log = logging.getLogger(__name__)

_TURN_SECONDS = 0.02  # Then writes, polls and other versions get their turn.

Key = tuple[str, str]  # A model's name, and an asset.


@dataclass(frozen=True)
class _Progress:
    """Where the queue stood at the end of a turn. It never changes, so any thread may read it."""

    turn: int = 0
    assets_left: int = 0
    known: frozenset[ServedModel] = frozenset()  # Replayed, or else waiting.
    waiting: frozenset[ServedModel] = frozenset()
    unfinished: frozenset[ServedModel] = frozenset()  # It lacks what no write would wait for.
    failures: dict[tuple[ServedModel, str], str] = field(default_factory=dict)  # By asset.


class _WithdrawnError(Exception):
    """A sample has left the database since its replay began."""


@dataclass
class _Job:
    """The replay of one asset into one version."""

    asked: int  # The turn that found its oldest change.
    steps: Iterator[None] | None = None  # Once it has begun.
    asked_again: int | None = None  # The turn that found a change after it had begun.


class ReplayQueue:
    """Keeps the assets that wait for a replay, and works through them. The versions take turns.

    Only one thread may call its methods. Others may read `progress` and `states`.
    """

    def __init__(self) -> None:
        self.progress = _Progress()
        # Weak, so that a request under way keeps its version's corrections through a reload.
        self.states = WeakKeyDictionary[ServedModel, dict[str, AssetState]]()
        self._kept = WeakKeyDictionary[ServedModel, dict[str, KeptPredictions]]()
        self._backlog = OrderedDict[ServedModel, OrderedDict[str, _Job]]()
        self._unreplayed: dict[ServedModel, set[str]] = {}  # Each known version's assets.
        self._first_pass_ended: dict[ServedModel, int] = {}  # The turn, once none of those is left.
        self._failures: dict[tuple[ServedModel, str], str] = {}
        self._read = lru_cache(8)(_read)  # A model's versions share it, until the next change.
        self._revision = self._generation = self._turn = 0

    def catch_up(
        self,
        store: "ObservationStore",
        models: Collection[ServedModel],
        first: Collection[tuple[ServedModel, str]] = (),
    ) -> None:
        """Takes one turn, beginning with these versions' assets if they are waiting."""
        self._turn += 1
        try:
            self._find_work(store, models)
            for model, asset in first:
                if asset in self._backlog.get(model, ()):
                    self._backlog.move_to_end(model, last=False)
                    self._backlog[model].move_to_end(asset, last=False)
            deadline = time.monotonic() + _TURN_SECONDS
            while self._backlog:
                self._work_on(store, next(iter(self._backlog)), deadline)
                if time.monotonic() >= deadline:
                    break
        finally:
            known = frozenset(self._unreplayed)
            self._failures = {key: why for key, why in self._failures.items() if key[0] in known}
            self._first_pass_ended = {
                model: self._first_pass_ended.get(model, self._turn)
                for model, assets in self._unreplayed.items()
                if not assets
            }
            self.progress = _Progress(
                self._turn,
                sum(map(len, self._backlog.values())),
                known,
                frozenset(self._backlog),
                frozenset(filter(self._is_unfinished, known)),
                dict(self._failures),
            )

    def waits_since(self, model: ServedModel, asset: str) -> int | None:
        """Returns the turn that found the asset's oldest change which is not yet replayed."""
        job = self._backlog[model].get(asset) if model in self._backlog else None
        return job.asked if job else None

    def is_past_first_pass(self, model: ServedModel) -> bool:
        """Returns whether each asset has had a replay. From then on, writes must wait for it."""
        return model in self._first_pass_ended

    def _is_unfinished(self, model: ServedModel) -> bool:
        """Returns whether it lacks its first pass, or a change that was made during that."""
        if (ended := self._first_pass_ended.get(model)) is None:
            return True
        return model in self._backlog and any(
            job.asked <= ended for job in self._backlog[model].values()
        )

    def _work_on(self, store: "ObservationStore", model: ServedModel, deadline: float) -> None:
        """Takes at least one step for this version, and sends it to the back of the queue."""
        jobs = self._backlog[model]
        self._backlog.move_to_end(model)
        while jobs:
            asset, job = next(iter(jobs.items()))
            steps, job.steps = job.steps or self._replay(store, model, asset), None
            try:
                next(steps)  # If it raises, it begins again, with the predictions that it has made.
                job.steps = steps
            except _WithdrawnError:
                self._read.cache_clear()
            except StopIteration:
                del jobs[asset]
                self._unreplayed[model].discard(asset)
                if job.asked_again:
                    jobs[asset] = _Job(job.asked_again)
            if time.monotonic() >= deadline:
                break
        if not jobs:
            del self._backlog[model]

    def _replay(self, store: "ObservationStore", model: ServedModel, asset: str) -> Iterator[None]:
        """Replays one asset into one version, in steps. A fault there costs no other model."""
        assets, kept = self.states.setdefault(model, {}), self._kept.setdefault(model, {})
        predictor, histories = model.predictor, partial(_histories, store)
        at_once = max(1, int(_TURN_SECONDS / model.cost.row))
        try:
            controls, history = self._read(store, (model.name, asset), tuple(predictor.outputs))
            if any(history.values()) or controls != NO_CONTROLS:
                samples = [*chain.from_iterable(history.values())]
                known = kept.setdefault(asset, KeptPredictions())
                yield from known.predict_new(predictor, samples, histories, at_once)
                predictions = known.update(predictor, samples, histories)
                assets[asset] = replay(predictor, history, controls, predictions)
            else:
                assets.pop(asset, None)
                kept.pop(asset, None)
            self._failures.pop((model, asset), None)
        except (StoreError, MemoryError, _WithdrawnError):
            raise
        except Exception as error:
            why = self._failures[model, asset] = (
                f"{model.name} version {model.version} keeps its last offsets for the asset "
                f"{asset!r}, whose lab values could not be replayed: {error!r}"
            )
            log.error("%s", why)
            if asset in assets:
                assets[asset] = replace(assets[asset], is_outdated=True)

    def _find_work(self, store: "ObservationStore", models: Collection[ServedModel]) -> None:
        """Queues changed assets first, then all assets of a new version or a restored database."""
        revision, changed = store.changes(self._revision)
        restored = revision < self._revision or store.generation != self._generation
        new_models = [model for model in models if restored or model not in self._unreplayed]
        stored = store.changes(0)[1] if new_models else ()
        if changed or new_models:
            self._read.cache_clear()
        if restored:  # Its numbers may be those of other samples.
            self._kept.clear()
            for job in chain.from_iterable(jobs.values() for jobs in self._backlog.values()):
                job.steps = None
        for model in self._unreplayed.keys() - models:
            del self._unreplayed[model]
            self._backlog.pop(model, None)
        for model in new_models:
            assets = {asset for name, asset in stored if name == model.name}
            self._first_pass_ended.pop(model, None)
            self._unreplayed[model] = assets.union(self.states.get(model, ()))
            for asset in self._unreplayed[model]:
                self._ask(model, asset)
        for name, asset in changed:
            for model in (model for model in models if model.name == name):
                self._ask(model, asset)
                self._backlog[model].move_to_end(asset, last=False)
        self._revision, self._generation = revision, store.generation

    def _ask(self, model: ServedModel, asset: str) -> None:
        """Queues a replay. One that has begun goes on, or frequent changes would let none end."""
        job = self._backlog.setdefault(model, OrderedDict()).setdefault(asset, _Job(self._turn))
        if job.steps:
            job.asked_again = job.asked_again or self._turn


def _histories(store: "ObservationStore", numbers: list[int]) -> dict[int, str | None]:
    """Returns all these samples' histories. A prediction without one would outlast a restore."""
    if len(histories := store.histories(numbers)) < len(numbers):
        raise _WithdrawnError
    return histories


def _read(
    store: "ObservationStore", key: Key, outputs: tuple[str, ...]
) -> tuple[Controls, dict[str, list[Observation]]]:
    """Returns the controls, and each output's latest values and those of a frozen correction."""
    controls, latest = store.controls(*key), store.latest(*key, outputs, HISTORY)
    if (frozen := controls.frozen_revision) is not None:
        before = store.latest(*key, outputs, HISTORY, frozen)
        latest = {k: [*before[k], *(o for o in latest[k] if o.number > frozen)] for k in outputs}
    return controls, latest
