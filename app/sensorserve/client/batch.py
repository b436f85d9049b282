"""Cuts rows into runs and parts, and joins the parts' results in the caller's order.

The clients, `load`, `sensorserve predict` and the stream all score a `Batch`.
"""

import logging
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from sensorserve.common.arrays import Float32Array, Float64Array, Indices, Mask
from sensorserve.common.runs import row_places
from sensorserve.inference.result import InferenceResult, shown_values
from sensorserve.inference.windows import Fleet, Series
from sensorserve.model.card import ModelCard

log = logging.getLogger("sensorserve.client")

_MAX_WARNINGS = 100
_RUN_BYTES = 20  # What a request takes for a run's two lengths, and for that of its asset's name.

Assets = Sequence[str | None]


class Intervals(NamedTuple):
    """Predictions with their 90% intervals. Each array is [rows, outputs]."""

    predictions: NDArray[Any]
    lower: Float32Array
    upper: Float32Array


class Warnings:
    """Logs what a caller cannot see in an answer, once for each cause."""

    def __init__(self) -> None:
        self._logged: set[str] = set()

    def log_note(self, note: str | None) -> None:
        """Logs the service's note on the correction, if it is a new one."""
        if note and note not in self._logged and len(self._logged) < _MAX_WARNINGS:
            self._logged.add(note)
            log.warning("%s", note)

    def log_hidden_quality(self, model: str, result: InferenceResult) -> None:
        """Logs the first of a model's results that has a row which is not good."""
        if model not in self._logged and (doubtful := np.count_nonzero(result.quality)):
            self._logged.add(model)
            log.warning(
                "%d of %d predictions of %s are uncertain or bad, from doubtful readings, a short "
                "history or a correction in doubt. Give a frame to get each row's quality.",
                *(doubtful, len(result.quality), model),
            )


class Part(NamedTuple):
    """The runs that go in one request, and the asset of each if the batch has several."""

    runs: Fleet
    assets: Assets | None


