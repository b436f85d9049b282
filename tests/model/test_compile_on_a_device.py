"""What compiling must do for a GPU. Without one, torch's lazy device stands in for it."""

import importlib
import warnings

import pytest
import torch
from torch import nn

from sensorserve.compiler.frontend.export import export, from_exported
from sensorserve.compiler.runtime.compiled import Compiled
from sensorserve.model import compile_for_inference
from tests.support.forked import script
from tests.support.modules import Function
from tests.support.ops import assert_close
from tests.support.server import run

PRELUDE = """
import torch
from sensorserve.model import compile_for_inference

if DEVICE == "lazy":
    import torch._lazy.ts_backend
    torch._lazy.ts_backend.init()
"""
MOVED = """
from sensorserve.compiler.runtime.compiled import Compiled
from sensorserve.model import SensorRegressor
from sensorserve.model.compile import trace_regressor

ops = Compiled(trace_regressor(SensorRegressor()).to(DEVICE)).ops
assert ops == ["row_program"], ops
"""
PROBED = """
seen = []

class Lookup(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.shift = torch.nn.Embedding(3, 2), torch.zeros(1, device=DEVICE)

    def forward(self, x):
        if not torch.compiler.is_compiling():
            seen.append((x.device.type, x.max().item()))
        return self.table((x + self.shift).round().long()[:, 0])

module, x = Lookup().to(DEVICE), torch.tensor([[0.0], [2]], device=DEVICE)
compiled = compile_for_inference(module, x)
assert {device for device, _ in seen} == {"cpu"}, seen
assert max(index for _, index in seen) > 2.5, "no probe went past the table's end"
assert compiled(x).device == x.device
assert torch.equal(compiled(x).cpu(), module(x).cpu())
"""


def run_apart(code, device):
    run(*script(f"DEVICE = {device if device == 'cuda' else 'lazy'!r}{PRELUDE}{code}"))


def test_probes_run_on_the_cpu(device):
    run_apart(PROBED, device)


def test_a_graph_that_is_moved_to_a_device_with_no_index_is_still_fused(device):
    """The service names "cuda", and that is not equal to its tensors' "cuda:0"."""
    run_apart(MOVED, device)


@pytest.mark.gpu
def test_a_module_that_runs_only_on_the_gpu_is_probed_with_its_example_alone():
    module = Function(lambda x, table: table(x.cuda().round().long()), nn.Embedding(3, 2)).cuda()
    x = torch.tensor([[0.0], [2]]).cuda()
    assert torch.equal(compile_for_inference(module, x)(x), module(x))


KINDS = "aten.gru", "aten.lstm", "aten.rnn"
LAYERS = {
    "two-way GRU": lambda: nn.GRU(4, 5, 2, batch_first=True, bidirectional=True),
    "projected LSTM": lambda: nn.LSTM(4, 5, 2, batch_first=True, proj_size=3),
    "RNN with no bias": lambda: nn.RNN(4, 5, 1, "relu", bias=False, batch_first=True),
}


@pytest.mark.filterwarnings("ignore:LSTM with projections is not supported with oneDNN")
@pytest.mark.parametrize("name", LAYERS)
@torch.no_grad()
def test_cudnn_gets_a_recurrent_layers_weights_in_one_piece(device, monkeypatch, name):
    """On a GPU, cuDNN's warning would fail this. Elsewhere, it sees what torch is to lay out."""
    layer, x = LAYERS[name](), torch.randn(3, 6, 4)
    module = Function(lambda x, layer: layer(x)[0], layer)
    graph = from_exported(export(module, x).program)[0]
    if device == "cuda":
        found = Compiled(graph.to(device), sequence_layers=False)(x.cuda())
        assert_close(found, module.double()(x.double()), 1e-5)
    flattened = []
    monkeypatch.setattr(nn.RNNBase, "flatten_parameters", lambda layer: flattened.append(layer))
    compiled = Compiled(graph.to("meta"), sequence_layers=False)
    (weights,) = (call.args[2] for call in compiled.graph.calls if call.name.startswith(KINDS))
    assert (flattened[-1].mode, flattened[-1].proj_size) == (layer.mode, layer.proj_size)
    assert [w.shape for w in weights] == [w.shape for w in layer.parameters()]
    for weight, flat in zip(weights, flattened[-1].parameters(), strict=True):
        assert weight.untyped_storage()._cdata == flat.untyped_storage()._cdata


def test_inductors_advice_to_use_tf32_fails_no_test(monkeypatch):
    advise = importlib.import_module("torch._inductor.compile_fx")._warn_tf32_disabled.__wrapped__
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: (9, 0))
    with pytest.warns(UserWarning, match="TensorFloat32"):
        advise()
    with warnings.catch_warnings(record=True) as shown:  # With the suite's own filters.
        advise()
    assert not shown
