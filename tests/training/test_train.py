import os
from dataclasses import replace

import numpy as np
import pytest
import torch

from sensorserve.errors import SensorserveError
from sensorserve.model import SensorRegressor
from sensorserve.model.predictor import Predictor
from sensorserve.model.repository import add_version
from sensorserve.tables.combine import combine
from sensorserve.tables.options import ReadOptions
from sensorserve.tables.read import read_table
from sensorserve.training.dataset import make_dataset, split
from sensorserve.training.evaluate import LabelledRows, evaluate_model
from sensorserve.training.graft import graft
from sensorserve.training.measure import conformal_margin
from sensorserve.training.scaled import Linear
from sensorserve.training.search import Plan
from sensorserve.training.train import train
from sensorserve.training.verdict import warnings
from tests.support.models import small_model
from tests.support.needs import need_data

SMALL = {"hidden_features": 24, "hidden_layers": 2, "activation": "silu"}
ONE_CHOICE = SMALL | {"noise": 0, "weight_decay": 0.01, "steps": 600}


@pytest.fixture(autouse=True)
def one_thread(device):
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


@pytest.fixture
def dataset(tmp_path):
    def dataset(columns, targets=("y",), inputs=()):
        rows = zip(*columns.values(), strict=True)
        lines = [",".join(columns), *(",".join(map(str, row)) for row in rows)]
        (tmp_path / "data.csv").write_text("\n".join(lines))
        table = read_table(tmp_path / "data.csv", ReadOptions())
        return make_dataset(combine([table]), targets, inputs)

    return dataset


def plant(rows, seed=0):
    """`twin` is a second sensor for `a`; `b` has none."""
    random = np.random.default_rng(seed)
    a, b, twin, noise = random.normal(size=(4, rows))
    return {"a": 1000 + a, "twin": a + twin / 20, "b": b, "y": 50 + 3 * a + b * b + noise / 3}


def fitted(data, device="cpu", **plan):
    return train(
        data, Plan(**{"fixed": ONE_CHOICE, "seconds": 600, "device": device} | plan), "", []
    )


def test_intervals_cover_new_rows_even_with_a_reading_missing(dataset, device):
    outcome = fitted(dataset(plant(4000)), device)
    network, card = outcome.model.network, outcome.model.card
    predictor = Predictor(card, lambda x: network(torch.from_numpy(x)).numpy())
    new = np.column_stack(list(plant(4000, seed=1).values()))
    errors = {}
    for lost in (None, 0, 2):
        readings = np.where(np.arange(3) == lost, np.nan, new[:, :3])
        score = evaluate_model(
            predictor, LabelledRows(readings, new[:, 3:], [slice(None)])
        ).outputs["y"]
        assert 0.87 <= score.coverage <= 0.93
        errors[lost] = score.mae
    assert errors[None] < 0.35 < card.accuracy.baselines["linear"]["y"].mae / 2
    assert errors[0] < 1.3 * errors[None]  # The mean in its place would cost eight times as much.
    assert card.accuracy.without["b"]["y"].mae == pytest.approx(errors[2], rel=0.15)
    assert warnings(outcome) == []


def test_a_seed_reproduces_the_model_on_any_number_of_cores(dataset, monkeypatch):
    data, fixed = dataset(plant(200)), {"steps": 10}
    first, other = (fitted(data, fixed=fixed, seed=seed) for seed in (1, 2))
    monkeypatch.setattr("sensorserve.host.available_cpus", lambda: 1)
    again = fitted(data, fixed=fixed, seed=1)
    assert len(first.trials) > 10
    assert first.trials == again.trials != other.trials
    assert first.model.card == again.model.card
    assert first.model.network.output.weight.equal(again.model.network.output.weight)


def test_the_search_regularises_when_there_is_only_noise_to_learn(dataset):
    noise = np.random.default_rng(0).normal(size=(9, 80))
    data = dataset(dict(zip("abcdefghy", noise, strict=True)))
    outcome = fitted(data, fixed=SMALL | {"steps": 150})
    assert outcome.recipe.noise >= 0.4 or outcome.recipe.weight_decay >= 3


def test_the_clock_stops_the_search_but_not_the_first_fit(dataset):
    outcome = fitted(dataset(plant(200)), fixed={"steps": 100}, seconds=0)
    assert len(outcome.trials) == 1
    assert "time budget ran out" in warnings(outcome)[-1]


def test_it_says_when_the_network_loses(dataset):
    columns = plant(600)
    columns["y"][480:] = 100 - columns["y"][480:]  # The plant turns round.
    outcome = fitted(dataset(columns), fixed=ONE_CHOICE | {"steps": 100})
    assert "For y the network loses to the training mean" in warnings(outcome)[0]


def test_validation_takes_the_latest_rows_of_every_target(dataset):
    columns = plant(500)
    columns["lab"] = np.where(np.arange(500) % 20 == 0, columns["y"], np.nan)
    data = dataset(columns, ["y", "lab"])
    earlier, latest = split(data, shuffle=False, seed=0)
    assert (earlier.tolist(), latest.tolist()) == ([*range(300)], [*range(300, 500)])
    earlier, chosen = split(data, shuffle=True, seed=0)
    assert sorted([*earlier, *chosen]) == [*range(500)]
    assert chosen.min() < earlier.max()
    accuracy = fitted(data, fixed=ONE_CHOICE | {"steps": 200}).accuracy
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


def test_a_model_with_one_input(dataset):
    accuracy = fitted(dataset(plant(100), inputs=["a"]), fixed=ONE_CHOICE | {"steps": 50}).accuracy
    assert accuracy.without["a"] == accuracy.baselines["mean"]


def test_the_conformal_rank():
    assert conformal_margin(np.array([*range(-19, 0), np.nan])) == 18
    assert conformal_margin(np.arange(1.0, 11)) == 10


@pytest.mark.parametrize(("activation", "depth"), [("relu", 1), ("silu", 3)])
def test_a_graft_is_the_sum(activation, depth):
    torch.manual_seed(0)
    network = SensorRegressor(5, 7, 2, depth, activation).requires_grad_(False)
    linear, x = Linear(torch.randn(2, 5).numpy(), torch.randn(2).numpy()), torch.randn(50, 5)
    expected = network(x) + torch.from_numpy(linear(x.numpy()))
    torch.testing.assert_close(graft(network, linear, activation)(x), expected)


def test_an_interrupted_write_leaves_nothing(tmp_path, monkeypatch):
    first = add_version(tmp_path, "m", model := small_model())

    def interrupt(_):
        raise KeyboardInterrupt

    before = first.read_bytes()
    monkeypatch.setattr(os, "fsync", interrupt)
    with pytest.raises(KeyboardInterrupt):
        add_version(tmp_path, "m", replace(model, network=small_model(seed=1).network))
    assert list((tmp_path / "m").iterdir()) == [first]
    assert first.read_bytes() == before


def test_the_hobo_file_trains_a_dew_point_model():
    table = read_table(need_data("loggers/U23-001_HOBOware.csv"), ReadOptions())
    data = make_dataset(combine([table]), ["DewPt"], [])
    accuracy = fitted(data, shuffle=True).accuracy
    assert data.outputs[0].unit == "°F"
    assert accuracy.outputs["DewPt"].mae < accuracy.baselines["linear"]["DewPt"].mae < 0.3
