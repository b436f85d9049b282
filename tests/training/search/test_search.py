"""The search for hyperparameters."""

import numpy as np
import pytest

from sensorserve.inference.loading.prepare import compile_and_check
from sensorserve.model import SensorRegressor
from sensorserve.model.format.file import read_model
from sensorserve.registry.folder import add_version
from sensorserve.reports.training import find_warnings
from tests.training.plants import as_rows, plant


def leader(result):
    return max(result.shares, key=result.shares.get)


def test_a_seed_reproduces_the_model_on_any_number_of_cores(dataset, fitted, monkeypatch):
    data, fixed = dataset(plant(200)), {"steps": 30}
    first, other = (fitted(data, fixed=fixed, seed=seed) for seed in (1, 2))
    monkeypatch.setattr("sensorserve.common.host.available_cpus", lambda: 1)
    again = fitted(data, fixed=fixed, seed=1)
    assert len(first.trials) > 10
    assert first.trials == again.trials != other.trials
    assert first.model.card == again.model.card
    assert first.model.network.outputs.equal(again.model.network.outputs)


@pytest.mark.parametrize("seed", range(3))
def test_it_never_loses_to_the_linear_model(dataset, fitted, seed):
    random = np.random.default_rng(seed)
    columns = dict(zip("abcdeyz", random.normal(size=(7, 300)), strict=True))
    columns["y"] += columns["a"]
    columns["z"] = np.abs(columns["b"]) + columns["z"] / 10
    accuracy = fitted(dataset(columns, ["y", "z"]), 200).accuracy
    ours, linear = accuracy.outputs, accuracy.baselines["linear"]
    assert ours["y"].mae <= linear["y"].mae
    assert ours["z"].mae < linear["z"].mae / 2


def test_an_encoding_learns_steps_and_is_served_in_one_call(dataset, fitted):
    x = np.random.default_rng(0).integers(60, size=(2, 2000))
    levels = np.random.default_rng(1).normal(size=60)
    result = fitted(dataset({"a": x[0] / 2, "b": x[1] / 2, "y": levels[x[0]]}), shuffle=True)
    served = compile_and_check("m", 0, result.model)
    assert (leader(result).bins > 32, served.report.ops) == (True, ["row_program"])
    assert np.abs(served.predictor(x.T / 2).predictions[:, 0] - levels[x[0]]).mean() < 0.15


def test_it_finds_a_few_sensors_among_hundreds(dataset, fitted):
    x = np.random.default_rng(0).normal(size=(300, 800)).round(3)
    columns = {f"s{i}": each for i, each in enumerate(x)} | {"y": x[7] ** 2 - 2 * x[250]}
    result = fitted(dataset(columns), 300)
    assert leader(result).sensors <= 4
    assert set(result.sensitivity[:, 0].argsort()[-2:]) == {7, 250}
    assert result.step_responses[250, -1, 0] == pytest.approx(-2, rel=0.1)


def test_out_of_time_it_gives_the_linear_model(dataset, fitted):
    result = fitted(dataset(plant(200)), fixed={}, seconds=0)
    assert list(result.trials) == ["ridge regression", "robust ridge regression"]
    assert "time budget ran out" in find_warnings(result)[-1]
    low, high = (
        compile_and_check("m", 0, result.model)
        .predictor(np.array([[999, -1, 0], [1001, 1, 0.0]]))
        .predictions
    )
    assert high - low == pytest.approx(6, rel=0.2)


def test_a_given_shape_is_a_plain_regressor_even_out_of_time(dataset, fitted, tmp_path):
    shape = {"hidden_features": 24, "hidden_layers": 2, "activation": "elu", "steps": 500}
    for seconds in (0, 600):
        result = fitted(dataset(plant(500)), fixed=shape, seconds=seconds)
        assert (len(result.trials) > 3) == bool(seconds)
    stored, (new, truth) = (
        read_model(add_version(tmp_path, "m", result.model)),
        as_rows(plant(500, 1)),
    )
    SensorRegressor(3, 24, 1, 2, "elu").load_state_dict(stored.network.regressor.state_dict())
    assert np.abs(compile_and_check("m", 0, stored).predictor(new).predictions - truth).mean() < 0.4


