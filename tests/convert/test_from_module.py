"""sensorserve.save, and what a reader of format 2 accepts."""

import json
from types import SimpleNamespace

import numpy as np
import pytest
import safetensors
import safetensors.torch
import torch
from torch import nn
from torch.nn import functional

import sensorserve
from sensorserve.errors import SensorserveError
from sensorserve.inference.loading.prepare import compile_and_check
from sensorserve.model import SensorRegressor
from sensorserve.model.format.allowed_ops import ATEN, is_allowed
from sensorserve.model.format.file import ModelFileError, read_model
from sensorserve.ops.plugins import REGISTERED, register
from sensorserve.registry.open import open_model
from tests.support import modules
from tests.support.modules import Function
from tests.support.needs import ROOT

FROZEN = ROOT / "tests/fixtures/model-format-2.safetensors"
FROZEN_ANSWER = [-0.3554209, -0.1840106]


def linear(function, inputs=3):
    return Function(function, nn.Linear(inputs, inputs))


def masked(x, a):
    y = a(x)
    y[:, 0] = torch.where(x[:, 1] > 0, y[:, 2], -torch.inf).clamp(min=-3)
    return functional.smooth_l1_loss(y, x, reduction="none")


PHASES = torch.polar(torch.ones(3), torch.arange(3.0))
SERVED = {
    "a SensorRegressor": (lambda: SensorRegressor(3, 8, 2, 2, "gelu"), (3,)),
    "a GRU and an LSTM, with one value a row": (modules.Recurrent, (5, 3)),
    "a window of one row": (lambda: linear(lambda x, a: a(x[:, 0])), (1, 3)),
    "a class number": (lambda: linear(lambda x, a: a(x).argmax(1)), (3,)),
    "writes in place, and an op that is broken down": (lambda: linear(masked), (3,)),
    "a spectrum": (lambda: linear(lambda x, a: a(torch.fft.rfft(x, dim=1).abs()[:, 1])), (6, 3)),
    "a column chosen for each row": (
        lambda: linear(lambda x, a: a(x)[torch.arange(x.shape[0]), x.argmax(1)]),
        (3,),
    ),
    "complex weights": (
        lambda: linear(lambda x, a: a((x * PHASES).imag @ PHASES.real.diag())),
        (3,),
    ),
    "a logarithm": (lambda: linear(lambda x, a: a((x + 3).log())), (3,)),
}


@pytest.mark.parametrize("name", SERVED)
def test_a_saved_module_gives_its_outputs(tmp_path, name):
    torch.manual_seed(0)
    module, row = SERVED[name][0](), SERVED[name][1]
    path = sensorserve.save(module, torch.zeros(1, *row), name="m", models=tmp_path)
    assert path == tmp_path / "m/1.safetensors"
    assert module.training
    x = torch.rand(9, *row) * 4 - 2
    windows = x.double().numpy().reshape(9, -1, row[-1])
    result = open_model(tmp_path, "m", None).predictor.predict_series(
        [(w[:-1], w[-1:]) for w in windows]
    )
    expected = module.eval()(x).detach().reshape(9, -1)
    np.testing.assert_allclose(result.predictions, expected, atol=1e-5)


class Counting(nn.Module):
    calls = 0

    def forward(self, x):
        type(self).calls += 1
        return x * type(self).calls


