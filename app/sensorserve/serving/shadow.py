"""Scores a candidate on the live version's traffic, and measures how the two differ.

A request only leaves its rows in a buffer, which holds one slice of its shadow's work. A thread
scores them later, and that shadow then rests in proportion to the time that it took. Rows that find
the buffer full are dropped.
"""

import asyncio
import logging
import math
import time
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Literal

import numpy as np
from prometheus_client import CollectorRegistry, Counter, Gauge
from prometheus_client.core import Metric

from sensorserve.common.arrays import Float32Array, Float64Array
from sensorserve.errors import ModelError
from sensorserve.evaluation.paired import paired_test
from sensorserve.feedback.correction.replay import AssetState
from sensorserve.inference.backends.device import use_threads
from sensorserve.inference.pipeline import Results
from sensorserve.inference.request import InferenceRequest
from sensorserve.inference.result import BAD, NOT_RUNNING, InferenceResult
from sensorserve.inference.served_model import ServedModel
from sensorserve.inference.slices import SLICE_SECONDS
from sensorserve.inference.windows import Fleet, Series
from sensorserve.model.card import Column, ModelCard
from sensorserve.model.categories import UNKNOWN

log = logging.getLogger(__name__)

_PREFIX = "sensorserve_shadow_"
_PAIR = ["model", "version", "shadow"]  # The labels that name a live version and its shadow.
_RESULTS = "scored", "dropped", "skipped", "failed"
_PAUSE_SECONDS = 0.1
_BUSY_SHARE = 0.03  # Of one core.
_BUFFER_VALUES, _BUFFER_REQUESTS = 40_000, 512
_MIN_LAB_VALUES = 10
_NEGLIGIBLE, _LARGE = 0.02, 0.5  # Differences between two errors, as shares of the smaller.


@dataclass(frozen=True)
class Disagreement:
    """The shadow's own prediction minus the live version's, over the scored rows.

    A category has only `share_different`, and a whole number has that too.
    """

    mean: float | None = None
    mean_absolute: float | None = None
    rms: float | None = None
    largest: float | None = None
    share_different: float | None = None


class ShadowMetrics:
    """The Prometheus metrics of the shadows."""

    def __init__(self, registry: CollectorRegistry) -> None:
        counter = partial(Counter, registry=registry)
        self._rows = counter(f"{_PREFIX}rows", "Rows offered to a shadow.", [*_PAIR, "result"])
        self._sums = counter(
            f"{_PREFIX}difference",
            "Summed distances of a shadow's predictions, above and below the live version's.",
            [*_PAIR, "output", "side"],
        )
        self._squares = counter(
            f"{_PREFIX}squared_difference", "Summed squares of those distances.", [*_PAIR, "output"]
        )
        self._mismatches = counter(
            f"{_PREFIX}mismatches",
            "Rows in which a shadow's category or whole number is not the live version's.",
            [*_PAIR, "output"],
        )
        self._largest = Gauge(
            f"{_PREFIX}largest_difference",
            "The largest of those distances.",
            [*_PAIR, "output"],
            multiprocess_mode="max",
            registry=registry,
        )
        self._maxima = defaultdict[tuple[str, ...], float](float)

    def count(
        self,
        live: ServedModel,
        shadow: ServedModel,
        rows: Mapping[str, int],
        differences: Mapping[str, Float64Array],
    ) -> None:
        """Adds one buffer's row counts, and each output's differences."""
        pair = live.name, live.version, shadow.version
        for column, other in _shared_outputs(live, shadow) if differences else ():
            key, values = (*pair, column.name), differences[column.name]
            if column.is_discrete and other.is_discrete:
                self._mismatches.labels(*key).inc(int(np.count_nonzero(values)))
            if column.type == "category":
                continue
            self._sums.labels(*key, "above").inc(float(values.clip(min=0).sum()))
            self._sums.labels(*key, "below").inc(-float(values.clip(max=0).sum()))
            self._squares.labels(*key).inc(float(np.square(values).sum()))
            self._maxima[key] = max(self._maxima[key], float(np.abs(values).max()))
            self._largest.labels(*key).set(self._maxima[key])
        for result, count in rows.items():
            self._rows.labels(*pair, result).inc(count)


def shadow_totals(
    families: Iterable[Metric], live: ServedModel, shadow: ServedModel
) -> tuple[dict[str, int], dict[str, Disagreement]]:
    """Returns the rows by result, and each output's disagreement, from all the workers' metrics."""
    pair, totals = [live.name, live.version, shadow.version], defaultdict[object, float](float)
    for family in (f for f in families if f.name.startswith(_PREFIX)):
        for name, labels, value, *_ in family.samples:
            if [*map(labels.get, _PAIR)] == pair and not name.endswith("_created"):
                kind = labels.get("result") or labels.get("side") or family.name[len(_PREFIX) :]
                totals[kind, labels.get("output")] = value
    rows, outputs = {kind: int(totals[kind, None]) for kind in _RESULTS}, dict[str, Disagreement]()
    for column, other in _shared_outputs(live, shadow) if (count := rows["scored"]) else ():
        name, outputs[column.name] = column.name, Disagreement()
        if column.type != "category":
            above, below = totals["above", name] / count, totals["below", name] / count
            rms = math.sqrt(totals["squared_difference", name] / count)
            largest = totals["largest_difference", name]
            outputs[name] = Disagreement(above - below, above + below, rms, largest)
        if column.is_discrete and other.is_discrete:
            share = totals["mismatches", name] / count
            outputs[name] = replace(outputs[name], share_different=share)
    return rows, outputs


