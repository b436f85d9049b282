"""What a model's work costs: the timing of its network as it loads, and estimates for the rest."""

import time
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from sensorserve.common.arrays import Float32Array
from sensorserve.extension.bindings.host_code import NO_SHARING, Sharing
from sensorserve.inference.backends.device import using_threads
from sensorserve.model.card import ModelCard

INLINE_SECONDS = 1e-3  # About this much work may run on the event loop.
TILE_ROWS = 6  # The rows that fill the registers of a matrix product on the CPU.

# The seconds to read, check and write one value, and one byte of a flag's name. With these, an
# inline request's answer is also under 3 MB.
_VALUE_SECONDS, _NAME_SECONDS = 25e-9, 0.5e-9
_WINDOW_SECONDS = 1e-9  # Copying one value into a window.
_CORRECTION_SECONDS = 0.5e-6  # One output's, by its operating point.

_TIMED_ROWS = [TILE_ROWS * 8**power for power in range(5)]
_MOST_VALUES = 1 << 21  # In a timed batch.
_TIMINGS, _QUICK_SECONDS, _SLOW_SECONDS = 11, 4e-3, 0.05
_CLEAR_GAIN, _NO_GAIN = 1.5, 1.1  # Ratios of two batch sizes' times for each row.


@dataclass(frozen=True)
class Cost:
    """A model's seconds on one core, or on its GPU, with all the steps around the network."""

    row: float  # For a row by itself, or an independent window.
    next_row: float  # For each of a series' consecutive rows, which may share work.
    series: float  # For the history that a series starts with.
    network: float  # The network's part of `row`.
    least_rows: int = 1  # In a smaller batch, each row takes longer.
    on_cpu: bool = True

    @staticmethod
    def of(
        card: ModelCard,
        network: float = 0,
        least_rows: int = 1,
        sharing: Sharing = NO_SHARING,
        on_cpu: bool = True,
    ) -> "Cost":
        """Adds estimates for the other steps to the network's seconds for a row."""
        passes = card.window.bit_length() if card.average else 1
        history = (card.window - 1) * len(card.inputs) * passes * _WINDOW_SECONDS
        around = (
            _VALUE_SECONDS * (len(card.inputs) + len(card.outputs))
            + _CORRECTION_SECONDS * len(card.correction or ())
            + _NAME_SECONDS * len("".join(column.name for column in card.inputs).encode())
        )
        next_row, series = around + network * sharing.next_row, history + network * sharing.start
        return Cost(around + network + history, next_row, series, network, least_rows, on_cpu)

    def cores(self, threads: int) -> int:
        """Returns how many times as fast a large batch runs, with these threads."""
        return threads if self.on_cpu else 1

    def of_rows(self, rows: int, series: int) -> float:
        """Returns the seconds for this many rows, in this many independent series."""
        return min(rows * self.row, rows * self.next_row + series * self.series)


@dataclass(frozen=True)
class Timing:
    """The seconds that a network takes."""

    call: float  # The median for a call with one row.
    by_rows: dict[int, float]  # The best for each row of a batch, by the batch's size.

    @property
    def row(self) -> float:
        """The time for each row of a batch of the best size."""
        return min(self.by_rows.values())

    @property
    def least_rows(self) -> int:
        """The smallest batch that is about as efficient as any."""
        return min(rows for rows, each in self.by_rows.items() if each <= _NO_GAIN * self.row)

    def inline_rows(self, cost: Cost) -> int:
        """Returns how many rows, or independent windows, take about `INLINE_SECONDS`."""
        return 0 if self.by_rows[1] > INLINE_SECONDS else max(1, int(INLINE_SECONDS / cost.row))


def time_network(run: Callable[[Float32Array], object], samples: Float32Array) -> Timing:
    """Times larger batches, on one thread, for as long as that is quick or they clearly gain.

    The best time counts, so that a busy moment does not decide how the model is served.
    """

    def times(rows: int, allowed: float) -> list[float]:
        x, took = samples[np.arange(rows) % len(samples)], list[float]()
        while len(took) < 2 or (len(took) < _TIMINGS and sum(took) < allowed):
            started = time.perf_counter()
            run(x)
            took.append(time.perf_counter() - started)
        return took

    with using_threads(1):
        one_row = times(1, _SLOW_SECONDS)
        by_rows, last, gains = {1: min(one_row)}, 1, True
        for rows in _TIMED_ROWS:
            is_quick = rows * by_rows[last] < _QUICK_SECONDS
            is_worthwhile = gains and last * by_rows[last] < _SLOW_SECONDS
            if not (is_quick or is_worthwhile) or rows * samples[0].size > _MOST_VALUES:
                break
            by_rows[rows] = min(times(rows, _QUICK_SECONDS)) / rows
            last, gains = rows, by_rows[last] > _CLEAR_GAIN * by_rows[rows]
    return Timing(float(np.median(one_row)), by_rows)
