"""Models that see earlier rows."""

import numpy as np
import pytest

from sensorserve.errors import SensorserveError
from sensorserve.evaluation.evaluate import evaluate_model, labelled_rows
from sensorserve.inference.loading.prepare import compile_and_check
from sensorserve.inference.result import MISSING
from sensorserve.reports.training import describe_model, find_warnings
from sensorserve.tables.errors import TableError
from tests.support.models import predict_with_intervals
from tests.training.plants import clock, delayed


def test_auto_finds_the_delay_and_the_report_has_its_gain(dataset, history, fitted):
    result = fitted(dataset(delayed(1500), lagged=True), 100, lags="auto")
    card, served = result.model.card, compile_and_check("m", 0, result.model)
    assert (card.window, card.period, served.report.calls) == (9, 60, 1)
    assert "8 rows (8m) before it" in describe_model(result)[-1]
    np.testing.assert_allclose(result.step_responses[0, :, 0], [0] * 6 + [2] * 3, atol=0.05)
    np.testing.assert_allclose(result.step_responses[1, :, 0], -1, atol=0.05)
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
    assert (
        ("--lags auto" in str(find_warnings(static))) == (auto.model.card.window > 1) == bool(delay)
    )


def test_too_many_lags_are_refused_with_the_cause(dataset, fitted):
    data = dataset(delayed(100), lagged=True)
    for lags, words in (
        (90, "Only 10 values of 'y' follow 90"),
        (50, "fewer --lags"),
        (9000, "limit"),
    ):
        with pytest.raises(SensorserveError) as refusal:
            fitted(data, lags=lags)
        assert words in f"{refusal.value} {refusal.value.hint}"


def test_a_faster_stretch_is_no_history_and_a_short_row_has_a_wide_interval(dataset, fitted):
    columns = delayed(1500, delay=3)
    columns["Time"] = clock(np.r_[np.full(1000, 5), np.ones(500, int)].cumsum())
    result = fitted(dataset(columns, lagged=True), 50, lags=4)
    assert "34% of the rows with a target have too little history" in str(find_warnings(result))
    rows = np.column_stack([columns["a"], columns["b"]])[:5] / 2
    answer = predict_with_intervals(compile_and_check("m", 0, result.model), rows)
    widths = (answer.upper - answer.lower)[:, 0]
    assert widths[4] < 1 < 8 < widths[:4].min()


def test_one_wild_target_does_not_set_the_gains(dataset, fitted):
    columns = delayed(2000, delay=0)
    columns["y"][-50] = 9999
    result = fitted(dataset(columns), 50)
    np.testing.assert_allclose(result.step_responses[:, 0, 0], [2, -1], atol=0.2)