def _shared_outputs(live: ServedModel, shadow: ServedModel) -> list[tuple[Column, Column]]:
    """Returns each output that both have, as the live version's column and the shadow's."""
    by_name = {column.name: column for column in shadow.card.outputs}
    return [(c, by_name[c.name]) for c in live.card.outputs if c.name in by_name]


Verdict = Literal["too_early", "better", "worse", "mixed", "no_clear_difference"]


@dataclass(frozen=True)
class LabErrors:
    """Both versions' mean absolute errors: after their own corrections, and raw.

    `verdict` is on the shadow, and `summary` gives it in words.
    """

    values: int
    live_mae: float
    shadow_mae: float
    live_raw_mae: float
    shadow_raw_mae: float
    verdict: Verdict
    summary: str


def lab_errors(live: dict[str, AssetState], shadow: dict[str, AssetState]) -> dict[str, LabErrors]:
    """Returns each output's errors on all assets' latest values, except those both refused."""
    errors: dict[str, list[tuple[float, ...]]] = {}
    for asset, state in sorted(live.copy().items()):  # Every worker must test the same series.
        shadow_errors = other.recent_errors if (other := shadow.get(asset)) else {}
        for output, by_id in state.recent_errors.items():
            for key, a in by_id.items():
                if (b := shadow_errors.get(output, {}).get(key)) and not (a.refusal and b.refusal):
                    row = a.forecast_error, b.forecast_error, a.residual, b.residual
                    errors.setdefault(output, []).append(row)
    return {output: judge_errors(np.array(rows)) for output, rows in errors.items()}


def judge_errors(errors: Float64Array) -> LabErrors:
    """Compares the versions on [values, 4] errors, whose columns are in `LabErrors`' order.

    Raw errors count as much as corrected ones. A correction hides a constant error, but an asset
    with no lab values, or one that is reset, is served the raw prediction.
    """
    sizes, count = np.abs(errors).T, len(errors)
    live, shadow, live_raw, shadow_raw = sizes.mean(axis=1).tolist()
    findings = {_finding(*pair) for pair in (sizes[:2], sizes[2:]) if count >= _MIN_LAB_VALUES}
    verdict: Verdict
    if not findings:
        verdict, words = "too_early", f"Too early to say: it takes {_MIN_LAB_VALUES} lab values."
    elif {"better", "worse"} <= findings:
        verdict, words = "mixed", "The shadow is better in one error and worse in the other."
    elif "worse" in findings:
        verdict, words = "worse", "The shadow is worse."
    elif "too_early" in findings:
        verdict, words = "too_early", "Too early to say: the errors differ, but not consistently."
    elif "better" in findings:
        verdict, words = "better", "The shadow is better."
    else:
        verdict, words = "no_clear_difference", "Neither version is clearly better."
    summary = (
        f"{words} On {count:,} lab value{'s' * (count > 1)}, the shadow's raw error is "
        f"{shadow_raw:.3g} against {live_raw:.3g}, and its corrected error is {shadow:.3g} "
        f"against {live:.3g}."
    )
    return LabErrors(count, live, shadow, live_raw, shadow_raw, verdict, summary)


def _finding(live: Float64Array, shadow: Float64Array) -> Verdict:
    """Returns the verdict on one kind of absolute error."""
    test, smaller = paired_test(shadow - live), min(live.mean(), shadow.mean())
    if test.is_clear and abs(test.mean) > _NEGLIGIBLE * smaller:
        return "worse" if test.mean > 0 else "better"
    return "too_early" if abs(test.mean) > _LARGE * smaller else "no_clear_difference"


@dataclass
class _Buffer:
    seconds: float  # How much more of the shadow's work it takes.
    due: float = 0  # When the shadow has rested enough to score it.
    values: int = _BUFFER_VALUES  # How many more readings it takes.
    requests: list[Sequence[Series]] = field(default_factory=list)
    answers: list[Float32Array] = field(default_factory=list)
    dropped: int = 0