@dataclass
class Batch:
    """The rows of one call, as independent runs of consecutive readings, each with its history."""

    card: ModelCard
    runs: Sequence[Series]
    rows_back: int  # How many earlier rows each prediction needs.
    order: Indices | None = None  # For each of the caller's rows, its index among those scored.
    with_flags: bool = True  # Whether the answer shows them.
    assets: Assets | None = None  # One for each run.

    @property
    def row_count(self) -> int:
        """The number of rows to score, without their histories."""
        if isinstance(self.runs, Fleet):
            return len(self.runs.readings)
        return sum(len(readings) for _, readings in self.runs)

    def seconds(self) -> Float64Array | None:
        """Returns each of the caller's rows' times in seconds since 1970, if they have dates."""
        return None

    def rows_of(self, asset: str | None) -> Mask:
        """Returns which of the caller's rows are this asset's. The batch must have `assets`."""
        is_own = [name == asset for name in self.assets or ()]
        scored = np.repeat(is_own, Fleet.of(self.runs).lengths[:, 1])
        return scored if self.order is None else scored[self.order]

    def up_to(self, row: int) -> Float64Array:
        """Returns one of the caller's rows, after the consecutive rows that lead up to it."""
        fleet = Fleet.of(self.runs)
        index, ends = row if self.order is None else self.order[row], fleet.lengths[:, 1].cumsum()
        history, readings = fleet[run := ends.searchsorted(index, "right")]
        return np.concatenate([history, readings[: len(readings) + index + 1 - ends[run]]])

    def parts(
        self,
        max_rows: int,
        rows_back: int,
        max_bytes: float = math.inf,
        max_answers: float = math.inf,
    ) -> Iterator[Part]:
        """Packs the runs into parts within the limits. All but the last count their histories too.

        A history keeps its last `rows_back` rows. A run that is too long for one part is cut.
        """
        if not self.row_count:
            return
        row_bytes, assets = 8 * len(self.card.inputs), self.assets
        fleet, count = Fleet.of(self.runs).with_short_histories(rows_back), self.row_count
        if len(fleet) == 1:
            step = max(1, int(min(min(max_rows, max_bytes / row_bytes) - rows_back, max_answers)))
            for first in range(0, count, step):
                yield Part(fleet.part(slice(first, min(first + step, count)), rows_back)[0], assets)
            return
        ends = np.zeros((len(fleet) + 1, 2), np.intp)
        rows = np.cumsum(fleet.lengths, axis=0, out=ends[1:]).sum(axis=1)
        names = 0 if assets is None else np.cumsum([len((name or "").encode()) for name in assets])
        sizes = rows * row_bytes + _RUN_BYTES * np.arange(1, len(fleet) + 1) + names
        answers, first, rows_before, bytes_before = ends[1:, 1].astype(float), 0, 0, 0
        while first < len(fleet):
            end = min(
                int(rows.searchsorted(rows_before + max_rows, "right")),
                int(sizes.searchsorted(bytes_before + max_bytes, "right")),
                int(answers.searchsorted(ends[first, 1] + max_answers, "right")),
            )
            if end > first:
                history, readings = map(slice, ends[first], ends[end])
                runs = fleet.history[history], fleet.readings[readings], fleet.lengths[first:end]
                yield Part(Fleet(*runs), assets and assets[first:end])
            else:
                end = first + 1
                alone = Batch(self.card, [fleet[first]], 0, assets=assets and assets[first:end])
                yield from alone.parts(max_rows, rows_back, max_bytes, max_answers)
            first, rows_before, bytes_before = end, rows[end - 1], sizes[end - 1]

    def join(self, results: Sequence[InferenceResult], *, intervals: bool) -> InferenceResult:
        """Joins the results of the parts, of which there may be none, in the caller's order."""
        if not results:
            empty: Any = np.empty((0, len(self.card.outputs)), self.card.output_dtype)
            bounds = empty if intervals else None
            return InferenceResult(empty, np.empty(0, np.uint8), None, lower=bounds, upper=bounds)
        whole = InferenceResult.joined(results)
        ordered = whole if self.order is None else whole.rows(self.order)
        ordered.note = next((result.note for result in results if result.note), None)
        return ordered

    def answer(self, model: str, result: InferenceResult, warnings: Warnings) -> Any:
        """Returns the joined result in the form that suits the caller's rows: here, as arrays."""
        warnings.log_hidden_quality(model, result)
        predictions: NDArray[Any] = result.predictions
        if any(output.labels for output in self.card.outputs):
            predictions = predictions.astype(object)
            for i, output in enumerate(self.card.outputs):
                if output.is_discrete:
                    predictions[:, i] = np.array(
                        shown_values(output, result.predictions[:, i]), object
                    )
        if result.lower is None or result.upper is None:
            return predictions
        return Intervals(predictions, result.lower, result.upper)


def gather_runs(
    readings: Float64Array, time_order: Indices, strides: Indices, history_rows: int = 0
) -> tuple[Fleet, Indices, Indices]:
    """Returns a batch's `runs` and `order`, and the first row that each run answers.

    `strides` are those of the rows in `time_order`. The first `history_rows` of the readings are
    history, whose times may fall among the others'. Those that come before or after every wanted
    row of their run are not scored. A blank row counts as history.
    """
    count, starts = len(readings), strides == 0
    if strides.max(initial=0) > 1:
        places, given = row_places(strides), time_order
        time_order, starts = np.full(places[-1] + 1, -1), np.zeros(places[-1] + 1, bool)
        time_order[places], starts[places] = given, strides == 0
        readings = np.vstack([readings, np.full(readings.shape[1], np.nan)])
    run = starts.cumsum()
    wanted = np.flatnonzero(time_order >= history_rows)
    is_first = np.diff(run[wanted], prepend=-1) > 0
    first, last = wanted[is_first], wanted[np.roll(is_first, -1)]
    start = run.searchsorted(run[first])
    lengths = np.column_stack([first - start, last + 1 - first])
    earlier = time_order[_spans(start, lengths[:, 0])]
    scored = time_order[_spans(first, lengths[:, 1])]
    order = np.empty(len(readings), np.intp)
    order[scored] = np.arange(len(scored))
    runs = Fleet(readings.take(earlier, axis=0), readings.take(scored, axis=0), lengths)
    return runs, order[history_rows:count], time_order[first]


def _spans(starts: Indices, lengths: Indices) -> Indices:
    """Returns the indices of several ranges, one after another."""
    shifts = np.repeat(starts - lengths.cumsum() + lengths, lengths)
    return np.asarray(np.arange(len(shifts)) + shifts)
