"""The choice of columns and rows."""

import re

import numpy as np
import pytest

from sensorserve.errors import SensorserveError
from tests.training.plants import plant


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
        "unix": "a timestamp",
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
    ids=["constant", "few-rows", "text", "overflow", "no-input", "misspelt", "named-twice"],
)
def test_unusable_data_gets_its_cause(dataset, change, inputs, words):
    with pytest.raises(SensorserveError) as refusal:
        dataset(plant(30) | change, inputs=inputs)
    assert re.search(words, f"{refusal.value} {refusal.value.hint}")
