"""Models that see earlier rows."""

import numpy as np
import pytest

from sensorserve.errors import SensorserveError
from sensorserve.evaluation.evaluate import evaluate_model, labelled_rows
from sensorserve.inference.prepare import checked
from sensorserve.inference.result import MISSING
from sensorserve.reports.training import choices, warnings
from sensorserve.tables.errors import TableError
from sensorserve.training.data.folds import make_folds
from sensorserve.training.data.lag_features import box_edges, scale
from tests.support.models import predict_with_intervals


def clock(minutes):
    return np.datetime64("2024-03-01T00:00") + np.asarray(minutes)


def delayed(rows, seed=0, delay=6):
    """y rises by 2 with `a`, `delay` rows later, and at once falls by 1 with `b`."""
    a, b, noise = np.random.default_rng(seed).normal(size=(3, rows))
    return {"Time": clock(range(rows)), "a": a, "b": b, "y": 2 * np.roll(a, delay) - b + noise / 10}


def test_auto_finds_the_delay_and_the_report_has_its_gain(dataset, history, fitted):
    outcome = fitted(dataset(delayed(1500), lagged=True), 100, lags="auto")
    card, served = outcome.model.card, checked("m", 0, outcome.model)
    assert (card.window, card.period, served.report.calls) == (9, 60, 1)
    assert "8 rows (8m) before it" in choices(outcome)[-1]
    np.testing.assert_allclose(outcome.responses[0, :, 0], [0] * 6 + [2] * 3, atol=0.05)
    np.testing.assert_allclose(outcome.responses[1, :, 0], -1, atol=0.05)
    assert list(card.accuracy.without) == ["a", "b"]
    rows = labelled_rows(history(delayed(500, seed=1)), card)
    assert evaluate_model(served.predictor, rows).outputs["y"].rmse < 0.12
    readings = rows.readings[:20].copy()
    readings[10, 0] = np.nan
    flags = served.predictor(readings[8:], readings[:8]).input_flags
    assert np.argwhere(flags == MISSING).tolist() == [[row, 0] for row in range(2, 11)]
    slower = delayed(500) | {"Time": clock(range(0, 2500, 5))}
    with pytest.raises(TableError, match=r"a row every 5m.*one every 1m"):
        labelled_rows(history(slower), card)


@pytest.mark.parametrize("delay", [0, 6])
def test_history_is_suggested_and_taken_only_if_it_helps(dataset, fitted, delay):
    columns = delayed(800, delay=delay)
    static, auto = (
        fitted(dataset(columns), 50),
        fitted(dataset(columns, lagged=True), 50, lags="auto"),
    )
    assert static.model.card.window == 1
    assert ("--lags auto" in str(warnings(static))) == (auto.model.card.window > 1) == bool(delay)


@pytest.mark.parametrize("seed", range(5))
def test_a_window_keeps_within_its_run_and_no_fold_leaks(dataset, seed):
    random, lags = np.random.default_rng(seed), 3 + 7 * seed
    minutes = np.where(random.random(1500) < 0.005, 9, 1).cumsum().repeat(2)
    count = minutes + np.tile([0, 10_000], 1500) + 0.5  # A window of these rises by exactly one.
    count[random.random(3000) < 0.002] = np.nan
    columns = {"Time": clock(minutes), "Unit": np.tile(["A", "B"], 1500), "n": count}
    columns["y"] = np.where(random.random(3000) < 0.5, random.normal(size=3000), np.nan)
    data = dataset(columns, inputs=["n"], lagged=True, asset_column="Unit").with_history(lags, 9999)
    windows = data.readings[data.rows[:, None] - np.arange(lags + 1), 0]
    assert len(windows) > 800
    assert (np.diff(windows) == -1).all()
    (column,), edges = data.inputs, box_edges(lags, 1)
    means = np.add.reduceat(windows, edges[:-1], axis=1) / np.diff(edges)
    np.testing.assert_allclose(
        scale(data, lags).x[:, :, 0] * column.scale + column.mean, means, atol=0.01
    )
    for shuffle in (False, True):
        for fold in make_folds(data, lags, shuffle=shuffle, seed=seed):
            assert not np.isin(windows[fold.fitting], windows[fold.validation]).any()
            assert (
                shuffle or data.seconds[fold.fitting].max() <= data.seconds[fold.validation].min()
            )


def test_too_many_lags_are_refused_with_the_cause(dataset, fitted):
    data = dataset(delayed(100), lagged=True)
    for lags, words in (
        (90, "Only 10 values of 'y' follow 90"),
        (50, "fewer --lags"),
        (9000, "limit"),
    ):
        with pytest.raises(SensorserveError, match=words):
            fitted(data, lags=lags)


def test_a_faster_stretch_is_no_history_and_a_short_row_has_a_wide_interval(dataset, fitted):
    columns = delayed(1500, delay=3)
    columns["Time"] = clock(np.r_[np.full(1000, 5), np.ones(500, int)].cumsum())
    outcome = fitted(dataset(columns, lagged=True), 50, lags=4)
    assert "34% of the rows with a target have too little history" in str(warnings(outcome))
    rows = np.column_stack([columns["a"], columns["b"]])[:5] / 2
    result = predict_with_intervals(checked("m", 0, outcome.model), rows)
    widths = (result.upper - result.lower)[:, 0]
    assert widths[4] < 1 < 8 < widths[:4].min()


def test_one_wild_target_is_named_and_does_not_set_the_gains(dataset, fitted):
    columns = delayed(2000, delay=0)
    columns["y"][-50] = 9999
    outcome = fitted(dataset(columns), 50)
    assert "'y' has 1 value far from all its others, such as 9999" in warnings(outcome)[0]
    np.testing.assert_allclose(outcome.responses[:, 0, 0], [2, -1], atol=0.2)
