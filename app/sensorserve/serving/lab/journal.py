"""Writes the live versions' alarms and refusals to the database, where `report` reads them."""

import asyncio
import logging
import math
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import TYPE_CHECKING, NamedTuple, TypeVar
from weakref import WeakKeyDictionary

from sensorserve.feedback.correction.replay import AssetState
from sensorserve.feedback.journal import Findings, Refusal, VersionFacts
from sensorserve.inference.served_model import ServedModel
from sensorserve.model.card import ModelCard
from sensorserve.registry.catalog import Catalog, Versions
from sensorserve.serving.lab.service import LabService, in_thread
from sensorserve.settings import Settings

if TYPE_CHECKING:
    from sensorserve.feedback.storage.journal import JournalStore

log = logging.getLogger(__name__)

_POLL_SECONDS, _RETRY_SECONDS, _FINISH_SECONDS = 0.25, 2, 1

_T = TypeVar("_T")


class _Written(NamedTuple):
    """An asset's state that the journal agrees with, until the clock raises another alarm."""

    state: AssetState | None
    until: float


_UNCHECKED = _Written(None, -math.inf)


class Journal:
    """Keeps the journal in step with this worker's states. Every worker runs one.

    While no state changes, it does not use the database.
    """

    def __init__(self, lab: LabService, catalog: Callable[[], Catalog], settings: Settings) -> None:
        self._zone_or = settings.zone_or
        self._lab, self._catalog, self._pool = lab, catalog, ThreadPoolExecutor(1, "journal")
        self._written = WeakKeyDictionary[ServedModel, dict[str, _Written]]()
        self._described: dict[str, tuple[int, dict[str, ModelCard]]] = {}  # With the generation.

    async def run(self) -> None:
        """Follows the states until it is cancelled."""
        logged = None
        try:
            while True:
                await asyncio.sleep(_POLL_SECONDS)
                try:
                    await self.catch_up()
                    logged = None
                except Exception as error:
                    if str(error) != logged:
                        log.error("The journal for `report` is behind: %s", logged := str(error))
                    await asyncio.sleep(_RETRY_SECONDS)
        finally:
            self._pool.shutdown(wait=False, cancel_futures=True)

    async def finish(self) -> None:
        """Writes the last changes at a shutdown. What it cannot write, the next start does."""
        with suppress(Exception):
            await asyncio.wait_for(self.catch_up(), _FINISH_SECONDS)

    async def catch_up(self) -> None:
        """Writes whatever has changed, for each model whose lab values have been replayed."""
        for name, versions in self._catalog().versions.items():
            if self._is_current(versions.described):
                await self.describe(name, versions)
                if versions.live:
                    await self._follow(versions.live)
            for model in versions.loaded.values():
                if model is not versions.live:  # After a rollback, the journal has another's word.
                    self._written.pop(model, None)

    async def describe(self, name: str, versions: Versions) -> None:
        """Stores the lab delay and units of the model's versions, unless it has done so."""
        current = self._lab.store().generation, versions.cards
        if self._described.get(name) != current:
            known = {version: self._facts(card) for version, card in versions.cards.items()}
            await self._call(lambda journal: journal.add_versions(name, known))
            self._described[name] = current

    async def _follow(self, model: ServedModel) -> None:
        if (written := self._written.get(model)) is None:
            alarmed = await self._call(lambda journal: journal.alarmed_assets(model.name))
            written = self._written[model] = dict.fromkeys(alarmed, _UNCHECKED)
        states, now = self._lab.assets(model).copy(), time.time()
        for asset in states.keys() | written.keys():
            state, until = written.get(asset, _UNCHECKED)
            if state is not states.get(asset) or now > until:
                written[asset] = await self._write(model, asset)

    async def _write(self, model: ServedModel, asset: str) -> _Written:
        name = model.name
        if not self._is_current(model, asset):
            return _UNCHECKED
        seen, findings = self._look(model, asset)
        if await self._call(lambda journal: journal.agrees(name, asset, findings)):
            return seen
        if self._lab.problem:
            return _UNCHECKED
        # This worker may be the one that is behind, so it first replays all up to a known revision.
        revision = await self._lab.replayed_revision((name, asset))
        if not self._is_current(model, asset) or self._catalog().live.get(name) is not model:
            return _UNCHECKED
        seen, findings = self._look(model, asset)
        is_written = await self._call(lambda j: j.update(name, asset, findings, revision))
        return seen if is_written else _UNCHECKED

    def _is_current(self, model: ServedModel, asset: str = "") -> bool:
        lab = self._lab
        return lab.has_replayed(model) and not lab.problem and (model, asset) not in lab.failures

    def _look(self, model: ServedModel, asset: str) -> tuple[_Written, Findings]:
        if (state := self._lab.assets(model).get(asset)) is None:
            return _Written(None, math.inf), Findings(model.version)
        now = time.time()
        due = (drift.stale_from for drift in state.drift.values() if drift.stale_from >= now)
        refusals = {
            output: {key: Refusal(False, why) for key, why in state.set_aside[output].items()}
            | {key: Refusal(True, why) for key, why in refused.items()}
            for output, refused in state.refusals.items()
        }
        alarms = {(str(a.kind), a.output or ""): a.reason for a in state.alarms_at(now)}
        oldest, frozen = state.oldest, state.controls.frozen_revision
        if reset := state.controls.reset:  # The values before it did count in their time.
            oldest = {output: max(reset, oldest.get(output, reset)) for output in refusals}
        findings = Findings(model.version, alarms, refusals, oldest, frozen)
        return _Written(state, min(due, default=math.inf)), findings

    async def _call(self, work: "Callable[[JournalStore], _T]") -> _T:
        def call() -> _T:
            from sensorserve.feedback.storage.journal import JournalStore

            return work(JournalStore(self._lab.store()))

        return await in_thread(self._pool, call)

    def _facts(self, card: ModelCard) -> VersionFacts:
        units = {column.name: column.unit for column in card.outputs if column.unit}
        return VersionFacts(card.lab_delay, card.average, units, self._zone_or(card.time_zone))
