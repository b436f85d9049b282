"""The correction by operating point, and what may and may not move it."""

import random
from dataclasses import replace
from datetime import timedelta

import numpy as np
import pytest

from sensorserve.evaluation.evaluate import LabelledRows, evaluate_with_lab
from sensorserve.feedback.correction.backtest import RowDetails, backtest
from sensorserve.feedback.correction.bias_filter import ValidationResiduals
from sensorserve.feedback.correction.replay import replay
from sensorserve.feedback.observation import Controls
from sensorserve.inference import correction
from sensorserve.inference.loading.verify import WrongAnswerError, verify_corrector
from sensorserve.inference.pipeline import NO_CORRECTION, run_batch
from sensorserve.inference.request import InferenceRequest
from tests.support.unit import START, observations, simulate


def worn(count, seed=2):
    """The unit now gives more than the model says at high load, and less at low."""
    readings, truth = simulate(count, seed)
    truth[:, 0] += 0.2 * (readings[:, 0] - 50) + 1
    return readings, truth


def added(predictor, history, readings, controls=None):
    state, raw = (
        replay(predictor, {"y": history}, controls or Controls()),
        predictor(readings).predictions,
    )
    return (state.correct(readings, raw) - raw)[:, 0]


def test_it_depends_on_the_operating_point(predictor):
    ends = np.array([[40, 20, 120, 15], [60, 30, 180, 15]], float)
    history = observations(*worn(4000), every=30)
    assert added(predictor, history, ends) == pytest.approx([-1, 3], abs=1)


def test_the_extension_gives_numpys_correction_in_any_batch(predictor, monkeypatch):
    (readings, truth), history = worn(1500), observations(*worn(1500))
    with monkeypatch.context() as patch:
        patch.setattr(correction, "plain_corrector", None)  # So the extension must have run.
        native = added(predictor, history, readings)
        assert (added(predictor, history, readings[7:8]) == native[7]).all()
    monkeypatch.setattr(correction, "NativeScaling", int)
    np.testing.assert_allclose(native, added(predictor, history, readings), atol=1e-4)
    assert native.std() > truth[:, 0].std() / 10


def test_a_wrong_correction_in_the_extension_stops_the_model(predictor, monkeypatch):
    monkeypatch.setattr(correction, "kernel", lambda a, b: np.ones((len(a), len(b))))
    with pytest.raises(WrongAnswerError, match="correction differs"):
        verify_corrector(predictor)


def test_any_order_gives_the_same_state(predictor):
    history, probe = observations(*worn(1500)), worn(9)[0]
    first, choose = replay(predictor, {"y": history}), random.Random(0)
    for _ in range(3):
        again = choose.sample(history, len(history))
        assert replay(predictor, {"y": again}).drift == first.drift
        assert (added(predictor, again, probe) == added(predictor, history, probe)).all()


def test_the_backtest_gives_what_the_service_would(predictor):
    readings, truth = worn(1500)
    own = predictor(readings[:1491]).predictions[:, 0].astype(float)
    places = correction.operating_points(
        correction.operating_point_axes(predictor.card, 0), readings[:1491], own
    )
    level, settings = ValidationResiduals.of(predictor.card, 0), predictor.card.correction[0]
    details = RowDetails(
        np.arange(1491) + 1491 * (predictor(readings[:1491]).quality > 0), places, np.ones(1491)
    )
    found = backtest(own, truth[:1491, 0], level, 10, 4, details, settings)
    served = added(predictor, observations(readings[:1481], truth), readings[1484:1491])
    np.testing.assert_allclose(found.offsets[1484:], served, atol=1e-4)


def test_it_beats_the_plain_offset_and_keeps_its_coverage(predictor):
    rows = LabelledRows(*worn(3000), [slice(0, 3000)])
    found = evaluate_with_lab(predictor, rows, 24, 4).outputs["y"]
    raw, level = (
        predictor(rows.readings).predictions[:, 0],
        ValidationResiduals.of(predictor.card, 0),
    )
    plain = backtest(raw.astype(float), rows.truth[:, 0], level, 24, 4).offsets
    assert found.mae < 0.7 * np.abs(raw + plain - rows.truth[:, 0]).mean()
    assert 0.85 <= found.coverage <= 0.95


