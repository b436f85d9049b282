"""Steps that wait for an operator, and the default limit."""

from dataclasses import replace

import numpy as np
import pytest
from msgspec import structs

from sensorserve.feedback.correction.loop import HISTORY
from sensorserve.feedback.correction.replay import replay
from sensorserve.feedback.correction.stuck_values import StuckValues
from sensorserve.feedback.observation import Controls
from sensorserve.inference.predictor import Predictor
from sensorserve.inference.result import DRIFT
from tests.support.unit import observations, simulate


def lab(values):
    """Ten true values of y, which is 70 ± 8, and then these. None is a true one."""
    samples = observations(*simulate(1500, 3))[: 10 + len(values)]
    pairs = zip(samples, [None] * 10 + values, strict=True)
    return [o if y is None else replace(o, measured={"y": y}) for o, y in pairs]


def drift_of(predictor, samples, **controls):
    state = replay(predictor, {"y": samples}, Controls(**controls))
    return state.drift["y"], state.doubt(checked=True)


@pytest.fixture(params=["trained", "never measured"])
def either(request, predictor):
    unmeasured = {"accuracy": None, "margins": None, "widths": None, "correction": None}
    card = structs.replace(predictor.card, **unmeasured)
    return predictor if request.param == "trained" else Predictor(card, predictor.run)


@pytest.mark.parametrize("value", [0, -9999, 700])
def test_a_far_step_waits_until_a_usual_value_comes(either, value):
    before, _ = drift_of(either, lab([]))
    assert drift_of(either, lab([value] * 2))[1] == 0
    for values in ([value] * 3, [value] * 40, [value] * 3 + [12345]):
        drift, doubt = drift_of(either, lab(values))
        assert (drift.offset, doubt, "step" in drift.alarms) == (before.offset, DRIFT, True)
        assert (drift.waiting_step.measured, drift.waiting_step.values) == (
            value,
            values.count(value),
        )
    drift, _ = drift_of(either, lab([value] * 3 + [None]))
    assert (drift.applied, drift.waiting_step) == (11, None)


def test_a_confirmed_step_is_applied_and_no_other_is(predictor):
    samples = lab([None] * 120)
    for o in samples[10:]:
        o.measured = {"y": o.measured["y"] + 200}
    step = drift_of(predictor, samples[:14])[0].waiting_step
    for later in (samples[:14], samples, samples[60:]):  # At last its own samples are too old.
        drift, doubt = drift_of(predictor, later, confirmed_steps=(step,))
        assert (drift.offset, drift.applied >= len(later) - 1, doubt) == (
            pytest.approx(200, abs=3),
            True,
            0,
        )
    off = [*samples[:20], *(replace(o, measured={"y": 0}) for o in samples[20:23])]
    assert drift_of(predictor, off, confirmed_steps=(step,))[0].waiting_step.measured == 0
    back, doubt = drift_of(predictor, samples[:30] + lab([None] * 23)[30:], confirmed_steps=(step,))
    assert (back.offset, doubt) == (pytest.approx(0, abs=3), 0)


def test_zeros_before_the_fifth_value_of_an_unmeasured_model_wait_too(either):
    drift, doubt = drift_of(either, lab([0, 0, 0])[8:])
    assert (drift.applied, doubt, abs(drift.offset) < 3) == (2, DRIFT, True)


def test_zeros_wait_even_as_the_first_values(either):
    drift, doubt = drift_of(either, lab([0, 0, 0])[10:])
    assert (drift.applied, drift.waiting_step.measured, doubt) == (0, 0, DRIFT)


def test_a_step_still_waits_once_the_values_before_it_are_too_old(either):
    samples = observations(*simulate(HISTORY, 3), every=1)
    for o in samples:
        o.measured = {"y": o.measured["y"] + 1000}
    drift, doubt = drift_of(either, samples)
    assert (drift.applied, doubt) == (0, DRIFT)
    drift, doubt = drift_of(either, samples, confirmed_steps=(drift.waiting_step,))
    assert drift.offset == pytest.approx(1000, abs=3)


def test_a_slipped_point_in_the_first_value_gives_no_good_row_that_is_far_off(either):
    for count, is_outvoted in ((1, False), (2, False), (3, True)):
        drift, doubt = drift_of(either, lab([700, None, None])[10 : 10 + count])
        is_right = abs(drift.offset) < 3
        assert doubt == (0 if is_right else DRIFT)
        assert is_right or not is_outvoted


def test_an_analyser_that_is_stuck_within_the_range_waits(either):
    for count in (6, 40):
        drift, doubt = drift_of(either, lab([72] * count))
        assert (doubt, drift.applied < 14, "stay at 72" in drift.reason) == (DRIFT, True, True)
    confirmed, _ = drift_of(either, lab([72] * 40), confirmed_steps=(drift.waiting_step,))
    assert (confirmed.waiting_step, confirmed.applied > 40) == (None, True)
    drift, doubt = drift_of(either, lab([72] * 40 + [None] * 8))
    assert (abs(drift.offset) < 3, doubt) == (True, 0)


@pytest.mark.parametrize(("step", "is_stuck"), [(0.001, True), (1, False)], ids=["fine", "coarse"])
def test_a_run_of_one_value_is_judged_by_how_often_the_lab_repeats_itself(step, is_stuck):
    values = (np.random.default_rng(0).normal(50, 0.5, 100) / step).round() * step
    stuck = StuckValues()
    for value in values:
        assert not stuck.add(value, value - 50, 1, is_confirmed=False)
    run = [stuck.add(50, residual, 1, is_confirmed=False) for residual in (0, 1, -1, 0, 1)]
    assert run == [False] * 4 + [is_stuck]


def test_a_reset_ends_a_confirmation(predictor):
    samples = lab([300] * 7)
    step = drift_of(predictor, samples[:13])[0].waiting_step
    drift, doubt = drift_of(predictor, samples, confirmed_steps=(step,), reset=samples[14].time)
    assert (drift.applied, drift.waiting_step.values, doubt) == (0, 3, DRIFT)


@pytest.mark.parametrize("controls", [{"limits": {"y": 1}}, {"frozen_revision": 90}])
def test_a_control_that_keeps_the_correction_far_off_lowers_the_rows(either, controls):
    samples = lab([None] * 50)
    assert drift_of(either, samples, **controls)[1] == 0
    for o in samples[30:]:
        o.measured = {"y": o.measured["y"] + 15}
    drift, doubt = drift_of(either, samples, **controls)
    assert ("limit" in drift.alarms, doubt) == (True, DRIFT)


def test_a_correction_that_creeps_to_its_default_limit_says_so(predictor):
    readings, truth = simulate(1500, 3)
    truth[:, 0] += np.linspace(0, 90, 1500)
    column, samples = predictor.card.outputs[0], observations(readings, truth)
    drift, doubt = drift_of(predictor, samples)
    assert drift.offset == drift.limit == column.max - column.min
    assert ("limit" in drift.alarms, doubt) == (True, DRIFT)
    drift, doubt = drift_of(predictor, samples, limits={"y": 200})
    assert (drift.offset, doubt) == (pytest.approx(90, rel=0.1), 0)
