"""A module that PyTorch exported to ONNX is imported as the same plan as its saved twin."""

from functools import cache

import numpy as np
import pytest
import torch
from torch import nn

from sensorserve.compiler.runtime.compiled import Compiled
from sensorserve.convert.from_module import Interface
from sensorserve.convert.module_graph import graph_of
from sensorserve.convert.onnx.from_onnx import read_onnx
from sensorserve.model.format.file import ModelFileError, read_card
from tests.support.commands import command
from tests.support.onnx_files import export, imported, predictions
from tests.support.sequence_models import MIXES, MODELS, Recurrent

# The newer exporter takes many seconds over a recurrent layer's window.
QUICK = {(name, False) for name in MODELS if name != "Wide LSTM"} | {("Encoder", True)}


@cache
def twin(name):
    """Returns the module, some windows, and the kinds of its own plan's steps."""
    make, shape = (MODELS | MIXES)[name]
    torch.manual_seed(0)
    module, x = make().eval(), 3 * torch.randn(37, *shape)
    return module, x, steps(Compiled(graph_of(module, x)))


def steps(compiled):
    assert compiled.ops == ["plan"]
    return sorted(step.kind for step in compiled.plan.plan.steps)


def compiled_import(path, module, x):
    compiled = Compiled(read_onnx(path, Interface()).network.graph)
    for rows in (1, len(x)):
        torch.testing.assert_close(compiled(x[:rows]), module(x[:rows]), rtol=0, atol=1e-4)
    return compiled


@pytest.mark.parametrize(
    ("name", "dynamo"),
    [
        pytest.param(name, dynamo, marks=[pytest.mark.full] * ((name, dynamo) not in QUICK))
        for name in MODELS
        for dynamo in (False, True)
    ],
)
def test_it_is_its_twins_plan(tmp_path, name, dynamo):
    module, x, wanted = twin(name)
    path = export(module, x[:2], tmp_path / "m.onnx", dynamo=dynamo)
    assert steps(compiled_import(path, module, x)) == wanted


def test_a_batch_fixed_at_one_in_an_old_opset_is_that_plan_too(tmp_path):
    """Opset 14 has neither a layer norm nor GELU."""
    module, x, wanted = twin("Encoder")
    path = export(module, x[:1], tmp_path / "m.onnx", open_rows=False, opset_version=14)
    found = steps(compiled_import(path, module, x))
    assert set(wanted) <= set(found)


@pytest.mark.full
@pytest.mark.parametrize("name", MIXES)
def test_other_models_are_one_plan(tmp_path, name):
    module, x, _ = twin(name)
    assert steps(compiled_import(export(module, x[:2], tmp_path / "m.onnx"), module, x))


def test_the_newer_exporters_recurrent_layer(tmp_path):
    module, x = Recurrent(nn.GRU, 3, 5, 1).eval(), torch.randn(9, 3, 3)
    path = export(module, x[:2], tmp_path / "m.onnx", dynamo=True)
    assert steps(compiled_import(path, module, x))


def test_an_open_window_takes_the_flags(tmp_path):
    module, x = Recurrent(nn.LSTM, 2, 4, 1).eval(), torch.randn(9, 6, 2)
    path = export(module, x[:1], tmp_path / "m.onnx", dynamic_axes={"x": {0: "rows", 1: "time"}})
    start = f"import {path} --name m --models {tmp_path}"
    with pytest.raises(ModelFileError, match=r"\[rows, time, 2\].*--window"):
        command(start)
    known = module(x).detach().numpy() * [10, 1]
    np.savez(tmp_path / "io.npz", inputs=x.numpy() * [40, 8] + [850, 1013], outputs=known)
    command(
        f"{start} --window 6 --period 1m --input T --input P --output NOX --output CO --input-mean "
        f"850,1013 --input-scale 40,8 --output-scale 10,1 --verify {tmp_path}/io.npz"
    )
    card = read_card(tmp_path / "m/1.safetensors")
    assert (card.window, card.period, card.outputs[0].name) == (6, 60, "NOX")
    assert [column.typical for column in card.inputs] == [850, 1013]


class Masked(nn.Module):
    def __init__(self):
        super().__init__()
        self.kinds, self.last = nn.Embedding(5, 4), nn.Linear(4, 2)
        self.attention = nn.MultiheadAttention(4, 2, batch_first=True)

    def forward(self, window, padded, kind):
        x = window + self.kinds(kind)[:, None]
        y = self.last(self.attention(x, x, x, padded, need_weights=False)[0][:, -1])
        return y, y.argmax(1)


def test_several_inputs_of_several_types(tmp_path):
    torch.manual_seed(0)
    module, window, kind = Masked().eval(), torch.randn(9, 3, 4), torch.arange(9) % 5
    padded = (torch.rand(9, 3) < 0.5) & torch.tensor([True, True, False])
    names = {"input_names": ["window", "padded", "kind"], "output_names": ["y", "best"]}
    path = export(
        module, (window[:1], padded[:1], kind[:1]), tmp_path / "m.onnx", open_rows=False, **names
    )
    predictor = imported(path)
    assert [c.name for c in predictor.card.inputs[3:]] == ["window_4", "padded", "kind"]
    assert [c.type for c in predictor.card.outputs] == ["number", "number", "integer"]
    x = torch.cat([window, padded[..., None], kind[:, None, None].expand(9, 3, 1)], 2)
    x[-1, -1, -1] = 5
    y, best = module(window, padded, kind)
    wanted = torch.cat([y, best[:, None]], 1).detach().index_fill(0, torch.tensor(8), torch.nan)
    np.testing.assert_allclose(predictions(predictor, x), wanted, atol=1e-5)


class Stateful(nn.Module):
    """Takes [time, rows, inputs] and [layers, rows, size], as PyTorch's layers do by default."""

    def __init__(self):
        super().__init__()
        self.layers = nn.GRU(2, 3, 2)

    def forward(self, x, state):
        y, state = self.layers(x, state)
        return y[-1], state


@pytest.mark.parametrize("axes", [{}, {"x": {0: "time"}}, {"x": {1: "rows"}, "h": {1: "rows"}}])
def test_time_may_be_first_and_a_state_is_columns(tmp_path, axes):
    module, x, state = Stateful().eval(), torch.randn(5, 9, 2), torch.randn(2, 9, 3)
    options = {"input_names": ["x", "h"], "dynamic_axes": axes, "open_rows": False}
    path = export(module, (x[:, :1], state[:, :1]), tmp_path / "m.onnx", **options)
    with pytest.raises(ModelFileError, match="--window"):
        imported(path)
    with torch.no_grad():
        y, last = module(x, state)
    rows = torch.cat([x, state.transpose(0, 1).flatten(1).expand(5, 9, 6)], 2).transpose(0, 1)
    wanted = torch.cat([y, last.transpose(0, 1).flatten(1)], 1)
    np.testing.assert_allclose(predictions(imported(path, window=5), rows), wanted, atol=1e-5)


def test_time_may_be_last(tmp_path):
    module, x = nn.Sequential(nn.Conv1d(2, 3, 4), nn.Flatten()).eval(), torch.randn(9, 2, 5)
    path = export(module, x[:1], tmp_path / "m.onnx")
    with pytest.raises(ModelFileError, match=r"time is last.*--window"):
        read_onnx(path, Interface(inputs=["T", "P"]))
    found = predictions(imported(path, window=5), x.transpose(1, 2))
    np.testing.assert_allclose(found, module(x).detach(), atol=1e-5)
