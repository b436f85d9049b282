"""Splits each prediction's difference from a baseline's among the inputs, as Shapley values.

An input outside a coalition takes the baseline's reading, throughout the window. The values sum to
the difference exactly, whether all orders of the inputs are counted or only a sample.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache

import numpy as np

from sensorserve.common.arrays import Float32Array, Float64Array, Mask
from sensorserve.errors import InvalidError
from sensorserve.inference.correction import Corrector
from sensorserve.inference.predictor import Predictor
from sensorserve.inference.result import BAD, InferenceResult
from sensorserve.inference.windows import Series, Windows

EXACT_INPUTS, ORDERS = 10, 32
MAX_VALUES = 20_000_000  # That go into the network for one request, and that come out.
_VALUES_AT_ONCE = 1 << 20


def coalition_count(inputs: int) -> int:
    """Returns how many rows go through the network to explain one."""
    return 1 << inputs if inputs <= EXACT_INPUTS else ORDERS * (inputs + 1)


def check_explainable(predictor: Predictor, rows: int, baseline: Float64Array | None) -> None:
    """Refuses a baseline with no usable readings, or more rows than `explain` takes."""
    if baseline is not None and predictor.scaling.preprocess(baseline).quality[0] == BAD:
        raise InvalidError(("baseline",), "unusable", "baseline has no usable readings")
    if rows > (most := MAX_VALUES // (coalition_count(len(predictor.inputs)) * _width(predictor))):
        message = f"With explain, this model takes at most {most:,} rows at a time, not {rows:,}"
        raise InvalidError(("explain",), "too_long", message)


def explain(
    predictor: Predictor,
    series: Sequence[Series],
    baseline: Float64Array | None,
    correct: Corrector | None,
    result: InferenceResult,
    most_rows: Callable[[], int],
) -> Iterator[int]:
    """Sets the result's `contributions` and `baseline`. They are of the corrected prediction.

    It takes up to `most_rows()` rows through the network at a time, and then yields their number.
    """
    card, scaling, window = predictor.card, predictor.scaling, predictor.card.network_window
    (mean, scale, *_), (out_mean, out_scale) = scaling.inputs, scaling.outputs
    given = np.array([[column.centre for column in card.inputs]]) if baseline is None else baseline
    coalitions, weights = _coalitions(len(card.inputs))
    start = scaling.preprocess(given).scaled[0]

    @np.errstate(over="ignore", invalid="ignore")
    def values(scaled: Float32Array) -> Float32Array:
        """Takes [rows, window, inputs]."""
        raw = predictor.run(scaled if window > 1 else scaled[:, 0]) * out_scale + out_mean
        predictions = np.asarray(raw, np.float32)
        return correct(scaled[:, -1] * scale + mean, predictions) if correct else predictions

    series = series if result.means is None else [(None, result.means)]
    windows = Windows(series, window, predictor.running)
    scaled, first = windows.preprocess(scaling, card).scaled, 0
    shares = np.empty((len(result.quality), len(card.outputs), len(card.inputs)), np.float32)
    while first < len(shares):
        at_once = max(1, min(most_rows(), _VALUES_AT_ONCE // _width(predictor)))
        part = slice(first, first := first + max(1, at_once // len(coalitions)))
        own = windows.gather(scaled, part)
        outputs = np.empty((len(own), len(coalitions), len(card.outputs)))
        for some in (slice(i, i + at_once) for i in range(0, len(coalitions), at_once)):
            mixed = np.where(coalitions[some, None], own[:, None], start).reshape(
                -1, *own.shape[1:]
            )
            outputs[:, some] = values(mixed).reshape(len(own), -1, len(card.outputs))
            yield len(mixed)
        is_baseline = (own == start).all(axis=1)[:, None]  # Its terms cancel, but for rounding.
        with np.errstate(over="ignore", invalid="ignore"):
            shares[part] = np.where(is_baseline, 0, np.einsum("rmo,im->roi", outputs, weights))
    shares[result.quality == BAD] = np.nan
    result.contributions, result.baseline = shares, values(np.tile(start, (1, window, 1)))[0]
    categories = [column.type == "category" for column in card.outputs]  # Indices have no sum.
    shares[:, categories] = result.baseline[categories] = np.nan


def _width(predictor: Predictor) -> int:
    """Returns the values that the network takes for one row or, if more, those that it gives."""
    return max(predictor.card.network_window * len(predictor.inputs), len(predictor.outputs))


@lru_cache(4)
def _coalitions(inputs: int) -> tuple[Mask, Float64Array]:
    """Returns the inputs in each coalition, and [inputs, coalitions] weights."""
    if inputs <= EXACT_INPUTS:
        kept = np.arange(2**inputs)[:, None] >> np.arange(inputs) & 1 == 1
        chance = np.array([*(1 / (inputs * math.comb(inputs - 1, n)) for n in range(inputs)), 0])
        sizes = kept.sum(axis=1)
        return kept, np.where(kept.T, chance[sizes - 1], -chance[sizes])
    random = np.random.default_rng(0)
    ranks = np.array([random.permutation(inputs) for _ in range(ORDERS // 2)])
    ranks = np.concatenate([ranks, inputs - 1 - ranks])[:, None]  # Each order, and its reverse.
    joined = np.arange(inputs + 1)[:, None]
    weights = ((ranks + 1 == joined) / ORDERS - (ranks == joined) / ORDERS).reshape(-1, inputs)
    return (ranks < joined).reshape(-1, inputs), weights.T
