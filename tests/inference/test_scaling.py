"""The extension's range checks, scaling and quality, against NumPy's."""

import numpy as np
import pytest

from sensorserve import extension
from sensorserve.inference.loading.verify import WrongAnswerError, verify_scaling
from sensorserve.inference.predictor import Predictor
from sensorserve.inference.scaling import NativeScaling, Scaling
from sensorserve.model.card import Column, ModelCard
from tests.support.models import small_model

ODD = [np.nan, np.inf, -np.inf, 1e39, -1.7e308, 0, -999.9, float(np.float32(-999.9)), 5e-324]


def random_card(generator):
    def column(i):
        mean, scale = generator.normal() * 10.0 ** generator.integers(9), 10 ** generator.normal()
        low, high = (generator.choice([None, mean + side * scale]) for side in (-1, 1))
        return Column(name=str(i), mean=mean, scale=scale, min=low, max=high)

    inputs = [column(i) for i in range(generator.integers(1, 12))]
    root = generator.normal(size=(len(inputs), 30))
    return ModelCard(
        inputs=inputs,
        outputs=[column(i) for i in range(generator.integers(1, 4))],
        missing_values=[-999.9, 0][: generator.integers(3)],
        precision=(root @ root.T).tolist() if generator.random() < 0.5 else None,
    )


def bits(result):
    arrays = result.predictions, result.quality, result.input_flags
    return [None if each is None else each.tobytes() for each in arrays]


@pytest.mark.parametrize("seed", range(40), ids="seed {}".format)
def test_both_give_the_same_bits(device, seed):
    generator = np.random.default_rng(seed)
    card = random_card(generator)
    plain, native = Scaling(card), NativeScaling(card, extension.load(device).path)
    readings = plain.inputs[0] + plain.inputs[1] * generator.normal(size=(60, len(card.inputs)))
    odd = generator.random(readings.shape) < seed % 4 / 10
    readings[odd] = generator.choice(ODD, odd.sum())
    weights = generator.normal(size=(len(card.inputs), len(card.outputs))).astype(np.float32)

    def run(x):
        y = x @ weights
        y[::7, 0], y[::11, -1] = 3e38, np.nan
        return y

    readings = np.asfortranarray(readings) if seed % 2 else readings
    assert bits(Predictor(card, run, native)(readings)) == bits(Predictor(card, run)(readings))
    verify_scaling(native, plain)


def test_the_start_up_check_notices_a_bound_that_is_one_bit_off(device):
    card = small_model().card
    plain = Scaling(card)
    plain.inputs[3, 1] = np.nextafter(plain.inputs[3, 1], np.inf)
    with pytest.raises(WrongAnswerError, match="range checks"):
        verify_scaling(NativeScaling(card, extension.load(device).path), plain)
