import os
from dataclasses import replace

import numpy as np
import pytest

from sensorserve.errors import SensorserveError
from sensorserve.evaluation.evaluate import LabelledRows, evaluate_model
from sensorserve.evaluation.metrics import conformal_margin
from sensorserve.inference.prepare import checked
from sensorserve.model import SensorRegressor
from sensorserve.model.format.file import read_model
from sensorserve.registry.folder import add_version
from sensorserve.reports.training import warnings
from sensorserve.tables.options import ReadOptions
from sensorserve.tables.read import read_table
from sensorserve.tables.reshape.concat import combine
from sensorserve.training.data.dataset import make_dataset
from sensorserve.training.data.folds import first_within_noise, make_folds
from tests.support.models import predict_with_intervals, small_model
from tests.support.needs import need_data


def plant(rows, seed=0):
    """`twin` is a second sensor for `a`; `b` has none."""
    random = np.random.default_rng(seed)
    a, b, twin, noise = random.normal(size=(4, rows))
    return {"a": 1000 + a, "twin": a + twin / 20, "b": b, "y": 50 + 3 * a + b * b + noise / 3}


def as_rows(columns):
    table = np.column_stack(list(columns.values()))
    return table[:, :-1], table[:, -1:]


def test_intervals_cover_new_rows_even_with_a_reading_missing(dataset, fitted):
    outcome = fitted(dataset(plant(4000)))
    predictor, card = checked("m", 0, outcome.model).predictor, outcome.model.card
    (new, truth), errors = as_rows(plant(4000, seed=1)), {}
    for lost in (None, 0, 2):
        rows = LabelledRows(np.where(np.arange(3) == lost, np.nan, new), truth, [slice(None)])
        score = evaluate_model(predictor, rows).outputs["y"]
        assert 0.87 <= score.coverage <= 0.93
        errors[lost] = score.mae
    assert errors[None] < 0.35 < card.accuracy.baselines["linear"]["y"].mae / 2
    assert errors[0] < 1.3 * errors[None]  # The mean in its place would cost eight times as much.
    assert card.accuracy.without["b"]["y"].mae == pytest.approx(errors[2], rel=0.15)
    assert warnings(outcome) == []


def test_intervals_follow_the_row_and_widen_outside_the_training_data(dataset, fitted):
    def uneven(seed):
        columns = plant(6000, seed)
        noise = np.random.default_rng(seed + 9).normal(size=6000)
        return columns | {"y": 3 * columns["a"] + noise * np.exp(columns["b"] * 0.7)}

    model, (new, truth) = checked("m", 0, fitted(dataset(uneven(0)), 200).model), as_rows(uneven(1))
    found = predict_with_intervals(model, new)
    inside = ((found.lower <= truth) & (truth <= found.upper))[new[:, 2].argsort()]
    assert all(0.85 <= fifth.mean() <= 0.95 for fifth in np.split(inside, 5))
    alone = predict_with_intervals(model, new[7:8])
    assert (alone.lower, alone.upper) == (found.lower[7], found.upper[7])
    usual, beyond, apart = [1000, 0, 0], [1008, 8, 0], [1001, -1, 0]  # The twins never disagree.
    found = predict_with_intervals(model, np.array([usual, beyond, apart], float))
    widths = (found.upper - found.lower)[:, 0]
    assert min(widths[1:]) > 3 * widths[0]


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


def test_a_small_or_unsteady_gain_is_no_reason_to_choose():
    usual = np.linspace(1, 2, 20)
    assert first_within_noise([usual, usual - 0.01]) == 1
    assert first_within_noise([usual, usual - 0.01], slack=0.01) == 0
    assert first_within_noise([usual, usual - 0.01 + np.resize([0.3, -0.3], 20)]) == 0


def test_an_encoding_learns_steps_and_is_served_in_one_call(dataset, fitted):
    x = np.random.default_rng(0).integers(60, size=(2, 2000))
    levels = np.random.default_rng(1).normal(size=60)
    outcome = fitted(dataset({"a": x[0] / 2, "b": x[1] / 2, "y": levels[x[0]]}), shuffle=True)
    served = checked("m", 0, outcome.model)
    assert (outcome.recipe.bins > 32, served.report.ops) == (True, ["row_program"])
    assert np.abs(served.predictor(x.T / 2).predictions[:, 0] - levels[x[0]]).mean() < 0.15


def test_it_finds_a_few_sensors_among_hundreds(dataset, fitted):
    x = np.random.default_rng(0).normal(size=(300, 800)).round(3)
    columns = {f"s{i}": each for i, each in enumerate(x)} | {"y": x[7] ** 2 - 2 * x[250]}
    outcome = fitted(dataset(columns), 300)
    assert outcome.recipe.sensors <= 4
    assert set(outcome.sensitivity[:, 0].argsort()[-2:]) == {7, 250}
    assert outcome.responses[250, -1, 0] == pytest.approx(-2, rel=0.1)


def test_out_of_time_it_gives_the_linear_model(dataset, fitted):
    outcome = fitted(dataset(plant(200)), fixed={}, seconds=0)
    assert (outcome.recipe, len(outcome.trials)) == (None, 1)
    assert "time budget ran out" in warnings(outcome)[-1]
    low, high = (
        checked("m", 0, outcome.model)
        .predictor(np.array([[999, -1, 0], [1001, 1, 0.0]]))
        .predictions
    )
    assert high - low == pytest.approx(6, rel=0.2)


