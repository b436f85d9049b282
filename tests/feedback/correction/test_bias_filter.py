import random
from datetime import UTC, datetime, timedelta

import numpy as np
import pytest
from msgspec.structs import replace

from sensorserve.feedback.correction.backtest import backtest
from sensorserve.feedback.correction.bias_filter import BiasFilter, ValidationResiduals
from sensorserve.feedback.correction.drift import filter_alarms
from sensorserve.feedback.correction.replay import replay
from sensorserve.feedback.observation import Observation
from sensorserve.inference.predictor import Predictor
from tests.support.models import small_model

LEVEL = ValidationResiduals(bias=0, deviation=1, margin=1.645)


def fed(residuals, level=LEVEL):
    track = BiasFilter(level)
    return track, [track.add(float(each)) for each in residuals]


def noise(count, seed=0):
    return np.random.default_rng(seed).normal(size=count)


@pytest.mark.parametrize("level", [LEVEL, None])
def test_a_wild_value_changes_nothing(level):
    clean, _ = fed(noise(30), level)
    track, points = fed([*noise(30)[:15], 550, *noise(30)[15:], -55, 550, -55], level)
    assert (track.offset, track.margin) == (clean.offset, clean.margin)
    assert [i for i, point in enumerate(points) if point.refusal] == [15, 31, 32, 33]


@pytest.mark.parametrize("step", [-40, 4, 7, 1e6])
def test_a_lasting_step_is_followed(step):
    track, points = fed([*noise(40), *(step + noise(15, seed=1))])
    assert track.offset == pytest.approx(step, abs=1.2)
    assert not any(point.refusal for point in points[-9:])
    assert track.margin < 4


def test_without_validation_an_early_slip_is_outvoted():
    track, points = fed([0.5, -0.3, 585, 0.9, -0.6, 0.1, 590, 0.2], level=None)
    assert abs(track.offset) < 1
    assert points[6].refusal


def test_many_refused_values_raise_the_alarm():
    track = BiasFilter(LEVEL)
    for residual in np.resize([0, 40, 40], 30).tolist():
        track.add(residual, is_far=residual > 0)
    assert (track.offset, "too far off" in filter_alarms(track)["refused"]) == (0, True)


@pytest.mark.parametrize("seed", range(5))
def test_errors_that_have_grown_for_good_are_applied_and_covered(seed):
    _, points = fed([*noise(60, seed), *(20 * noise(100, seed + 9))])
    assert sum(bool(point.refusal) for point in points[60:]) <= 5
    assert np.mean([abs(point.forecast_error) <= point.margin for point in points[75:]]) > 0.8


def test_wild_values_that_are_not_in_a_row_are_no_step():
    assert fed([0, 50, 0, 50, 50, 0, 50])[0].offset == 0


@pytest.mark.parametrize("scale", [0.2, 1, 2.5])
def test_intervals_adapt_to_the_recent_errors(scale):
    _, points = fed(scale * noise(3000))
    assert np.mean(
        [abs(point.forecast_error) <= point.margin for point in points[100:]]
    ) == pytest.approx(0.9, abs=0.025)


def first_alarm(residuals, level=LEVEL):
    return backtest(np.zeros(len(residuals)), residuals, level, every=1, delay=0).first_alarm


def test_the_alarm_needs_more_than_chance():
    assert first_alarm(noise(3000)) is None
    assert (
        first_alarm(-2 + noise(500), ValidationResiduals(-2, 1, 3.3)) is None
    )  # As in validation.
    assert 200 < first_alarm(np.r_[noise(200), 1 + noise(100, seed=1)]) < 260
    assert "outside the model's own" in filter_alarms(fed(np.resize([2, -2], 50))[0])["bias"]
    assert not filter_alarms(fed([*(3 + noise(50)), *noise(50)])[0])  # It clears.


@pytest.mark.parametrize(("delay", "known_from"), [(0, 11), (4, 14)])
def test_a_backtest_never_looks_ahead(delay, known_from):
    truth = np.zeros(30)
    truth[10] = 1
    found = backtest(np.zeros(30), truth, LEVEL, every=10, delay=delay)
    assert found.offsets.nonzero()[0][0] == np.nan_to_num(found.held).argmax() == known_from


def test_any_order_gives_the_same_state():
    card = small_model().card
    card = replace(card, inputs=[replace(card.inputs[0], unit="°C"), card.inputs[1]])
    predictor, choose = Predictor(card, lambda x: x.sum(axis=1, keepdims=True)), random.Random(0)
    start = datetime(2025, 1, 1, tzinfo=UTC)

    def observation(key, features, units):
        time, value = start + timedelta(choose.randrange(200)), choose.choice([100] * 9 + [900])
        return Observation(key, "a", time, features, {"y": choose.gauss(value, 2)}, units)

    history = [observation(str(i), {"b": 9.0, "a": 11.0}, {"a": "deg C"}) for i in range(60)]
    history += [
        observation("lacking", {"a": 1.0}, {}),
        observation("fahrenheit", {"a": 1.0, "b": 1.0}, {"a": "°F"}),
        observation("blank", {"a": None, "b": None}, {}),
    ]
    first = replay(predictor, {"y": history})
    assert {"lacking", "fahrenheit", "blank"} <= first.refusals["y"].keys()
    assert first.drift["y"].applied > 45
    for _ in range(10):
        again = replay(predictor, {"y": choose.sample(history, len(history))})
        assert (again.drift, again.refusals) == (first.drift, first.refusals)