REFUSED = {
    "a mean over the rows": (linear(lambda x, a: a(x - x.mean(0))), "through aten.mean"),
    "a rare reading in any row": (
        linear(lambda x, a: a(x) * (x == 7).any()),
        "depend on each other, through aten.any",
    ),
    "a softmax over the rows": (linear(lambda x, a: a(x).softmax(0)), "through aten.softmax"),
    "a running maximum that seldom matters": (
        linear(lambda x, a: a(x) / x.cummax(0).values.clamp(min=100)),
        "through aten.cummax",
    ),
    "the last value, held for a zero": (
        linear(lambda x, a: a(torch.where(x == 0, x.roll(1, 0), x))),
        "through aten.roll",
    ),
    "a lookup in another row, for a rare reading": (
        linear(lambda x, a: a(x).where(x < 99, x[torch.arange(x.shape[0]) * 0])),
        "depend on each other",
    ),
    "complex numbers": (linear(lambda x, a: torch.fft.rfft(x)), "must return real numbers"),
    "batch statistics": (nn.BatchNorm1d(3, track_running_stats=False), "depend on each other"),
    "the number of rows": (linear(lambda x, a: a(x) / x.shape[0]), "depend on each other"),
    "dropout that stays on": (linear(lambda x, a: functional.dropout(a(x))), "which is random"),
    "hidden state": (Counting(), "keeps state"),
    "a result with its rows last": (linear(lambda x, a: (a(x), x.T)), "give None in its place"),
    "no tensor": (linear(lambda x, a: "cold"), r"must return \[\d+, outputs\]"),
    "float64": (nn.Linear(3, 1).double(), r"Convert both with \.float"),
    "an op outside the list": (
        linear(lambda x, a: a(x).lgamma()),
        "aten.lgamma.default, which is not",
    ),
    "NaN for its example": (linear(lambda x, a: (x - 9).log()), "NaN or infinity for its example"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_what_cannot_be_served_is_refused_and_nothing_is_written(tmp_path, name):
    module, words = REFUSED[name]
    with pytest.raises(SensorserveError, match=words):
        sensorserve.save(module, torch.linspace(-1, 1, 12).reshape(4, 3), "m", tmp_path)
    assert not list(tmp_path.iterdir())


def test_attention_across_the_batch_is_refused(tmp_path):
    layer = nn.MultiheadAttention(4, 2)  # Without batch_first, its sequence is the batch.
    module = Function(lambda x, attend: attend(x, x, x, need_weights=False)[0][:, -1], layer)
    with pytest.raises(SensorserveError, match="depend on each other"):
        sensorserve.save(module, torch.randn(3, 5, 4), "m", tmp_path)


def test_the_names_must_fit(tmp_path):
    with pytest.raises(SensorserveError, match="has 3 inputs, so it needs as many different names"):
        sensorserve.save(nn.Linear(3, 1), torch.ones(1, 3), "m", tmp_path, inputs=["a", "b", "a"])


def test_every_allowed_op_exists_and_only_computes():
    for name in ATEN:
        packet = getattr(torch.ops.aten, name)
        allowed = list(filter(is_allowed, (getattr(packet, each) for each in packet.overloads())))
        assert allowed, name
        assert not any(op._schema.is_mutable for op in allowed)


def test_the_frozen_file_of_format_2():
    stored = read_model(FROZEN)
    assert (stored.card.window, [c.name for c in stored.card.inputs]) == (4, ["flow", "heat"])
    predictor = compile_and_check("frozen", 1, stored).predictor
    found = predictor(np.array([[1.0, 2.0]]), np.array([[0.0, 1.0], [0.5, 1.0], [1.0, 1.5]]))
    np.testing.assert_allclose(found.predictions, [FROZEN_ANSWER], atol=1e-6)


def with_call(op, **args):
    return lambda calls, tensors: calls.append({"op": op, "args": args})


INPUT = {"value": 0}
TAMPERED = {
    "'aten.from_file.default', which is not among": with_call("aten.from_file.default"),
    "'os.system', which is not among": with_call("os.system", command="true"),
    "'aten.add.str', which is not among": with_call("aten.add.str", a="a", b="b"),
    "'aten.add.out', which is not among": with_call("aten.add.out"),
    "mul takes only sizes": with_call("mul", a="text", b=2**40),
    "gives over 33,554,432 values": with_call("aten.zeros.default", size=[2**20, 2**20]),
    "argument that is not valid": with_call("aten.relu.default", self={"value": 999}),
    "aten.relu fails for 2 rows": with_call("aten.relu.default", self=INPUT, **{"a=print(1)": 1}),
    "should give 2 float32 values": with_call("aten.relu.default", self=INPUT),
    "depend on each other": lambda calls, _: calls.append(
        {"op": "aten.cumsum.default", "args": {"self": {"value": len(calls)}, "dim": 0}}
    ),
    "sample.outputs should be": lambda _, tensors: tensors.pop("sample.outputs"),
    "differs from the original module": lambda _, tensors: tensors["constant.0"].mul_(1.1),
}


@pytest.mark.parametrize("words", TAMPERED)
def test_a_changed_file_is_refused(tmp_path, words):
    with safetensors.safe_open(FROZEN, "pt") as file:
        metadata = file.metadata()
    graph, tensors = (
        json.loads(metadata["sensorserve.graph"]),
        safetensors.torch.load(FROZEN.read_bytes()),
    )
    TAMPERED[words](graph["calls"], tensors)
    metadata["sensorserve.graph"] = json.dumps(graph)
    safetensors.torch.save_file(tensors, tmp_path / "changed", metadata)
    with pytest.raises((ModelFileError, SensorserveError), match=words):
        compile_and_check("changed", 1, read_model(tmp_path / "changed"))


def test_a_plug_ins_error_does_not_widen_its_own_tolerance(tmp_path, monkeypatch):
    @torch.library.custom_op("saving_test::twice", mutates_args=())
    def twice(x: torch.Tensor) -> torch.Tensor:
        return (2 * x).clamp(-20, 20)  # Right for the samples, and wrong for the model's readings.

    twice.register_fake(torch.empty_like)
    monkeypatch.setitem(REGISTERED, "twice", SimpleNamespace(package="tests", torch_ops=set()))
    module, example = Function(lambda x: twice(x)), torch.full((2, 3), 850.0)
    with pytest.raises(SensorserveError, match=r"saving_test\.twice\.default, which no plug-in"):
        sensorserve.save(module, example, "m", tmp_path)
    register("twice", twice, reference=lambda x: 2 * x, samples=lambda make: [(make(7, 5),)])
    with pytest.raises(SensorserveError, match="differs from its reference"):
        sensorserve.save(module, example, "m", tmp_path)


def test_a_made_up_sample_that_the_graph_rejects_is_left_out(tmp_path):
    def lookup(x, table):
        indices = x[:, 0].long()
        return table(indices.abs() if (indices < 0).any() else indices)

    module = Function(lookup, nn.Embedding(50, 2))
    sensorserve.save(module, torch.tensor([[0.0], [5]]), "m", tmp_path)
    result = open_model(tmp_path, "m", None).predictor(np.array([[3.0], [-3]]))
    assert result.quality.tolist() == [0, 2]