def test_a_step_is_followed_everywhere(predictor):
    readings, truth = simulate(1000, 3)
    truth[900:, 0] += 15
    history = observations(readings, truth)
    assert added(predictor, history, readings[:200]) == pytest.approx(15, abs=2.5)
    assert replay(predictor, {"y": history}).drift["y"].margin < 4


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"air": None}, "air was flagged missing"),
        ({"air": 90.0}, "air was flagged out_of_range"),
    ],
    ids=["missing", "out of range"],
)
def test_a_doubtful_sample_never_moves_it(predictor, change, words):
    history, probe = observations(*worn(300)), worn(9)[0]
    last = history[-1]
    odd = [
        replace(last, id=f"odd {i}", time=last.time + timedelta(i), features=last.features | change)
        for i in range(1, 11)
    ]
    assert (added(predictor, history + odd, probe) == added(predictor, history, probe)).all()
    state = replay(predictor, {"y": history + odd})
    assert words in state.not_applied(odd[0])["y"]
    assert "None of the last 10" in state.drift["y"].reason


def test_an_operator_can_let_inconsistent_samples_through(predictor):
    readings, truth = worn(60)
    readings[:, 1] = 25 + 0.5 * (readings[:, 0] - 50) + 4
    states = (
        replay(predictor, {"y": observations(readings, truth)}, Controls(check_sensors=c))
        for c in (True, False)
    )
    assert [state.drift["y"].applied for state in states] == [0, 6]
    found = evaluate_with_lab(predictor, LabelledRows(readings, truth, [slice(0, 60)]), 10, 0)
    assert found.lab["y"].doubtful == 6


@pytest.mark.parametrize("case", ["reset", "frozen", "doubtful", "replicate"])
def test_a_slip_stays_refused_whatever_else_sets_it_aside(predictor, case):
    history = observations(*simulate(300, 3))
    slip = replace(history[20], id="slip", measured={"y": 700})
    slip.time += timedelta(hours=case != "replicate")
    slip.features = slip.features | ({"air": None} if case == "doubtful" else {})
    own = {"reset": Controls(reset=START + timedelta(99)), "frozen": Controls(frozen_revision=50)}
    state = replay(predictor, {"y": [*history, slip]}, own.get(case, Controls()))
    assert {output: [*by_id] for output, by_id in state.refusals.items()} == {
        "y": ["slip"],
        "z": [],
    }


def test_a_limited_correction_widens_its_interval_at_once(predictor):
    readings, truth = simulate(100, 3)
    found = replay(predictor, {"y": observations(readings, truth + 20)}, Controls({"y": 2}))
    assert found.drift["y"].margin > 18


def test_a_frozen_correction_stays_but_its_intervals_and_alarm_go_on(predictor):
    (readings, truth), probe = simulate(1200, 3), worn(9)[0]
    truth[600:, 0] += 3
    history, frozen = observations(readings, truth), Controls(frozen=START, frozen_revision=595)
    assert (added(predictor, history, probe, frozen) == added(predictor, history[:60], probe)).all()
    held, free = (
        replay(predictor, {"y": history}, each).drift["y"] for each in (frozen, Controls())
    )
    assert (held.alarm, held.applied) == (True, 60)
    assert held.margin > 1.7 * free.margin


def test_intervals_allow_for_the_labs_delay():
    slow = np.convolve(np.random.default_rng(0).normal(size=3199), np.ones(200), "valid") / 14
    found = backtest(np.zeros(3000), slow, ValidationResiduals(0, 1, 1.65), every=1, delay=8)
    assert 0.86 <= (np.abs(slow - found.offsets) <= found.margins).mean() <= 0.94


def test_the_delay_is_learnt_from_results_that_came_one_by_one(predictor):
    readings, truth = simulate(400, 3)
    truth[:, 0] += 10 * np.sin(np.arange(400) / 40)
    history = observations(readings, truth, every=1)

    def margin(received, **controls):
        own = [replace(each, received=received(each)) for each in history]
        return replay(predictor, {"y": own}, Controls(**controls)).drift["y"].margin

    late, at_once = (
        margin(lambda each: each.time + timedelta(hours=20)),
        margin(lambda each: each.time),
    )
    assert late == margin(lambda _: None, lab_delay=20 * 3600) > 1.5 * at_once
    assert margin(lambda _: START + timedelta(400)) == at_once


@pytest.mark.parametrize("assets", ["aaa", "aba"])
def test_a_batch_is_corrected_and_checked_as_its_requests_are_alone(model, assets):
    rows = worn(6)[0]
    states = {"a": replay(model.predictor, {"y": observations(*worn(300))}), "b": NO_CORRECTION}.get
    rows[2, 1], rows[4, 0] = np.nan, 90

    def requests():
        each = zip(np.split(rows, 3), assets, strict=True)
        return [InferenceRequest(own, True, asset, check_sensors=True) for own, asset in each]

    for together, request in zip(run_batch(model, requests(), states), requests(), strict=True):
        (alone,) = run_batch(model, [request], states)
        assert (together.raw is None, together.note) == (request.asset == "b", alone.note)
        for part in ("predictions", "raw", "lower", "quality"):
            np.testing.assert_array_equal(getattr(together, part), getattr(alone, part))