def test_a_given_shape_is_a_plain_regressor_even_out_of_time(dataset, fitted, tmp_path):
    shape = {"hidden_features": 24, "hidden_layers": 2, "activation": "elu", "steps": 500}
    for seconds in (0, 600):
        outcome = fitted(dataset(plant(500)), fixed=shape, seconds=seconds)
        assert (len(outcome.trials) > 2) == bool(seconds)
    stored, (new, truth) = (
        read_model(add_version(tmp_path, "m", outcome.model)),
        as_rows(plant(500, 1)),
    )
    SensorRegressor(3, 24, 1, 2, "elu").load_state_dict(stored.network.regressor.state_dict())
    assert np.abs(checked("m", 0, stored).predictor(new).predictions - truth).mean() < 0.4


def test_it_says_when_the_model_loses(dataset, fitted):
    columns = plant(600)
    for first in (240, 360, 480):  # The plant turns round before each fold.
        columns["y"][first:] = 50 - 9 * (columns["y"][first:] - 50)
    assert "training mean" in warnings(fitted(dataset(columns), 100))[0]


def test_each_fold_is_fitted_to_earlier_rows_and_has_every_target(dataset, fitted):
    def spans(data):
        folds = make_folds(data, 0, shuffle=False, seed=0)
        return [(f.fitting.max(), f.validation.min(), f.validation.max()) for f in folds]

    columns = plant(500)
    assert spans(dataset(columns)) == [(199, 200, 299), (299, 300, 399), (399, 400, 499)]
    columns["lab"] = np.where(np.arange(500) % 20 == 0, columns["y"], np.nan)
    data = dataset(columns, ["y", "lab"])
    assert spans(data) == [(299, 300, 499)]
    for fold in make_folds(data, 0, shuffle=True, seed=0):
        assert sorted([*fold.fitting, *fold.validation]) == [*range(500)]
        assert fold.validation.min() < fold.fitting.max()
    accuracy = fitted(data, 200).accuracy
    assert accuracy.outputs["lab"].mae < accuracy.baselines["mean"]["lab"].mae


def test_what_is_left_out_and_why(dataset):
    count = np.arange(40)
    extra = {
        "when": [f"2024-01-01 00:{i:02}" for i in count],
        "record": count + 7,
        "unix": 1700000000 + 60 * count,
        "setpoint": [5] * 40,
        "state": ["Running"] * 40,
        "rare": np.where(count < 9, count / 3, np.nan),
    }
    assert dataset(plant(40) | extra).dropped == {
        "when": "a timestamp",
        "record": "a row counter",
        "unix": "a row counter",
        "setpoint": "constant",
        "state": "text",
        "rare": "missing in more than half of the rows",
    }
    named = dataset(plant(40) | extra, inputs=["record", "A"])
    assert [column.name for column in named.inputs] == ["record", "a"]


@pytest.mark.parametrize(
    ("change", "inputs", "words"),
    [
        ({"y": [1] * 30}, [], "'y' is constant"),
        ({"y": [1, 2] + ["NAN"] * 28}, [], "at least 20 rows"),
        ({"y": ["high"] * 30}, ["a"], "'y' holds no number"),
        ({"a": [1e300] + [1] * 29}, [], "too large for float32.*--missing 1e\\+300"),
        (
            {"a": [1] * 30, "b": [1] * 30, "twin": [1] * 30},
            [],
            "No column is left.*'a' is constant",
        ),
        ({}, ["twim"], "the nearest is 'twin'"),
        ({}, ["Y"], "'y' is named twice"),
    ],
)
def test_unusable_data_gets_its_cause(dataset, change, inputs, words):
    with pytest.raises(SensorserveError, match=words):
        dataset(plant(30) | change, inputs=inputs)


def test_a_model_with_one_input(dataset, fitted):
    accuracy = fitted(dataset(plant(100), inputs=["a"]), 50).accuracy
    assert accuracy.without["a"] == accuracy.baselines["mean"]


def test_the_conformal_rank():
    assert conformal_margin(np.array([*range(-19, 0), np.nan])) == 18
    assert conformal_margin(np.arange(1.0, 11)) == 10


def test_an_interrupted_write_leaves_nothing(tmp_path, monkeypatch):
    first = add_version(tmp_path, "m", model := small_model())

    def interrupt(_):
        raise KeyboardInterrupt

    before = first.read_bytes()
    monkeypatch.setattr(os, "fsync", interrupt)
    with pytest.raises(KeyboardInterrupt):
        add_version(tmp_path, "m", replace(model, network=small_model(seed=1).network))
    assert sorted((tmp_path / "m").iterdir()) == [first.with_name(".1.used"), first]
    assert first.read_bytes() == before


def test_the_hobo_file_trains_a_dew_point_model(fitted):
    table = read_table(need_data("loggers/U23-001_HOBOware.csv"), ReadOptions())
    data = make_dataset(combine([table]), ["DewPt"], [])
    accuracy = fitted(data, shuffle=True).accuracy
    assert data.outputs[0].unit == "°F"
    assert accuracy.outputs["DewPt"].mae < accuracy.baselines["linear"]["DewPt"].mae < 0.3


def test_a_slight_curve_on_a_steep_line_is_found(dataset, fitted):
    a, b, noise = np.random.default_rng(0).normal(size=(3, 2000))
    accuracy = fitted(dataset({"a": a, "b": b, "y": 100 * a + b * b + noise / 20}), 400).accuracy
    assert accuracy.outputs["y"].mae < accuracy.baselines["linear"]["y"].mae / 4
