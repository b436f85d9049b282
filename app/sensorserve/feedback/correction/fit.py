"""Makes one output's correction and interval from the samples that its bias filter accepted."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from sensorserve.common.arrays import Float64Array
from sensorserve.feedback.correction.bias_filter import (
    INTERVAL_VALUES,
    STEP_VALUES,
    WINDOW,
    BiasFilter,
    Point,
)
from sensorserve.feedback.correction.gaussian_process import (
    SAMPLES,
    ResidualGaussianProcess,
    usual_gap,
)
from sensorserve.inference.correction import Surface
from sensorserve.model.card import CorrectionSettings, conformal_index

HISTORY = 500  # The latest values of an output that count. Older ones have faded by then.


class Sample(NamedTuple):
    time: float  # In seconds.
    place: Float64Array  # Its operating point.
    shape: float  # How wide the model's own interval is there, as a share of the usual.
    point: Point


@dataclass(frozen=True)
class Adaptation:
    surface: Surface
    samples: Sequence[Sample]
    expected: Float64Array  # The correction at each sample, from those that were known by then.
    window: int  # So many errors make an interval.
    is_frozen: bool = False

    @property
    def errors(self) -> Float64Array:
        """A step is corrected once it is seen, so its first values must not widen the intervals."""
        found = [p.residual + (p.error - p.miss) for *_, p in self.samples]
        return np.asarray(found - self.expected)

    @property
    def sizes(self) -> Float64Array:
        return np.abs(self.errors) / [each.shape for each in self.samples]

    @property
    def shortfall(self) -> float:
        """How far a limit or a freeze keeps the correction from the latest samples."""
        if not self.samples or (math.isinf(self.surface.limit) and not self.is_frozen):
            return 0
        latest = self.samples[-STEP_VALUES:]
        served = self.surface.at(np.array([each.place for each in latest]))
        if not self.is_frozen and np.abs(served).max() < self.surface.limit:
            return 0
        return float(np.abs(np.median([each.point.residual for each in latest] - served)))

    def margin(self, sizes: Float64Array, otherwise: float | None) -> float | None:
        """Returns the half-width that the latest of these sizes call for, if there are enough."""
        if len(sizes := sizes[-self.window :]) < INTERVAL_VALUES:
            return otherwise
        return float(np.sort(sizes)[conformal_index(len(sizes))])

    def with_unused(self, later: Sequence[Sample]) -> "Adaptation":
        """Adds samples that were compared with the correction, but did not move it."""
        if not later:
            return self
        expected = self.surface.at(np.array([each.place for each in later]))
        own = [s._replace(point=s.point.without_hindsight()) for s in later]
        return Adaptation(
            self.surface,
            [*self.samples, *own],
            np.r_[self.expected, expected],
            WINDOW,
            is_frozen=True,
        )


def adapt(
    settings: CorrectionSettings | None,
    bias_filter: BiasFilter,
    samples: Sequence[Sample],
    delay: float = 0,
    limit: float = math.inf,
) -> Adaptation:
    """Takes the applied samples in time order. A result is known `delay` seconds after its sample.

    With no settings, the correction is the filter's offset.
    """
    surface, samples = Surface(bias_filter.offset, limit), samples[-HISTORY:]
    if not samples:
        return Adaptation(surface, samples, np.empty(0), WINDOW)
    # While several results are on their way, their errors are alike, so more are needed.
    waiting = math.ceil(
        delay / (usual_gap(np.array([s.time for s in samples[-WINDOW:]])) or math.inf)
    )
    window = WINDOW * max(1, waiting)
    samples = samples[-max(SAMPLES, 2 * window) :]
    times = np.array([each.time for each in samples])
    known = np.minimum(times.searchsorted(times - delay, "right"), np.arange(len(times)))
    first = samples[0].point
    expected = np.array([first.residual - first.miss, *(s.point.offset for s in samples)])[known]
    if settings is not None and bias_filter.validation is not None:
        # After a step, it starts afresh from the new level.
        steps = [i for i, each in enumerate(samples) if each.point.starts_step]
        start, level = max([0, len(samples) - SAMPLES, *steps]), bias_filter.step_level
        _, points, _, own = zip(*samples[start:], strict=True)
        residuals = np.array([each.residual for each in own]) - level
        spread = bias_filter.validation.margin or math.inf
        process = ResidualGaussianProcess(
            settings, times[start:], np.array(points), residuals, spread
        )
        surface, hindcasts = process.surface(level, limit), process.hindcasts(known[start:] - start)
        # It has nothing to say of a step's own values, nor of any that it knew too little for.
        informed = known[start:] - start >= (STEP_VALUES if start or steps else 0)
        expected[start:] = np.where(informed, level + hindcasts, expected[start:])
    return Adaptation(surface, samples, expected.clip(-limit, limit), window)
