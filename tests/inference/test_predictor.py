import numpy as np
import pytest

from sensorserve.inference.predictor import Predictor
from sensorserve.inference.result import FLAG_CODES, QUALITIES
from sensorserve.model.card import Column, ModelCard
from tests.support.models import small_model

NAN = np.nan


def qualities(result):
    return [QUALITIES[code] for code in result.quality]


def summing(card):
    return Predictor(card, lambda x: x.sum(axis=1, keepdims=True))


@pytest.mark.parametrize(
    ("row", "prediction", "quality", "codes"),
    [
        ([12, 14], 115, "good", {}),
        ([0, 20], 100, "good", {}),
        ([NAN, 14], 110, "uncertain", {"a": "missing"}),
        ([22, NAN], 130, "uncertain", {"a": "out_of_range", "b": "missing"}),
        ([NAN, NAN], NAN, "bad", {"a": "missing", "b": "missing"}),
        ([1e39, 10], NAN, "bad", {"a": "out_of_range"}),
        ([10, -1.7e308], NAN, "bad", {"b": "out_of_range"}),
    ],
)
def test_quality_and_flags(row, prediction, quality, codes):
    answers = summing(small_model().card)(np.array([[10.0, 10.0], row]))
    np.testing.assert_array_equal(answers.predictions, [[100], [prediction]])
    assert qualities(answers) == ["good", quality]
    flags = np.zeros((2, 2)) if answers.input_flags is None else answers.input_flags
    found = {(row, "ab"[i]): FLAG_CODES[code] for (row, i), code in np.ndenumerate(flags) if code}
    assert found == {(1, name): code for name, code in codes.items()}


@pytest.mark.parametrize("value", [NAN, np.inf, 3e38])
def test_an_answer_that_float32_cannot_hold_is_bad(value):
    predictor = Predictor(small_model().card, lambda _: np.array([[value], [0]], np.float32))
    answers = predictor(np.full((2, 2), 10.0))
    np.testing.assert_array_equal(answers.predictions, [[NAN], [100]])
    assert qualities(answers) == ["bad", "good"]


def test_a_small_change_on_a_large_reading_is_kept():
    inputs = [Column(name="p", mean=101325000.0, scale=0.25)]
    card = ModelCard(inputs=inputs, outputs=[Column(name="y", mean=0, scale=1)])
    answers = summing(card)(np.array([[101325000.5]]))
    assert (answers.predictions.item(), qualities(answers)) == (2, ["good"])
