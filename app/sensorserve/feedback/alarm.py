"""Tests whether recent uncorrected residuals differ from validation's by more than chance."""

import math
import statistics

from sensorserve.feedback.bias_filter import BiasFilter
from sensorserve.model.card import COVERAGE

_SIGNIFICANCE = 1e-5  # For each test. It is small because they are repeated with every lab value.
_CRITICAL_Z = statistics.NormalDist().inv_cdf(1 - _SIGNIFICANCE / 2)
TOO_MANY_UNUSABLE = 10  # In a row.
_TOO_MANY_REFUSED = 10
_CLIP = 3  # In deviations, so that a few spikes cannot carry the mean.


def alarm(bias_filter: BiasFilter) -> str | None:
    validation, residuals = bias_filter.validation, [point.residual for point in bias_filter.recent]
    if (
        refused := sum(point.refusal is not None for point in bias_filter.seen)
    ) >= _TOO_MANY_REFUSED:
        seen = len(bias_filter.seen)
        return f"{refused} of the last {seen} lab values were too far off to be applied."
    if validation is None or not residuals:
        return None
    count, reach = len(residuals), _CLIP * validation.deviation
    # The refit after validation may have removed its bias, so any level between the two is usual.
    low, high = min(0, validation.bias), max(0, validation.bias)
    mean = statistics.fmean(max(low - reach, min(each, high + reach)) for each in residuals)
    if max(low - mean, mean - high) > _CRITICAL_Z * validation.deviation / math.sqrt(count):
        return (
            f"The last {count} lab values differ from the model's own by "
            f"{statistics.fmean(residuals):+.3g} on average, "
            f"against {validation.bias:+.3g} in validation."
        )
    outside = sum(abs(each) > validation.margin for each in residuals)
    if _binomial_tail(outside, count, 1 - COVERAGE) < _SIGNIFICANCE:
        return f"{outside} of the last {count} lab values lie outside the model's own 90% interval."
    return None


def _binomial_tail(hits: int, trials: int, chance: float) -> float:
    return sum(
        math.comb(trials, k) * chance**k * (1 - chance) ** (trials - k)
        for k in range(hits, trials + 1)
    )
