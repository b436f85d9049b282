"""Tells a sensor's fault from a lasting change, by the readings of an asset's lab samples.

The baseline is what the sensors' residuals usually are on this asset. It is zero, as in training,
until most of the latest samples agree on another level, and from then on it is their median. A
lasting scatter about it widens the limits. Only samples move either, since only a lab value shows
what a change does to the predictions.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from sensorserve.common.arrays import Float64Array, Indices, Mask
from sensorserve.inference.sensor_checks import Allowance, SensorChecks

LASTING = 7  # A change is lasting once this many of the last `_RECENT` samples agree on it.
_RECENT = 2 * LASTING - 1
# As shares of a residual's limit. From the first on, noise takes healthy rows past the limit.
_BEGINS, _ENDS = 0.6, 0.3
_SCATTER_AMONG, _SCATTER_RUNS = 2 * _RECENT, 3
_WIDEST = 3  # Times a limit. A sensor that strays further is always named.
NEVER = np.iinfo(np.intp).max


class SampleResiduals(NamedTuple):
    """The sensors' residuals for each sample, in time order. The arrays are [samples, inputs]."""

    readings: Float64Array
    latest: Float64Array  # In the sample's own row.
    lowest: Float64Array  # In the rows that its prediction is made from.
    highest: Float64Array


@dataclass(frozen=True)
class Baseline:
    """Which samples were sound, and the lasting change after the last one, if there is one."""

    sound_from: Indices  # For each sample, the one with which it was found sound, or NEVER.
    suspects: Mask  # [samples, inputs]: the sensors to blame for each that never was.
    allowance: Allowance | None = None
    first: int = 0  # The sample with which the change began.
    changed: Mask | None = None  # [inputs]: the sensors to blame for it.


def follow_baseline(checks: SensorChecks, samples: SampleResiduals) -> Baseline:
    """Judges each sample by the baseline of its time, or by one that the next few samples set."""
    count, limits = len(samples.latest), checks.residual_limits
    has_say = ~_are_stuck(checks, samples)
    levels, begun = _running_levels(samples.latest[has_say], limits)
    levels = levels[has_say.cumsum()]  # A sample that has no say keeps the level before it.
    starts = [] if begun is None else [int(np.flatnonzero(has_say)[begun])]
    sound_from = _sound_from(samples, levels, np.broadcast_to(limits, levels.shape))
    sound_from = np.where(_fit(samples, 0, limits), np.arange(count), sound_from)
    below, above = samples.lowest - levels, samples.highest - levels
    worst = np.nan_to_num(np.where(-below > above, below, above))
    may_scatter = has_say & (np.abs(worst) <= _WIDEST * limits).all(axis=1)
    widened, strays = _running_limits(worst, np.where(may_scatter, sound_from, 0), limits)
    if (widened > limits).any():
        sound_from = np.minimum(sound_from, _sound_from(samples, levels, widened))
    suspects, faulty = np.zeros(worst.shape, bool), sound_from == NEVER
    suspects[faulty] = checks.suspects(worst[faulty])
    if not (starts := starts + strays[:1].tolist()):
        return Baseline(sound_from, suspects)
    blamed = checks.suspects(worst[strays]).sum(axis=0)
    changed = checks.suspects(levels[-1:])[0] | (2 * blamed > blamed.max())
    allowance = checks.allowance(levels[-1], widened[-1])
    return Baseline(sound_from, suspects, allowance, min(starts), changed)


def _sound_from(samples: SampleResiduals, levels: Float64Array, limits: Float64Array) -> Indices:
    """Returns, for each sample, the first of itself and the next few whose baseline it fits."""
    sound_from = np.full(count := len(levels), NEVER)
    for later in reversed(range(LASTING)):
        judges = np.minimum(np.arange(count) + later, count - 1)
        sound_from = np.where(_fit(samples, levels[judges], limits[judges]), judges, sound_from)
    return sound_from


def _fit(samples: SampleResiduals, level: Float64Array | float, limits: Float64Array) -> Mask:
    beyond = (level - samples.lowest > limits) | (samples.highest - level > limits)
    return np.asarray(~beyond.any(axis=1))


def _are_stuck(checks: SensorChecks, samples: SampleResiduals) -> Mask:
    """Finds samples whose suspect has read the same three times, while other sensors moved.

    Without its history, a frozen sensor would pass for a lasting change.
    """
    same = np.zeros(samples.readings.shape, bool)
    readings = samples.readings
    same[2:] = (readings[2:] == readings[1:-1]) & (readings[2:] == readings[:-2])
    stuck = ~_fit(samples, 0, checks.residual_limits) & same.any(axis=1) & ~same.all(axis=1)
    stuck[stuck] = (checks.suspects(samples.latest[stuck]) & same[stuck]).any(axis=1)
    return np.asarray(stuck)


def _running_levels(values: Float64Array, limits: Float64Array) -> tuple[Float64Array, int | None]:
    """Returns the baseline before and after each value, and where the current change began."""
    padded = np.concatenate([np.zeros((_RECENT, values.shape[1])), values])
    recent = sliding_window_view(padded, _RECENT, axis=0)
    medians = np.sort(recent, axis=2)[:, :, LASTING - 1]
    agreeing = ~(np.abs(recent - medians[:, :, None]) > limits[:, None]).any(axis=1)
    sizes = (np.abs(medians) / limits).max(axis=1)
    chosen, begun = [0] * len(medians), None  # The first median is zero.
    for i, (size, votes) in enumerate(zip(sizes.tolist(), agreeing.sum(1).tolist(), strict=True)):
        if votes < LASTING:
            chosen[i] = chosen[i - 1]
        elif size > (_BEGINS if begun is None else _ENDS):
            chosen[i], begun = i, max(0, i - LASTING) if begun is None else begun
        else:
            begun = None
    return medians[chosen], begun


def _running_limits(
    deviations: Float64Array, sound_from: Indices, limits: Float64Array
) -> tuple[Float64Array, Indices]:
    """Returns the limits after each sample, and the strays of a scatter that still lasts.

    A stray is a sample that no level explains. Where they keep coming, as from a changed span or a
    noisy sensor, the limits widen to hold them. One short run of them is a fault.
    """
    count = len(sound_from)
    widened, first = np.tile(limits, (count, 1)), None
    padded = np.concatenate([np.zeros(_SCATTER_AMONG - 1, np.intp), sound_from])
    is_stray = sliding_window_view(padded, _SCATTER_AMONG) > np.arange(count)[:, None]
    strays, runs = is_stray.sum(axis=1), (is_stray[:, 1:] > is_stray[:, :-1]).sum(axis=1)
    begins = (strays >= _RECENT) | ((strays >= LASTING) & (runs >= _SCATTER_RUNS))
    for i, (begin, number) in enumerate(zip(begins.tolist(), strays.tolist(), strict=True)):
        if not (begin or (first is not None and number >= _SCATTER_RUNS)):
            first = None
            continue
        rows = np.flatnonzero(is_stray[i]) + i + 1 - _SCATTER_AMONG
        first = rows[0] if first is None else first
        widened[i] = np.abs(deviations[rows]).max(axis=0).clip(limits, None)
    never = np.flatnonzero(sound_from == NEVER)
    return widened, never[:0] if first is None else never[never >= first]
