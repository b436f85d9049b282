"""Scores a candidate on the live version's traffic, and measures both against the lab values.

A request only leaves its rows in a bounded tray. A thread scores them later, and rests in
proportion to the time that it took. Rows that find the tray full are dropped.
"""

import asyncio
import logging
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from sensorserve.errors import ModelError
from sensorserve.model.result import BAD, InferenceResult
from sensorserve.model.windows import Series
from sensorserve.serving.catalog import ServedModel
from sensorserve.serving.request import InferenceRequest
from sensorserve.serving.shadow_metrics import ShadowMetrics
from sensorserve.serving.threads import use_threads

log = logging.getLogger(__name__)

_PAUSE_SECONDS = 0.1
_BUSY_SHARE = 0.03  # Of one core.
_TRAY_VALUES, _TRAY_REQUESTS = 40_000, 512


@dataclass
class _Tray:
    series: list[Series]
    answers: list[NDArray[np.float32]]
    room: int = _TRAY_VALUES
    dropped: int = 0


class Shadowing:
    def __init__(self, metrics: ShadowMetrics) -> None:
        self.candidates: Mapping[ServedModel, ServedModel] = {}  # By live version.
        self._metrics = metrics
        self._trays: dict[tuple[ServedModel, ServedModel], _Tray] = {}

    def offer(
        self,
        live: ServedModel,
        requests: Sequence[InferenceRequest],
        results: Sequence[InferenceResult | ModelError],
    ) -> None:
        candidate = self.candidates[live]
        if (tray := self._trays.get((live, candidate))) is None:
            tray = self._trays[live, candidate] = _Tray([], [])
        for request, result in zip(requests, results, strict=True):
            readings, history = request.readings, request.history
            if tray.room <= 0 or len(tray.series) == _TRAY_REQUESTS:
                tray.dropped += len(readings)
            elif isinstance(result, InferenceResult):
                answers = result.uncorrected
                if readings.size > _TRAY_VALUES:
                    kept = _TRAY_VALUES // readings.shape[1] + candidate.card.window
                    tray.dropped += max(0, len(readings) - kept)
                    readings, answers = readings[:kept].copy(), answers[:kept].copy()
                tray.room -= readings.size + (0 if history is None else history.size)
                tray.series.append((history, readings))
                tray.answers.append(answers)

    async def run(self) -> None:
        with ThreadPoolExecutor(1, "shadow", use_threads, (1,)) as pool:
            busy = 0.0
            while True:
                await asyncio.sleep(max(_PAUSE_SECONDS, busy / _BUSY_SHARE))
                trays, self._trays, busy = self._trays, {}, 0
                for pair, tray in trays.items():
                    if tray.series:
                        busy += await asyncio.wrap_future(pool.submit(self._score, *pair, tray))

    def _score(self, live: ServedModel, candidate: ServedModel, tray: _Tray) -> float:
        """Returns the CPU time that it took."""
        started, ours = time.thread_time(), np.concatenate(tray.answers)
        counts, differences = {"dropped": tray.dropped}, {}
        answered = np.isfinite(ours).all(axis=1)
        try:
            result = candidate.predictor.of_series(_in_its_order(live, candidate, tray.series))
        except Exception as error:
            if not isinstance(error, ModelError):
                log.warning("%s version %s failed: %r", live.name, candidate.version, error)
            counts["failed"] = len(ours)
        else:
            short = np.zeros(len(ours), bool) if result.short is None else result.short
            skipped, bad = short | ~answered, result.quality == BAD
            scored = ~skipped & ~bad
            for kind, rows in ("scored", scored), ("skipped", skipped), ("failed", bad & ~skipped):
                counts[kind] = int(rows.sum())
            theirs = dict(zip(candidate.predictor.outputs, result.predictions.T, strict=True))
            differences = {
                name: theirs[name][scored].astype(float) - values[scored]
                for name, values in zip(live.predictor.outputs, ours.T, strict=True)
                if name in theirs and scored.any()
            }
        self._metrics.count(live, candidate, counts, differences)
        return time.thread_time() - started


def _in_its_order(live: ServedModel, candidate: ServedModel, series: list[Series]) -> list[Series]:
    if live.predictor.inputs == candidate.predictor.inputs:
        return series
    if candidate.card.window == 1:
        series = [(None, np.concatenate([readings for _, readings in series]))]
    places = {name: i for i, name in enumerate(live.predictor.inputs)}
    order = [places[name] for name in candidate.predictor.inputs]
    return [(None if h is None else h.take(order, 1), rows.take(order, 1)) for h, rows in series]


@dataclass(frozen=True)
class LabErrors:
    """Mean absolute errors on the same lab values: after each one's own offsets, and before."""

    values: int
    live_mae: float
    shadow_mae: float
    live_raw_mae: float
    shadow_raw_mae: float


def lab_errors(live: ServedModel, candidate: ServedModel) -> dict[str, LabErrors]:
    """Uses each asset's latest values. One counts unless both versions found it implausible."""
    sizes: dict[str, list[Sequence[float]]] = {}
    for asset, state in live.assets.copy().items():
        theirs = other.misses if (other := candidate.assets.get(asset)) else {}
        for output in state.misses.keys() & theirs.keys():
            ours = state.misses[output]
            pairs = [(a, b) for key, a in ours.items() if (b := theirs[output].get(key))]
            sizes.setdefault(output, []).extend(
                (a.miss, b.miss, a.residual, b.residual)
                for a, b in pairs
                if not (a.refusal and b.refusal)
            )
    return {
        output: LabErrors(len(found), *np.abs(found).mean(axis=0).tolist())
        for output, found in sizes.items()
        if found
    }
