"""Gives each row of a model over time its window: itself, and the rows before it."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sensorserve.common.arrays import Codes, Float32Array, Float64Array, Indices, Mask
from sensorserve.inference.result import (
    BAD,
    MISSING,
    OUT_OF_RANGE,
    UNCERTAIN,
    UNKNOWN_CATEGORY,
    Preprocessed,
)
from sensorserve.inference.scaling import SUM_ROUNDING, Scaling
from sensorserve.model.card import ModelCard
from sensorserve.model.running import RunningCondition

_VALUES_AT_ONCE = 1 << 20

# A history, which gets no answers, and the readings that follow it. Rows are oldest first.
Series = tuple[Float64Array | None, Float64Array]


class Fleet(Sequence[Series]):
    """Independent series, with all their histories in one array and their readings in another.

    `lengths` is [series, 2]: how many rows of `history` and of `readings` each has, in turn.
    """

    def __init__(self, history: Float64Array, readings: Float64Array, lengths: Indices) -> None:
        self.history, self.readings, self.lengths = history, readings, lengths

    @staticmethod
    def of(series: Sequence[Series]) -> "Fleet":
        """Joins the series. A single one is not copied."""
        if isinstance(series, Fleet):
            return series
        histories = [rows[:0] if history is None else history for history, rows in series]
        readings = [rows for _, rows in series]
        lengths = np.array([[*map(len, histories)], [*map(len, readings)]]).T
        if len(series) == 1:
            return Fleet(histories[0], readings[0], lengths)
        return Fleet(np.concatenate(histories), np.concatenate(readings), lengths)

    @staticmethod
    def joined(groups: Sequence[Sequence[Series]]) -> Sequence[Series]:
        """Returns the series of all the groups in turn, without a step for each of a Fleet's."""
        if Fleet not in map(type, groups):
            return [series for group in groups for series in group]
        parts = [(f.history, f.readings, f.lengths) for f in map(Fleet.of, groups)]
        return Fleet(*map(np.concatenate, zip(*parts, strict=True)))

    @staticmethod
    def of_windows(windows: NDArray[np.floating]) -> "Fleet":
        """Takes [series, rows, inputs]. Each series' last row is its one reading."""
        count, rows, inputs = windows.shape
        if count == 1:  # The usual request, which needs no copy.
            window = np.asarray(windows[0], np.float64)
            return Fleet(window[:-1], window[-1:], np.array([[rows - 1, 1]]))
        history = np.ascontiguousarray(windows[:, :-1], np.float64).reshape(-1, inputs)
        lengths = np.array([[rows - 1, 1]]).repeat(count, axis=0)
        return Fleet(history, windows[:, -1].astype(np.float64, order="C"), lengths)

    @staticmethod
    def of_uneven_windows(rows: Float64Array, sizes: Sequence[int]) -> "Fleet":
        """Takes the rows of all the windows in turn, and how many each has."""
        last = np.cumsum(sizes) - 1
        lengths = np.column_stack([np.subtract(sizes, 1), np.ones(len(sizes), int)])
        return Fleet(np.delete(rows, last, axis=0), rows[last], lengths)

    def part(self, rows: slice, back: int) -> tuple["Fleet", slice]:
        """Returns the series that answer these readings, and which of this fleet's they are.

        One that is cut takes the last `back` of its earlier rows as its history.
        """
        ends = self._ends
        low = int(ends[:, 1].searchsorted(rows.start, "right"))
        high = int(ends[:, 1].searchsorted(rows.stop)) + 1
        lengths, (history_start, start) = (
            self.lengths[low:high].copy(),
            ends[low] - self.lengths[low],
        )
        history = self.history[history_start : ends[high - 1, 0]]
        if skipped := rows.start - start:
            given, passed = (
                lengths[0, 0],
                self.readings[rows.start - min(skipped, back) : rows.start],
            )
            kept = min(given, back - len(passed))
            history = np.concatenate([history[given - kept : given], passed, history[given:]])
            lengths[0] = kept + len(passed), lengths[0, 1] - skipped
        lengths[-1, 1] -= ends[high - 1, 1] - rows.stop
        return Fleet(history, self.readings[rows], lengths), slice(low, high)

    def with_short_histories(self, back: int) -> "Fleet":
        """Returns the same series, each with at most the last `back` rows of its history."""
        given, answered = self.lengths.T
        if given.max(initial=0) <= back:
            return self
        kept = np.minimum(given, back)
        history = self.history[np.arange(kept.sum()) + np.repeat((given - kept).cumsum(), kept)]
        return Fleet(history, self.readings, np.column_stack([kept, answered]))

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, index: Any) -> Any:
        (history_end, end), (earlier, rows) = self._ends[index], self.lengths[index]
        return self.history[history_end - earlier : history_end], self.readings[end - rows : end]

    @cached_property
    def _ends(self) -> Indices:
        return self.lengths.cumsum(axis=0)


