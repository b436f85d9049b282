import numpy as np
import pytest
from msgspec.structs import replace

from sensorserve.inference import sensor_checks
from sensorserve.inference.result import FROZEN, INCONSISTENT, SPIKE
from sensorserve.inference.sensor_checks import SensorChecks
from sensorserve.model.card import Column, ModelCard, plain_columns
from sensorserve.training.calibration.sensor_limits import sensor_limits
from sensorserve.training.data.lag_features import precision_matrix
from tests.support.needs import need_data
from tests.support.unit import simulate


def learnt(rows, **fields):
    mean, scale = rows.mean(axis=0), rows.std(axis=0)
    inputs = [
        Column(name=f"x{i}", mean=m, scale=s)
        for i, (m, s) in enumerate(zip(mean, scale, strict=True))
    ]
    precision = precision_matrix(((rows - mean) / scale).astype("f")).tolist()
    card = ModelCard(inputs=inputs, outputs=plain_columns("y", 1), precision=precision, **fields)
    return replace(card, sensors=sensor_limits(card, rows, np.zeros(len(rows), bool)))


def check(card, rows, consecutive=True):
    found = SensorChecks(card, card.sensors)(rows[:0] if consecutive else None, rows)
    return found.faults, np.isnan(found.series[1])


CARD = learnt(simulate(3000)[0], missing_values=[-999])


@pytest.fixture
def rows():
    return simulate(200, seed=1)[0]


def test_healthy_sensors_a_change_of_load_and_gaps_are_not_flagged(rows):
    rows[100:, :3] += [20, 10, 60]
    rows[20:60, 1], rows[70, 0] = -999, np.nan
    assert not check(CARD, rows)[0].any()


def test_a_frozen_sensor_is_named_and_replaced(rows):
    rows[100:, 3] = rows[99, 3]
    faults, replaced = check(CARD, rows)
    first = 99 + CARD.sensors.repeats[3]
    assert (faults[first:, 3] == FROZEN).all()
    assert np.count_nonzero(faults) == replaced.sum() == 200 - first
    assert not check(CARD, rows, consecutive=False)[0].any()


def test_a_dropout_hides_neither_a_frozen_sensor_nor_a_spike(rows):
    rows[100:, 3], rows[104::5, 3] = rows[99, 3], np.nan
    rows[49, 3], rows[50, 3] = np.nan, rows[50, 3] + 30
    faults = check(CARD, rows)[0][:, 3]
    assert (faults[50], faults[51]) == (SPIKE, 0)
    assert (faults[120:] == FROZEN * ~np.isnan(rows[120:, 3])).all()


@pytest.mark.parametrize(("sensor", "size"), [(0, 30), (2, -90), (3, 30), (3, np.inf)])
def test_a_spike_is_named_in_its_row_alone(rows, sensor, size):
    rows[100, sensor] += size
    faults, replaced = check(CARD, rows)
    assert np.argwhere(faults).tolist() == np.argwhere(replaced).tolist() == [[100, sensor]]
    assert faults[100, sensor] == SPIKE


def test_a_drifting_twin_is_named_once_it_is_clearly_off(rows):
    rows[:, 1] += np.linspace(0, 10, 200)
    faults, replaced = check(CARD, rows, consecutive=False)
    assert (faults[80:, 1] == INCONSISTENT).all()
    assert replaced[80:, 1].all()
    assert not faults[:30].any()
    assert not faults[:, [0, 2, 3]].any()


def test_of_a_pair_both_are_named_and_neither_is_replaced():
    card = learnt(simulate(3000)[0][:, :2])
    faults, replaced = check(card, np.array([[54.0, 23.0]]))
    assert (faults.tolist(), replaced.any()) == ([[INCONSISTENT] * 2], False)


def test_shuffled_rows_teach_no_limits_over_time():
    limits = learnt(np.random.default_rng(0).permutation(simulate(3000)[0])).sensors
    assert limits.repeats == limits.steps == [None] * 4
    assert [each is None for each in limits.residuals] == [False, False, False, True]


@pytest.mark.parametrize("window", [1, 5])
@pytest.mark.parametrize("seed", range(4))
def test_a_row_with_its_history_is_checked_as_in_the_whole_series(rows, monkeypatch, window, seed):
    random, card = np.random.default_rng(seed), replace(CARD, window=window)
    for start, sensor in random.integers(0, [180, 4], (12, 2)):
        part = rows[start : start + random.choice([1, 20]), sensor]
        part[:] = random.choice([part[0], part[0] + 40, np.nan])
    whole, replaced = check(card, rows)
    assert {FROZEN, SPIKE} <= {*whole.ravel()}
    checks = SensorChecks(card, card.sensors)
    for i in range(len(rows)):
        own = checks(rows[:i], rows[i : i + 1])
        assert (own.faults[0] == whole[i]).all()
        assert (np.isnan(np.vstack(own.series))[-window:] == replaced[: i + 1][-window:]).all()
    monkeypatch.setattr(sensor_checks, "_VALUES_AT_ONCE", 1)
    assert (check(card, rows)[0] == whole).all()


def test_the_turbines_third_year():
    def year(number):
        return np.loadtxt(need_data(f"turbine/gt_{number}.csv"), delimiter=",", skiprows=1)[:, :9]

    card, rows = learnt(np.vstack([year(2011), year(2012)])), year(2013)
    assert check(card, rows)[0].any(axis=1).mean() <= 0.01
    assert max(card.sensors.repeats) < 20
    for sensor in range(4, 9):
        for sign in (1, -1):
            shifted = rows + sign * card.inputs[sensor].scale * np.eye(9)[sensor]
            assert (check(card, shifted)[0][:, sensor] > 0).mean() >= 0.9
