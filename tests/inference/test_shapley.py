import numpy as np
import pytest
from msgspec.structs import replace

from sensorserve.errors import InvalidError
from sensorserve.inference.predictor import Predictor
from sensorserve.inference.shapley import check_explainable, explain
from sensorserve.model.card import ModelCard, plain_columns


def explained(network, readings, baseline=None, window=1):
    card = ModelCard(inputs=plain_columns("x", readings.shape[1]), outputs=plain_columns("y", 1))
    predictor = Predictor(replace(card, window=window), lambda x: network(x)[:, None])
    result = predictor(readings)
    assert sum(explain(predictor, [(None, readings)], baseline, None, result, lambda: 300))
    return result


@pytest.mark.parametrize("inputs", [3, 10, 11, 40], ids="{} inputs".format)
def test_a_sum_gives_its_terms_and_a_product_is_shared(inputs):
    x, weights = np.random.default_rng(0).normal(size=(5, inputs)), np.arange(inputs, dtype="f")
    found = explained(lambda x: x @ weights + x[:, 0] * x[:, 1], x)
    expected = x * weights
    expected[:, :2] += x[:, :1] * x[:, 1:2] / 2
    np.testing.assert_allclose(found.contributions[:, 0], expected, atol=1e-4)


@pytest.mark.parametrize(("inputs", "window"), [(4, 1), (14, 1), (4, 3)])
def test_they_sum_to_the_difference_from_the_baseline(inputs, window):
    random = np.random.default_rng(0)
    x, baseline = random.normal(size=(6, inputs)), random.normal(size=(1, inputs))
    x[2, 1], x[5] = np.nan, np.nan

    def network(x):
        return np.tanh(x.reshape(len(x), -1).cumsum(axis=1)).sum(axis=1)

    found = explained(network, x, baseline, window)
    assert found.baseline == pytest.approx(network(np.tile(baseline, window)), abs=1e-5)
    np.testing.assert_allclose(
        found.contributions.sum(2), found.predictions - found.baseline, atol=1e-5
    )
    assert np.isnan(found.contributions[5]).all()


def test_too_much_work_is_refused():
    card = ModelCard(inputs=plain_columns("x", 9), outputs=plain_columns("y", 1))
    with pytest.raises(InvalidError, match="at most 4,340 rows"):
        check_explainable(Predictor(card, sum), 4341, None)