class ShadowScorer:
    """Buffers the live versions' requests, and scores their shadows on them."""

    def __init__(self, metrics: ShadowMetrics) -> None:
        self.shadows: Mapping[ServedModel, ServedModel] = {}  # By live version.
        self._metrics = metrics
        self._buffers: dict[tuple[ServedModel, ServedModel], _Buffer] = {}

    def offer(self, live: ServedModel, requests: list[InferenceRequest], results: Results) -> None:
        """Buffers a batch that the live version has answered."""
        shadow = self.shadows[live]
        if (buffer := self._buffers.get((live, shadow))) is None:
            buffer = self._buffers[live, shadow] = _Buffer(SLICE_SECONDS)
        for request, result in zip(requests, results, strict=True):
            rows, history = len(request.readings), request.history
            if (
                buffer.values <= 0
                or buffer.seconds <= 0
                or len(buffer.requests) == _BUFFER_REQUESTS
            ):
                buffer.dropped += rows
            elif isinstance(result, InferenceResult):
                series, answers = request.series, result.uncorrected
                size = request.readings.size + (0 if history is None else history.size)
                seconds = shadow.cost.of_rows(rows, len(series))
                if (share := min(_BUFFER_VALUES / size, buffer.seconds / seconds)) < 1:
                    series = _last_rows(series, math.ceil(rows * share), shadow.card.window - 1)
                    answers = answers[-len(series.readings) :].copy()
                    size = series.readings.size + series.history.size
                    seconds *= len(answers) / rows
                    buffer.dropped += rows - len(answers)
                buffer.values -= size
                buffer.seconds -= seconds
                buffer.requests.append(series)
                buffer.answers.append(answers)

    async def run(self) -> None:
        """Scores the buffers until it is cancelled. Each shadow has an equal share of the time."""
        with ThreadPoolExecutor(1, "shadow", use_threads, (1,)) as pool:
            while True:
                await asyncio.sleep(_PAUSE_SECONDS)
                for pair in [p for p, b in self._buffers.items() if b.due <= time.monotonic()]:
                    if (buffer := self._buffers.pop(pair)).requests:
                        following = self._buffers[pair] = _Buffer(SLICE_SECONDS)
                        busy = await asyncio.wrap_future(pool.submit(self._score, *pair, buffer))
                        following.due = time.monotonic() + busy * len(self.shadows) / _BUSY_SHARE

    def _score(self, live: ServedModel, shadow: ServedModel, buffer: _Buffer) -> float:
        """Scores one buffer, adds it to the metrics, and returns the CPU time that it took."""
        started, live_answers = time.thread_time(), np.concatenate(buffer.answers)
        counts, differences = {"dropped": buffer.dropped}, {}
        answered = np.isfinite(live_answers).all(axis=1)
        try:
            fleet = Fleet.of([series for request in buffer.requests for series in request])
            result = shadow.predictor.predict_series(_for_shadow(fleet, live.card, shadow.card))
        except Exception as error:
            if not isinstance(error, ModelError):
                log.warning("%s version %s failed: %r", live.name, shadow.version, error)
            counts["failed"] = len(live_answers)
        else:
            short = np.zeros(len(live_answers), bool) if result.short is None else result.short
            skipped, bad = short | ~answered, result.quality == BAD
            if result.input_flags is not None:
                skipped |= (result.input_flags == NOT_RUNNING).any(axis=1)
            scored = ~skipped & ~bad
            for kind, rows in ("scored", scored), ("skipped", skipped), ("failed", bad & ~skipped):
                counts[kind] = int(rows.sum())
            theirs = dict(zip(shadow.predictor.outputs, result.predictions.T, strict=True))
            ours = dict(zip(live.predictor.outputs, live_answers.T, strict=True))
            for column, other in _shared_outputs(live, shadow) if scored.any() else ():
                values = _translated(theirs[column.name][scored].astype(float), other, column)
                differences[column.name] = values - ours[column.name][scored]
        self._metrics.count(live, shadow, counts, differences)
        return time.thread_time() - started


def _last_rows(series: Sequence[Series], rows: int, back: int) -> Fleet:
    """Copies the last rows, which are the likeliest to have history, with `back` rows of that."""
    whole = Fleet.of(series)
    count = len(whole.readings)
    part = whole.part(slice(count - rows, count), back)[0].with_short_histories(back)
    return Fleet(part.history.copy(), part.readings.copy(), part.lengths)


def _for_shadow(fleet: Fleet, live: ModelCard, shadow: ModelCard) -> Fleet:
    """Returns the live version's readings with the shadow's columns and category indices."""
    sources = {column.name: (i, column) for i, column in enumerate(live.inputs)}
    rows, columns = np.concatenate([fleet.history, fleet.readings]), []
    for column in shadow.inputs:
        i, source = sources[column.name]
        columns.append(_translated(rows[:, i], source, column))
    history, readings = np.split(np.column_stack(columns), [len(fleet.history)])
    return Fleet(history, readings, fleet.lengths)


def _translated(values: Float64Array, source: Column, target: Column) -> Float64Array:
    """Returns one version's values as another's. A category's indices are matched by their text."""
    if source.labels == target.labels:
        return values
    indices, places = np.unique(values, return_inverse=True)
    mapped = [target.index_of(label) if (label := source.shown(i)) else UNKNOWN for i in indices]
    return np.where(np.isnan(values), np.nan, np.array(mapped)[places])
