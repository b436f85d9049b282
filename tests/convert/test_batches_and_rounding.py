"""Modules whose own results vary with the batch, with rounding, or at random."""

import random

import numpy as np
import pytest
import torch
from torch import nn

import sensorserve
from sensorserve.errors import SensorserveError
from tests.support.modules import Function

CENTRE = torch.tensor([1013.0, 850, 101325])


def served(folder, module, example):
    sensorserve.save(module, example, "m", folder)
    return sensorserve.load("m", folder).predict


def test_squeeze_keeps_a_single_row(tmp_path):
    module, x = Function(lambda x, a: a(x).squeeze().softmax(-1), nn.Linear(3, 2)), torch.rand(5, 3)
    predict = served(tmp_path, module, x)
    for rows in 1, 5:
        np.testing.assert_allclose(predict(x[:rows]), module(x).detach()[:rows], atol=1e-6)


def test_distances_are_exact_in_any_batch(tmp_path):
    torch.manual_seed(0)
    points, x = CENTRE / 100 + torch.randn(10, 3), CENTRE / 100 + torch.randn(40, 3)
    table = nn.Embedding.from_pretrained(points)
    predict = served(tmp_path, Function(lambda x, a: torch.cdist(x, a.weight).amin(1), table), x)
    exact = torch.cdist(x.double(), points.double()).amin(1, keepdim=True)
    for rows in 25, 40:
        np.testing.assert_allclose(predict(x[:rows]), exact[:rows], atol=1e-5)


@pytest.mark.parametrize("norm_first", [True, False])
def test_a_modules_own_rounding_is_not_held_against_it(tmp_path, norm_first):
    torch.manual_seed(0)
    x, layers = CENTRE + 2 * torch.randn(200, 3), [nn.Linear(3, 3), nn.BatchNorm1d(3, momentum=1)]
    module = nn.Sequential(*layers[:: -1 if norm_first else 1], nn.ReLU(), nn.Linear(3, 1))
    module(x)
    predict, own = served(tmp_path, module, x), module.eval()(x).detach()
    exact = module.double()(x.double()).detach()
    np.testing.assert_allclose(predict(x), exact, atol=2 * (own - exact).abs().max())


def test_a_random_branch_is_refused_unless_it_is_never_taken(tmp_path):
    def sometimes(chance):
        return Function(lambda x: x * 0 if random.random() < chance else x + 1)

    random.seed(0)
    with pytest.raises(SensorserveError, match=r"is random \(at .*test_batches_and_rounding"):
        served(tmp_path, sometimes(0.02), torch.ones(2, 1))
    assert served(tmp_path, sometimes(0), torch.ones(2, 1))([[2]]).tolist() == [[3]]


def packed(x, layer):
    lengths = x[:, 0, 0].long()
    return layer(nn.utils.rnn.pack_padded_sequence(x, lengths, True, enforce_sorted=False))[1][-1]


@pytest.mark.parametrize(
    ("forward", "words"),
    [(packed, "Give the layer the padded"), (lambda x, a: a(x)[0][:, -1], "without batch_first")],
    ids=["packed", "time first"],
)
def test_a_recurrent_layers_refusal_says_what_to_change(tmp_path, forward, words):
    with pytest.raises(SensorserveError, match=words):
        served(tmp_path, Function(forward, nn.GRU(2, 2)), torch.ones(2, 3, 2))
