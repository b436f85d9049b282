"""A trained model's intervals, on rows that it never saw."""

import numpy as np
import pytest

from sensorserve.evaluation.evaluate import LabelledRows, evaluate_model
from sensorserve.inference.loading.prepare import compile_and_check
from sensorserve.reports.training import find_warnings
from tests.support.models import predict_with_intervals
from tests.training.plants import as_rows, plant


def test_intervals_cover_new_rows_even_with_a_reading_missing(dataset, fitted):
    result = fitted(dataset(plant(4000)))
    predictor, card = compile_and_check("m", 0, result.model).predictor, result.model.card
    (new, truth), errors = as_rows(plant(4000, seed=1)), {}
    for lost in (None, 0, 2):
        rows = LabelledRows(np.where(np.arange(3) == lost, np.nan, new), truth, [slice(None)])
        score = evaluate_model(predictor, rows).outputs["y"]
        assert 0.87 <= score.coverage <= 0.93
        errors[lost] = score.mae
    assert errors[None] < 0.35 < card.accuracy.baselines["linear"]["y"].mae / 2
    assert errors[0] < 1.3 * errors[None]  # The mean in its place would cost eight times as much.
    assert card.accuracy.without["b"]["y"].mae == pytest.approx(errors[2], rel=0.15)
    assert find_warnings(result) == []


def test_intervals_follow_the_row_and_widen_outside_the_training_data(dataset, fitted):
    def uneven(seed):
        columns = plant(6000, seed)
        noise = np.random.default_rng(seed + 9).normal(size=6000)
        return columns | {"y": 3 * columns["a"] + noise * np.exp(columns["b"] * 0.7)}

    model, (new, truth) = (
        compile_and_check("m", 0, fitted(dataset(uneven(0)), 200).model),
        as_rows(uneven(1)),
    )
    found = predict_with_intervals(model, new)
    inside = ((found.lower <= truth) & (truth <= found.upper))[new[:, 2].argsort()]
    assert all(0.85 <= fifth.mean() <= 0.95 for fifth in np.split(inside, 5))
    alone = predict_with_intervals(model, new[7:8])
    assert (alone.lower, alone.upper) == (found.lower[7], found.upper[7])
    usual, beyond, apart = [1000, 0, 0], [1008, 8, 0], [1001, -1, 0]  # The twins never disagree.
    found = predict_with_intervals(model, np.array([usual, beyond, apart], float))
    widths = (found.upper - found.lower)[:, 0]
    assert min(widths[1:]) > 3 * widths[0]