def test_a_slight_curve_on_a_steep_line_is_found(dataset, fitted):
    a, b, noise = np.random.default_rng(0).normal(size=(3, 2000))
    accuracy = fitted(dataset({"a": a, "b": b, "y": 100 * a + b * b + noise / 20}), 400).accuracy
    assert accuracy.outputs["y"].mae < accuracy.baselines["linear"]["y"].mae / 4


def test_a_given_shape_stays_one_mlp_even_where_the_linear_model_is_better(dataset, fitted):
    a, b = np.random.default_rng(0).normal(size=(2, 500))
    shape = {"hidden_features": 4, "hidden_layers": 1, "steps": 5}
    result = fitted(dataset({"a": a, "b": b, "y": a - b}), fixed=shape)
    assert result.model.network.regressor is not None
    assert {(p.bins, p.members, p.on_residuals) for p in list(result.trials)[2:]} == {(0, 1, False)}
    assert "loses to a linear model" in str(find_warnings(result))


def test_networks_share_a_curve_and_leave_a_line_to_the_linear_models(dataset, fitted):
    a, b, *noise = np.random.default_rng(0).normal(size=(4, 600))
    columns = {"a": a, "b": b, "line": a - b + noise[0] / 9, "curve": a * b + noise[1] / 9}
    result = fitted(dataset(columns, ["line", "curve"]), 300)
    of_networks = np.sum([s for c, s in result.shares.items() if not isinstance(c, str)], axis=0)
    np.testing.assert_allclose(np.sum([*result.shares.values()], axis=0), 1, 1e-5)
    assert of_networks[0] == 0
    assert of_networks[1] > 0.9


def test_beyond_its_training_range_it_goes_on_along_the_linear_model(dataset, fitted):
    a, b = np.random.default_rng(0).uniform(-1, 1, (2, 600))
    result = fitted(dataset({"a": a, "b": b, "y": 3 * a + 2 * np.abs(b)}), 300)
    assert not isinstance(leader(result), str)
    predict = compile_and_check("m", 0, result.model).predictor
    near, far = predict(np.array([[2, 0.5], [12, 0.5]])).predictions[:, 0]
    assert far - near == pytest.approx(30, rel=0.1)


@pytest.mark.parametrize("shuffle", [False, True], ids=["by time", "at random"])
def test_a_split_by_time_follows_a_drifting_level(dataset, fitted, shuffle):
    a, b, noise = np.random.default_rng(0).normal(size=(3, 1000))
    drift = np.linspace(-1, 1, 1000)
    result = fitted(dataset({"a": a, "b": b, "y": a - b + drift + noise / 9}), 50, shuffle=shuffle)
    level = compile_and_check("m", 0, result.model).predictor(np.zeros((1, 2))).predictions.item()
    assert level == pytest.approx(0 if shuffle else 0.85, abs=0.2)


def test_a_few_upsets_do_not_set_the_linear_weights(dataset, fitted):
    a, b, noise = np.random.default_rng(0).normal(size=(3, 600))
    upsets = 8 * (np.arange(600) % 4 == 0) * (a > 1.3)
    result = fitted(dataset({"a": a, "b": b, "y": a - b + upsets + noise / 9}), seconds=0, fixed={})
    assert result.trials["robust ridge regression"] < 0.9 * result.trials["ridge regression"]


def test_intervals_suit_the_later_rows_if_the_errors_grew(dataset, fitted):
    a, noise = np.random.default_rng(0).normal(size=(2, 2000))
    y = a + noise * np.where(np.arange(2000) < 1400, 0.1, 0.5)
    result = fitted(dataset({"a": a, "y": y}), seconds=0, fixed={})
    assert result.model.card.margins.complete[0] == pytest.approx(1.645 * 0.5, rel=0.1)
    assert (np.abs(result.relative_residuals[-600:]) <= 1).mean() == pytest.approx(0.9, abs=0.01)
    assert "the errors grew" in str(find_warnings(result))
