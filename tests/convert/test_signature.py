"""Modules of several tensors, whole numbers and categories, through `save` and a .pt2 file."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pytest
import torch
from torch import nn

import sensorserve
from sensorserve import Category
from sensorserve.convert.from_module import Interface
from sensorserve.convert.from_pt2 import read_exported
from sensorserve.errors import InvalidError, SensorserveError
from sensorserve.inference import pipeline
from sensorserve.inference.loading.prepare import compile_and_check
from sensorserve.inference.request import InferenceRequest
from sensorserve.inference.result import BAD, GOOD, MISSING, UNCERTAIN, UNKNOWN_CATEGORY
from sensorserve.registry.open import open_model
from tests.support import typed
from tests.support.modules import Function


def saved(folder, module, example, **options):
    sensorserve.save(module, example, "m", folder, **options)
    return open_model(folder, "m", None)


@pytest.fixture(scope="module")
def pump(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pump")
    typed.save_pump(folder)
    return open_model(folder, "pump", None)


def test_the_card_has_each_tensors_columns(pump):
    card = pump.card
    assert [(c.name, c.type) for c in card.inputs + card.outputs] == [
        *[("flow", "number"), ("head", "number"), ("kind", "category"), ("starts", "integer")],
        *[("vibration", "number"), ("wear", "number"), ("state", "category"), ("next", "integer")],
    ]
    assert [t.name for t in card.input_tensors] == ["numbers", "kinds", "starts", "window"]
    assert [(t.name, t.shape) for t in card.output_tensors] == [
        *[("wear", [1]), ("state", []), ("next", [])]
    ]
    assert (card.window, card.latest_only, card.period) == (4, [0, 1, 2, 3], 60)


def test_windows_give_the_modules_answers(pump):
    windows = typed.pump_windows(50)
    result = pump.predictor.predict_windows(windows)
    np.testing.assert_allclose(
        result.predictions[:, 0], typed.pump_answers(windows)[:, 0], atol=1e-5
    )
    np.testing.assert_array_equal(result.predictions[:, 1:], typed.pump_answers(windows)[:, 1:])
    assert result.predictions[:, 2].min() > 2**24
    assert set(result.predictions[:, 1]) == {0, 1}
    assert not result.quality.any()


def test_an_input_of_the_latest_row_counts_only_there(pump):
    windows = typed.pump_windows(6)
    expected = pump.predictor.predict_windows(windows).predictions
    windows[0, :-1, :4] = np.nan
    windows[1, 1, 2] = -1
    windows[2, -1, 2] = -1
    windows[3, -1, 2] = np.nan
    windows[4, 0, 4] = -999
    result = pump.predictor.predict_windows(windows)
    assert result.quality.tolist() == [GOOD, GOOD, BAD, BAD, UNCERTAIN, GOOD]
    np.testing.assert_array_equal(result.predictions[[0, 1, 5]], expected[[0, 1, 5]])
    assert np.isnan(result.predictions[2:4]).all()
    assert result.input_flags[:, 2].tolist() == [0, 0, UNKNOWN_CATEGORY, MISSING, 0, 0]


def test_a_sentinel_is_no_categorys_index(tmp_path):
    module, example = Function(lambda x: x[:, :1] + 10 * x[:, 1:]), torch.ones(2, 2)
    inputs = ["a", Category("kind", ["fan", "mill"])]
    model = saved(tmp_path, module, example + torch.tensor([1, 0]), inputs=inputs, missing=[0])
    result = model.predictor(np.array([[5.0, 0], [0, 1], [5, 0.5], [5, 2]]))
    assert result.quality.tolist() == [GOOD, UNCERTAIN, BAD, BAD]
    assert result.predictions[:2, 0].tolist() == [5, 12]


def test_whole_numbers_stay_exact(tmp_path):
    model = saved(tmp_path, Function(lambda x: x.long() % 1000), torch.tensor([[7], [20240009]]))
    answer = pipeline.predict(model, InferenceRequest(np.array([[20240001.0], [20240003]])))
    assert answer.predictions.tolist() == [[1], [3]]
    for value in 1.5, 2.0**53:
        with pytest.raises(InvalidError, match="x1 holds whole numbers"):
            pipeline.predict(model, InferenceRequest(np.array([[1], [value]])))
        assert model.predictor(np.array([[1], [value]])).quality.tolist() == [GOOD, BAD]


def test_a_float_that_becomes_a_whole_number_is_never_rounded(tmp_path):
    module = Function(lambda x: torch.stack([x[:, 1].long() % 1000, x[:, 0]], 1))
    model = saved(tmp_path, module, torch.ones(2, 2))
    assert [column.type for column in model.card.outputs] == ["integer", "number"]
    answer = pipeline.predict(model, InferenceRequest(np.array([[20240000.0, 1003.7]])))
    assert answer.predictions.tolist() == [[3, 20240000]]
    with pytest.raises(InvalidError, match=r"x2 holds numbers .* float32 would round"):
        pipeline.predict(model, InferenceRequest(np.array([[1, 20240001.0]])))


def test_a_whole_output_that_float32_would_round_is_bad(tmp_path):
    model = saved(tmp_path, Function(lambda x: x.long() ** 2 + 1), torch.ones(2, 1))
    assert model.predictor(np.array([[3.0], [5000]])).quality.tolist() == [GOOD, BAD]


def test_a_horizon_has_a_column_for_each_step_and_target(tmp_path):
    module = Function(lambda x: x[:, -1:] * torch.tensor([[1.0], [2], [3]]))
    model = saved(tmp_path, module, torch.rand(2, 5, 2), outputs=["p", "q"])
    assert model.predictor.outputs == ["p+1", "q+1", "p+2", "q+2", "p+3", "q+3"]
    answer = model.predictor.predict_windows(np.tile([1.0, 10], (1, 5, 1)))
    assert answer.predictions.tolist() == [[1, 10, 2, 20, 3, 30]]


class Pair(NamedTuple):
    mean: torch.Tensor
    loss: torch.Tensor


@dataclass
class Forecast:
    level: torch.Tensor
    state: tuple


class Keywords(nn.Module):
    def forward(self, a, mask=None, b=None, gain=1):
        return Pair(gain * (a - b), a.mean())


class OneDict(nn.Module):
    def forward(self, batch):
        return Forecast(batch["a"] - batch["b"], (batch["a"].T, None))


class Masked(nn.Module):
    def forward(self, x, padding):
        return x.masked_fill(padding[..., None], 0).sum(1)


A, B = torch.rand(3, 1), torch.rand(3, 1)
FORMS = {
    "None and a constant": (Keywords(), (A, None, B, 2), (["a"], ["b"]), None, [6]),
    "keywords, named in another order": (
        Keywords(),
        {"a": A, "b": B},
        {"b": "b", "a": "a"},
        ["y"],
        [-3],
    ),
    "one dict, and a result left out": (
        OneDict(),
        {"a": A, "b": B},
        ["a", "b"],
        {"level": "y"},
        [3],
    ),
}


@pytest.mark.parametrize("form", FORMS)
def test_arguments_and_results_in_any_structure(tmp_path, form):
    module, example, inputs, outputs, expected = FORMS[form]
    model = saved(tmp_path, module, example, inputs=inputs, outputs=outputs)
    assert model.predictor(np.array([[5.0, 2]])).predictions.tolist() == [expected]


def test_a_mask_with_one_name_follows_the_window(tmp_path):
    example = torch.rand(2, 3, 1), torch.zeros(2, 3, dtype=torch.bool)
    model = saved(tmp_path, Masked(), example, inputs=(["x"], ["padding"]))
    answer = model.predictor.predict_windows(np.array([[[1.0, 1], [2, 0], [4, 0]]]))
    assert answer.predictions.tolist() == [[6]]


KINDS = Category("kind", ["fan", "mill", "pump"])
INDICES = torch.tensor([[0], [1]])
REFUSED = {
    "3 labels, but it fails for the index of the last, 'pump'": (
        nn.Sequential(nn.Embedding(2, 2), nn.Flatten()),
        INDICES,
        {"inputs": [KINDS]},
    ),
    "its example must hold their indices": (nn.Flatten(), INDICES + 2, {"inputs": [KINDS]}),
    "must be an index from 0 to 2": (nn.Linear(1, 1), A, {"outputs": [KINDS]}),
    "such as argmax gives": (nn.Linear(1, 3), A, {"outputs": [KINDS]}),
    "in the same structure": (Keywords(), {"a": A, "b": B}, {"inputs": {"c": ["c"]}}),
    "does not fit forward": (Masked(), (A, B, A), {}),
    "must have the same rows": (Masked(), (A, B[:2]), {}),
    r"A window is \[rows, window, inputs\]": (
        nn.Flatten(),
        torch.rand(2, 2, 5),
        {"inputs": ["a", "b"]},
    ),
    "give fill_missing=False": (nn.Flatten(), A / 0 * 0, {}),
    "`period` must be": (nn.Flatten(), A, {"period": "often"}),
    "`missing` must be": (nn.Flatten(), A, {"missing": "-999"}),
}


@pytest.mark.parametrize("words", REFUSED)
def test_a_description_that_does_not_fit_is_refused(tmp_path, words):
    module, example, options = REFUSED[words]
    with pytest.raises(SensorserveError, match=words):
        sensorserve.save(module, example, "m", tmp_path, **options)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("labels", ["ab", {"a", "b"}, ["a", "a"], [1, "1"], [], ["a", None], [""]])
def test_labels_must_be_ordered_and_different(labels):
    with pytest.raises((TypeError, ValueError), match="'kind'"):
        Category("kind", labels)


def test_a_pt2_of_several_tensors(tmp_path):
    *args, window = typed.pump_example()
    shapes = [{0: torch.export.Dim.DYNAMIC}] * 4
    program = torch.export.export(
        typed.pump(), tuple(args), {"window": window}, dynamic_shapes=shapes
    )
    torch.export.save(program, tmp_path / "pump.pt2")
    model = read_exported(tmp_path / "pump.pt2", Interface())
    assert [t.name for t in model.card.input_tensors] == ["numbers", "kinds", "starts", "window"]
    windows = typed.pump_windows(9)
    result = compile_and_check("pump", 1, model).predictor.predict_windows(windows)
    np.testing.assert_allclose(result.predictions, typed.pump_answers(windows), rtol=0, atol=1e-5)