class Windows:
    """Concatenates several series in `rows`. No window reaches into another series, or a stop."""

    def __init__(
        self, series: Sequence[Series], window: int, running: RunningCondition | None = None
    ) -> None:
        # For each answer, `_last` is its own row and `_first` is its window's first.
        self.rows, self._last, starts = _concatenate(series, window - 1)
        self._verdict = running.test(self.rows) if running and window > 1 else None
        self.stopped = np.zeros(len(self._last), bool)
        if self._verdict and self._verdict.fails.any():
            self.stopped = self._verdict.fails[self._last]
            starts = np.maximum(starts, starts_after_stops(self._verdict.fails)[self._last])
        self._window, self._first = window, np.maximum(self._last + 1 - window, starts)
        self.short = (self._last + 1 - self._first < window) & ~self.stopped

    @np.errstate(all="ignore")
    def means(self, card: ModelCard) -> tuple[Float64Array, Codes]:
        """Returns each input's mean over each window, and the flags that the mean cannot show.

        It is missing if it lacks the latest reading, or over half of them, and out of range if one
        of them is. As in training, a mean skips missing readings, and the rows in which the unit
        is not known to have been running.
        """
        rows, lengths = card.mark_missing(self.rows), self._last + 1 - self._first
        known, latest = ~np.isnan(rows), rows[self._last]
        sums, counts = self._sums(rows, known), self._counts(known)
        if self._verdict and not (self._verdict.holds | self._verdict.fails).all():
            # A row that is itself undecided is flagged, and may have no others to go by.
            known, running = known & self._verdict.holds[:, None], self._verdict.holds[self._last]
            sums[running] = self._sums(rows, known)[running]
            counts[running] = self._counts(known)[running]
        means = sums / counts
        means[np.isnan(means) & (counts > 0)] = np.inf  # Overflows in both directions.
        means = np.where(np.abs(means / latest - 1) <= SUM_ROUNDING, latest, means)
        means = np.where(np.isnan(card.mark_missing(means)), np.nextafter(means, np.inf), means)
        sparse = 2 * counts < lengths[:, None]
        means[:, card.latest_only], sparse[:, card.latest_only] = latest[:, card.latest_only], False
        means[np.isnan(latest).all(axis=1)] = np.nan  # A row with no reading gets no answer.
        codes, (low, high) = np.zeros(means.shape, np.uint8), card.reading_ranges
        if (wild := known & ((rows < low) | (rows > high))).any():
            codes[self._counts(wild) > 0] = OUT_OF_RANGE
        codes[sparse | np.isnan(latest)] = MISSING
        return means, codes

    def preprocess(self, scaling: Scaling, card: ModelCard) -> Preprocessed:
        """Returns `rows` scaled, with each window's quality and flags: the worst of its rows'.

        An input that the model takes from the latest row alone counts in that row alone.
        """
        quality, rows = self.short * np.uint8(UNCERTAIN), scaling.preprocess(self.rows)
        if (codes := rows.input_flags) is None:
            return Preprocessed(rows.scaled, quality, None)
        flags, is_bad = np.zeros((len(quality), codes.shape[1]), np.uint8), rows.quality == BAD
        for code in OUT_OF_RANGE, MISSING, UNKNOWN_CATEGORY:
            if (marked := codes == code).any():
                flags[self._counts(marked) > 0] = code
        if latest := card.latest_only:
            flags[:, latest] = codes[self._last][:, latest]
            if (spoilt := is_bad & ~(codes == MISSING).all(axis=1)).any():
                mended = self.rows.copy()
                mended[np.flatnonzero(spoilt)[:, None], latest] = scaling.centres[latest]
                rows = scaling.preprocess(mended)
        quality[flags.any(axis=1)] = UNCERTAIN
        quality[is_bad[self._last] | (self._counts(rows.quality == BAD) > 0)] = BAD
        return Preprocessed(rows.scaled, quality, flags)

    def run(
        self, network: Callable[[Float32Array], Float32Array], scaled: Float32Array
    ) -> Float32Array:
        """Runs the network on each window."""
        step = max(1, _VALUES_AT_ONCE // (self._window * scaled.shape[1]))
        firsts = range(0, max(1, len(self._last)), step)
        outputs = [network(self.gather(scaled, slice(first, first + step))) for first in firsts]
        return outputs[0] if len(outputs) == 1 else np.concatenate(outputs)

    def gather(self, scaled: Float32Array, part: slice) -> Float32Array:
        """Returns these windows of the rows. In a short one the first row repeats."""
        back = np.arange(1 - self._window, 1)
        chosen: Indices = np.maximum(self._last[part, None] + back, self._first[part, None])
        return scaled[chosen]

    @property
    def edges(self) -> tuple[Indices, Indices]:
        """Each window's first and last row."""
        return self._first, self._last

    def latest(self, values: NDArray[Any]) -> NDArray[Any]:
        """Takes a value for each of `rows`, and returns each window's last."""
        return values[self._last]

    def largest(self, values: Float64Array) -> Float64Array:
        """Takes a value for each of `rows`, and returns each window's maximum."""
        edges = np.column_stack([self._first, self._last + 1]).ravel()
        return np.maximum.reduceat(np.append(values, 0), edges)[::2]

    def _sums(self, rows: Float64Array, known: Mask) -> Float64Array:
        """Returns each window's sum of its known readings, in log2(window) passes over the rows.

        A window is cut into blocks of 1, 2, 4, ... rows by the binary digits of its length. So the
        order of its additions, and with it every bit, depends on nothing outside the window.
        """
        ends, lengths = self._last + 1, self._last + 1 - self._first
        blocks = np.where(known, rows, 0)  # Row i has the sum of `size` rows, from i on.
        sums, longest, size = np.zeros((len(ends), rows.shape[1])), lengths.max(initial=0), 1
        while size <= longest:
            if len(chosen := np.flatnonzero(lengths & size)):
                ends[chosen] -= size
                sums[chosen] += blocks[ends[chosen]]
            blocks, size = blocks[:-size] + blocks[size:], 2 * size
        return sums

    def _counts(self, marked: Mask) -> NDArray[np.int32]:
        counts = np.zeros((len(marked) + 1, *marked.shape[1:]), np.int32)
        np.cumsum(marked, axis=0, out=counts[1:])
        return np.asarray(counts[self._last + 1] - counts[self._first])


def starts_after_stops(stopped: Mask) -> Indices:
    """Returns the first row that each row may look back to. A stopped row has only itself."""
    rows = np.arange(len(stopped))
    return np.minimum(np.maximum.accumulate((rows + 1) * stopped), rows)


def _concatenate(series: Sequence[Series], back: int) -> tuple[Float64Array, Indices, Any]:
    """Returns the rows, with up to `back` of each history before its readings.

    It also returns each reading's position among them, and where its series starts.
    """
    if len(series) == 1:
        ((history, readings),) = series
        earlier = readings[:0] if history is None else history[max(0, len(history) - back) :]
        return np.concatenate([earlier, readings]), np.arange(len(readings)) + len(earlier), 0
    fleet = Fleet.of(series).with_short_histories(back)
    (kept, answered), history = fleet.lengths.T, fleet.history
    last = np.arange(len(fleet.readings)) + np.repeat(kept.cumsum(), answered)
    rows = np.empty((len(history) + len(last), history.shape[1]))
    rows[np.arange(len(history)) + np.repeat(answered.cumsum() - answered, kept)] = history
    rows[last] = fleet.readings
    return rows, last, np.repeat((kept + answered).cumsum() - kept - answered, answered)
