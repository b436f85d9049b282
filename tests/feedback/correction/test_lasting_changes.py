"""What a fault, a lasting change and failing intervals do to the correction and to `quality`."""

from dataclasses import replace
from datetime import timedelta

import numpy as np
import pytest

from benchmarks.as_served import replayed
from sensorserve.evaluation.evaluate import LabelledRows, evaluate_with_lab
from sensorserve.feedback.correction.predictions import KeptPredictions, predict_samples
from sensorserve.feedback.correction.replay import replay
from sensorserve.feedback.observation import Controls, Source, pack_history
from sensorserve.inference.loading.prepare import compile_and_check
from sensorserve.inference.pipeline import run_batch
from sensorserve.inference.request import InferenceRequest
from sensorserve.inference.result import DRIFT, GOOD, INCONSISTENT
from sensorserve.registry.open import open_model
from tests.support.commands import command
from tests.support.needs import need_data
from tests.support.unit import INPUTS, START, observations, simulate, trained

FUEL, AIR = 1, 3


def narrowed(count, seed):
    """The unit over the middle of its range, so that a shifted reading is still within it."""
    readings, truth = simulate(3 * count, seed)
    inside = (np.abs(readings - [50, 25, 150, 15]) < [13, 9, 60, 6]).all(axis=1)
    return readings[inside][:count], truth[inside][:count]


def answer(model, state, rows, *, checked=True):
    request = InferenceRequest(rows.copy(), intervals=True, check_sensors=checked)
    return run_batch(model, [request], lambda _: state)[0]


def state_after(predictor, readings, truth, controls=None):
    return replay(predictor, {"y": observations(readings, truth)}, controls or Controls())


def alarms(state):
    return [alarm.kind for alarm in state.alarms_at(0)]


@pytest.mark.parametrize("seed", range(3))
def test_a_shift_is_a_fault_for_six_samples_and_then_a_lasting_change(model, predictor, seed):
    readings, truth = narrowed(700, seed)
    readings[300:, FUEL] += 4
    before, fault, lasting = (
        state_after(predictor, readings[:end], truth) for end in (300, 360, 370)
    )
    later, last = readings[400:], observations(readings[:360], truth)[-1]
    assert fault.not_applied(last) == {
        "y": "Its readings are doubtful: fuel was flagged inconsistent."
    }
    assert (fault.drift["y"].offset, alarms(fault)) == (before.drift["y"].offset, [])
    assert (answer(model, fault, later).input_flags[:, FUEL] == INCONSISTENT).all()

    change = lasting.sensor_change
    assert (change.sensors, change.since) == (["fuel"], START + timedelta(hours=300))
    assert (lasting.drift["y"].applied, alarms(lasting).count("sensors")) == (37, 1)
    assert answer(model, lasting, later).input_flags is None

    later[:, 0] -= 8  # Another sensor fails.
    assert (answer(model, lasting, later).input_flags[:, 0] == INCONSISTENT).all()


def test_a_repair_or_a_reset_ends_the_change(model, predictor):
    readings, truth = narrowed(700, 0)
    readings[100:400, FUEL] += 4
    assert state_after(predictor, readings[:460], truth).sensor_change
    repaired = state_after(predictor, readings[:470], truth)
    assert (repaired.sensor_change, repaired.drift["y"].applied) == (None, 47)
    assert answer(model, repaired, readings[500:]).input_flags is None
    overhaul = Controls(reset=START + timedelta(hours=400))
    assert not state_after(predictor, readings[:400], truth, overhaul).sensor_change


def test_each_asset_of_a_fleet_is_checked_by_its_own_baseline(model, predictor):
    readings, truth = narrowed(200, 0)
    healthy = state_after(predictor, readings, truth)
    readings[:, FUEL] += 4
    states = {"a": state_after(predictor, readings, truth), "b": healthy}
    request = InferenceRequest(readings[:4].copy(), check_sensors=True)
    request.set_assets([*"abab"], model.card)
    (result,) = run_batch(model, [request], states.get)
    assert result.input_flags[:, FUEL].tolist() == [0, INCONSISTENT] * 2


def test_a_changed_span_widens_the_limits_but_a_far_fault_is_still_named(model, predictor):
    readings, truth = narrowed(1200, 1)
    readings[:, FUEL] = 25 + 1.7 * (readings[:, FUEL] - 25)
    state, later = state_after(predictor, readings[:900], truth), readings[900:]
    assert answer(model, state_after(predictor, readings[:10], truth), later).quality.mean() > 0.3
    assert state.sensor_change.sensors == ["fuel"]
    assert answer(model, state, later).quality.mean() < 0.1
    assert answer(model, state, np.array([[40.0, 33, 120, 15]])).input_flags[0, FUEL]


@pytest.mark.parametrize("fault", ["stuck", "dropouts"])
def test_a_dead_or_wild_sensor_never_becomes_the_baseline(predictor, fault):
    readings, truth = narrowed(600, 2)
    broken = slice(100, None, 20 if fault == "dropouts" else 1)
    readings[broken, FUEL] = 36 if fault == "stuck" else 25 - 11 * np.sign(readings[broken, 0] - 50)
    state = state_after(predictor, readings, truth)
    assert state.sensor_change is None
    assert state.set_aside["y"].keys() >= {str(i) for i in range(100, 600, 20)}


