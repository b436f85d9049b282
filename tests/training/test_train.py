"""Whole training runs."""

import pytest

from sensorserve.reports.training import find_warnings
from sensorserve.tables.reshape.concat import combine
from sensorserve.training.data.dataset import make_dataset
from tests.support.needs import need_data
from tests.tables.helpers import read_file
from tests.training.plants import plant


def test_it_says_when_the_model_loses(dataset, fitted):
    columns = plant(600)
    for first in (240, 360, 480):  # The plant turns round before each fold.
        columns["y"][first:] = 50 - 9 * (columns["y"][first:] - 50)
    assert "training mean" in find_warnings(fitted(dataset(columns), 100))[0]


def test_a_model_with_one_input(dataset, fitted):
    accuracy = fitted(dataset(plant(100), inputs=["a"]), 50).accuracy
    assert accuracy.without["a"] == accuracy.baselines["mean"]


@pytest.mark.full
def test_the_hobo_file_trains_a_dew_point_model(fitted):
    table = read_file(need_data("loggers/U23-001_HOBOware.csv"))
    data = make_dataset(combine([table]), ["DewPt"], [])
    accuracy = fitted(data, shuffle=True).accuracy
    assert data.outputs[0].unit == "°F"
    assert accuracy.outputs["DewPt"].mae < accuracy.baselines["linear"]["DewPt"].mae < 0.3
