"""The folds, and the comparison of candidates on them."""

import numpy as np
import pytest

from sensorserve.training.data.folds import first_within_noise, make_folds
from sensorserve.training.data.lag_features import lag_group_edges, make_features
from tests.training.plants import clock, plant


def test_each_fold_is_fitted_to_earlier_rows_and_has_every_target(dataset, fitted):
    def spans(data):
        folds = make_folds(data, 0, shuffle=False, seed=0)
        return [(f.training.max(), f.validation.min(), f.validation.max()) for f in folds]

    columns = plant(500)
    assert spans(dataset(columns)) == [(199, 200, 299), (299, 300, 399), (399, 400, 499)]
    columns["lab"] = np.where(np.arange(500) % 20 == 0, columns["y"], np.nan)
    data = dataset(columns, ["y", "lab"])
    assert spans(data) == [(299, 300, 499)]
    for fold in make_folds(data, 0, shuffle=True, seed=0):
        assert sorted([*fold.training, *fold.validation]) == [*range(500)]
        assert fold.validation.min() < fold.training.max()
    accuracy = fitted(data, 200).accuracy
    assert accuracy.outputs["lab"].mae < accuracy.baselines["mean"]["lab"].mae


def test_a_small_or_unsteady_gain_is_no_reason_to_choose():
    usual = np.linspace(1, 2, 20)
    assert first_within_noise([usual, usual - 0.01]) == 1
    assert first_within_noise([usual, usual - 0.01], min_gain=0.01) == 0
    assert first_within_noise([usual, usual - 0.01 + np.resize([0.3, -0.3], 20)]) == 0


@pytest.mark.parametrize("seed", range(5))
def test_a_window_keeps_within_its_run_and_no_fold_leaks(dataset, seed):
    random, lags = np.random.default_rng(seed), 3 + 7 * seed
    minutes = np.where(random.random(1500) < 0.005, 9, 1).cumsum().repeat(2)
    count = minutes + np.tile([0, 10_000], 1500) + 0.5  # A window of these rises by exactly one.
    count[random.random(3000) < 0.002] = np.nan
    columns = {"Time": clock(minutes), "Unit": np.tile(["A", "B"], 1500), "n": count}
    columns["y"] = np.where(random.random(3000) < 0.5, random.normal(size=3000), np.nan)
    data = dataset(columns, inputs=["n"], lagged=True, asset_column="Unit").with_history(lags, 9999)
    windows = data.readings[data.target_rows[:, None] - np.arange(lags + 1), 0]
    assert len(windows) > 800
    assert (np.diff(windows) == -1).all()
    (column,), edges = data.inputs, lag_group_edges(lags, 1)
    means = np.add.reduceat(windows, edges[:-1], axis=1) / np.diff(edges)
    np.testing.assert_allclose(
        make_features(data, lags).x[:, :, 0] * column.scale + column.mean, means, atol=0.01
    )
    for shuffle in (False, True):
        for fold in make_folds(data, lags, shuffle=shuffle, seed=seed):
            assert not np.isin(windows[fold.training], windows[fold.validation]).any()
            assert (
                shuffle or data.seconds[fold.training].max() <= data.seconds[fold.validation].min()
            )