def test_a_recorded_fault_stands_only_where_the_version_cannot_look(predictor):
    readings, truth = simulate(60, 4)
    sample = observations(readings, truth)[-1]
    rows = readings[:50].copy()

    def refusal(code=None, history=None):
        source = Source(0, 0, None, faults=(("air", code),) if code else ())
        own = replace(sample, source=source, history=history and pack_history(INPUTS, history))
        return replay(predictor, {"y": [own]}).not_applied(own).get("y")

    assert refusal("inconsistent") is refusal("frozen", rows.tolist()) is None
    assert "air was flagged frozen" in refusal("frozen")
    rows[:, AIR] = readings[50, AIR]
    assert "air was flagged frozen" in refusal(history=rows.tolist())


def test_a_model_over_time_judges_every_row_of_a_samples_window(device):
    predictor = compile_and_check("lagged", 1, trained(3)).predictor
    readings, truth = narrowed(200, 0)
    readings[:, FUEL] += 4
    readings[188, FUEL] -= 4  # It fits training, but no longer this asset.
    samples = [
        replace(o, history=pack_history(INPUTS, readings[o.number - 3 : o.number].tolist()))
        for o in observations(readings, truth)[1:]
    ]
    state = replay(predictor, {"y": samples})
    assert (state.sensor_change.sensors, "190" in state.set_aside["y"]) == (["fuel"], True)
    assert state.drift["y"].applied >= 15


@pytest.mark.parametrize("seed", range(3))
def test_rows_are_not_good_while_the_intervals_fail_and_then_they_recover(model, seed):
    """The lone sensor's span changes, which no sensor check can see."""
    readings, truth = simulate(2000, seed + 5)
    truth[1000:, 0] += 2.5 * (readings[1000:, AIR] - 15)
    served = replayed(model, readings, truth, every=25, checked=False)
    good, covered = ~served.uncertain, served.covered[:, 0]
    assert (good[:1000].mean() > 0.95, covered[1000:1100].mean() < 0.4) == (True, True)
    assert (good[1100:1200].mean() < 0.1, covered[1100:][good[1100:]].mean() > 0.85) == (True, True)
    assert (good[1500:].mean() > 0.95, covered[1700:].mean() > 0.85) == (True, True)
    found = evaluate_with_lab(
        model.predictor, LabelledRows(readings, truth, [slice(0, 2000)]), 25, 4
    )
    assert found.quality["uncertain"] == served.uncertain.sum() >= found.lab["y"].drift_rows >= 100


def test_faulty_samples_that_miss_lower_only_the_rows_that_skip_the_checks(model, predictor):
    readings, truth = narrowed(400, 0)
    readings[300:340, FUEL] += 4
    truth[300:340, 0] += 25
    fault, over = (state_after(predictor, readings[:end], truth) for end in (340, 370))
    assert answer(model, fault, readings[360:], checked=False).doubts.tolist() == [DRIFT] * 40
    assert (answer(model, fault, readings[360:]).quality == GOOD).all()
    assert (answer(model, over, readings[360:], checked=False).quality == GOOD).all()


def test_a_sound_sample_now_and_then_does_not_hide_faulty_ones_that_miss(predictor):
    readings, truth = narrowed(400, 0)
    for rows in (slice(300, 330), slice(340, 360)):
        readings[rows, FUEL] += 4
        truth[rows, 0] += 25
    state = state_after(predictor, readings[:370], truth)
    assert (state.doubt(checked=False), state.doubt(checked=True)) == (DRIFT, 0)
    assert "fuel was flagged inconsistent" in state.drift["y"].alarms["unusable"]


def test_the_backtest_follows_a_change_as_the_service_does(model, predictor):
    readings, truth = narrowed(500, 1)
    readings[200:, FUEL] += 4
    found = evaluate_with_lab(predictor, LabelledRows(readings, truth, [slice(0, 500)]), 10, 4)
    served = replayed(model, readings, truth, every=10, checked=False)
    assert found.outputs["y"].mae == pytest.approx(served.errors[:, 0].mean(), rel=1e-4)
    assert found.lab["y"].not_applied == 0


def test_each_sample_is_predicted_once(predictor, monkeypatch):
    samples, kept, asked = observations(*simulate(600, 3)), KeptPredictions(), []

    def histories(numbers):
        asked.extend(numbers)
        return {}

    first = kept.update(predictor, samples[:-1], histories)
    monkeypatch.setattr(predictor, "predict_series", None)
    assert kept.update(predictor, samples[:-1], histories) == first
    monkeypatch.undo()
    found = kept.update(predictor, samples[1:], histories)
    assert asked == [sample.number for sample in samples]
    fresh = predict_samples(predictor, samples[1:])
    states = (replay(predictor, {"y": samples[1:]}, Controls(), each) for each in (found, fresh))
    assert next(states).drift == next(states).drift


@pytest.mark.full
def test_the_turbines_shift_in_2014_raises_one_alarm_and_the_correction_goes_on(tmp_path, device):
    years = [need_data(f"turbine/gt_{year}.csv") for year in (2011, 2012, 2014)]
    command(f"train {years[0]} {years[1]} --target CO --target NOX --name t --models {tmp_path}")
    table = np.loadtxt(years[2], delimiter=",", skiprows=1)
    found = replayed(open_model(tmp_path, "t", None), table[:, :9], table[:, 9:])
    assert (found.applied_at_once >= 0.9, found.errors[:, 1].mean() <= 3.4) == (True, True)
    assert 0.85 <= found.covered[:, 1].mean() <= 0.95
    (named,) = found.changes
    assert (found.uncertain[720:].mean() <= 0.1, "TAT" in named) == (True, True)
