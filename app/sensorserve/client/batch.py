"""Cuts rows into runs and parts, and joins the parts' results in the caller's order.

The clients, `load`, `sensorserve predict` and the stream all score a `Batch`.
"""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any, NamedTuple

import numpy as np

from sensorserve.common.arrays import Float32Array, Float64Array, Indices
from sensorserve.inference.result import InferenceResult
from sensorserve.inference.windows import Series
from sensorserve.model.card import ModelCard

log = logging.getLogger("sensorserve.client")

_MAX_WARNINGS = 100


class Intervals(NamedTuple):
    """Predictions with their 90% intervals. Each array is [rows, outputs]."""

    predictions: Float32Array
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
                "%d of %d predictions of %s are uncertain or bad, from missing or doubtful "
                "readings or a short history. Give a frame to get each row's quality.",
                *(doubtful, len(result.quality), model),
            )


@dataclass
class Batch:
    """The rows of one call, as runs of consecutive readings, each with its history."""

    card: ModelCard
    runs: list[Series]
    rows_back: int  # How many earlier rows each prediction needs.
    order: Indices | None = None  # For each of the caller's rows, its index among those scored.
    with_flags: bool = True  # Whether the answer shows them.

    @property
    def row_count(self) -> int:
        """The number of rows to score, without their histories."""
        return sum(len(readings) for _, readings in self.runs)

    def first_time(self) -> datetime | None:
        """Returns the first row's date and time, if the rows have any."""
        return None

    def parts(self, max_rows: int, rows_back: int) -> Iterator[tuple[Float64Array, Float64Array]]:
        """Cuts the runs into parts of up to `max_rows`, each with up to `rows_back` before it."""
        for history, readings in self.runs:
            for first in range(0, len(readings), max_rows):
                earlier = readings[max(0, first - rows_back) : first]
                if history is not None and len(earlier) < rows_back:
                    earlier = np.concatenate([history[len(earlier) - rows_back :], earlier])
                yield earlier, readings[first : first + max_rows]

    def join(self, results: Sequence[InferenceResult], *, intervals: bool) -> InferenceResult:
        """Joins the results of the parts, of which there may be none, in the caller's order."""
        if not results:
            empty = np.empty((0, len(self.card.outputs)), np.float32)
            bounds = empty if intervals else None
            return InferenceResult(empty, np.empty(0, np.uint8), None, lower=bounds, upper=bounds)
        whole = InferenceResult.joined(results, len(self.card.inputs))
        ordered = whole if self.order is None else whole.rows(self.order)
        ordered.note = whole.note
        return ordered

    def answer(self, model: str, result: InferenceResult, warnings: Warnings) -> Any:
        """Returns the joined result in the form that suits the caller's rows: here, as arrays."""
        warnings.log_hidden_quality(model, result)
        if result.lower is None or result.upper is None:
            return result.predictions
        return Intervals(result.predictions, result.lower, result.upper)


def cut_into_runs(
    readings: Float64Array, time_order: Indices, runs: Sequence[slice], history_rows: int = 0
) -> tuple[list[Series], Indices]:
    """Returns the `runs` and the `order` of a batch, from what `History.in_runs` found.

    The first `history_rows` of the readings are history, whose times may fall among the others'.
    Those that come before or after every wanted row of their run are not scored.
    """
    series, scored = list[Series](), []
    for run in runs:
        rows = time_order[run]
        if len(wanted := np.flatnonzero(rows >= history_rows)):
            scored.append(rows[wanted[0] : wanted[-1] + 1])
            series.append((readings[rows[: wanted[0]]], readings[scored[-1]]))
    return series, np.concatenate(scored).argsort()[history_rows - len(readings) :]
