import copy
import io

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune

from sensorserve.model import SensorRegressor
from sensorserve.model.regressor import linear_layers

FEATURES = [[0.2, 0.1, 0.7, 0.4], [0.9, 0, 0.5, 0.3], [0.4, 0.4, 0.2, 0.8]]
TARGETS = [[0.5, 0.1], [0.8, 0.2], [0.3, 0.6]]


def layer_by_layer(model, x):
    for i, layer in enumerate(linear_layers(model)):
        x = layer(model.activation(x) if i else x)
    return x


def test_default_children_and_parameters():
    model = SensorRegressor()
    assert [name for name, _ in model.named_children()] == ["input", "activation", "output"]
    assert {name: tuple(p.shape) for name, p in model.named_parameters()} == {
        "input.weight": (8, 4),
        "input.bias": (8,),
        "output.weight": (2, 8),
        "output.bias": (2,),
    }


def test_deeper_models_have_numbered_hidden_layers():
    names = [name for name in SensorRegressor(hidden_layers=3).state_dict() if "weight" in name]
    assert names == ["input.weight", "hidden.0.weight", "hidden.1.weight", "output.weight"]


def test_a_pinned_training_step(backend):
    torch.manual_seed(7)
    model = SensorRegressor().to(backend.device)
    features, targets = (torch.tensor(rows, device=backend.device) for rows in (FEATURES, TARGETS))
    nn.functional.mse_loss(model(features), targets).backward()
    norm = torch.cat([p.grad.flatten() for p in model.parameters()]).norm()
    assert norm.item() == pytest.approx(1.048025, abs=1e-6)
    before = model.output.weight.clone()
    torch.optim.SGD(model.parameters(), lr=0.05).step()
    assert not torch.equal(model.output.weight, before)


@pytest.mark.parametrize("activation", ["relu", "elu", "silu"])
def test_forward_is_the_fused_op(device, activation):
    model = SensorRegressor(3, 7, 2, 3, activation).to(device)
    x = torch.randn(5, 3, device=device)
    assert "fused_mlp" in type(model(x).grad_fn).__name__
    torch.testing.assert_close(model(x), layer_by_layer(model, x))


def test_hooks_on_children_fire(device):
    model, x, seen = SensorRegressor(hidden_layers=2).to(device), torch.ones(3, 4).to(device), []
    fused = model(x)
    with model.activation.register_forward_hook(lambda _, __, out: seen.append(out.shape)):
        torch.testing.assert_close(model(x), fused)
    with model.hidden[0].register_full_backward_hook(lambda *_: seen.append("backward")):
        model(x).sum().backward()
    assert seen == [(3, 8), (3, 8), "backward"]


@pytest.mark.parametrize(
    "change",
    [
        lambda model: setattr(model, "activation", nn.Softsign()),
        lambda model: setattr(model, "activation", nn.ELU(alpha=0.5)),
        lambda model: setattr(model, "output", nn.Linear(8, 2, bias=False)),
        lambda model: prune.l1_unstructured(model.input, "weight", 0.5),
        lambda model: parametrizations.weight_norm(model.output),
    ],
)
def test_a_changed_child_is_respected(change):
    model, x = SensorRegressor(), torch.randn(20, 4)
    change(model)
    assert torch.equal(model(x), layer_by_layer(model, x))


@pytest.mark.parametrize("child", ["input", "activation", "hidden.0", "output"])
def test_a_replaced_forward_runs(child):
    model, x = SensorRegressor(hidden_layers=2), torch.randn(20, 4)
    before, module = model(x), model.get_submodule(child)
    module.forward = lambda x, forward=module.forward: forward(x) + 1
    assert torch.equal(model(x), layer_by_layer(model, x))
    assert not torch.allclose(model(x), before)


@pytest.mark.filterwarnings(r"ignore:`torch\.jit\.\w+` is deprecated")
@pytest.mark.parametrize("hidden_layers", [1, 3])
@pytest.mark.parametrize(
    "trace",
    [
        lambda model: torch.jit.trace(model, torch.zeros(1, 4), check_trace=False),
        torch.jit.script,
        torch.fx.symbolic_trace,
    ],
    ids=["jit_trace", "jit_script", "symbolic_trace"],
)
def test_torchscript_and_fx_get_plain_layers(trace, hidden_layers):
    model, x = SensorRegressor(hidden_layers=hidden_layers, activation="silu"), torch.randn(5, 4)
    traced = trace(model)
    torch.testing.assert_close(traced(x), model(x))
    assert "fused_mlp" not in str(traced.graph)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("dynamo", [False, pytest.param(True, marks=pytest.mark.full)])
def test_onnx_export_takes_any_batch(dynamo):
    import onnxruntime  # Not at the top: a GPU host runs the other tests without it.

    model, x = SensorRegressor(hidden_layers=2, activation="silu").eval(), torch.randn(5, 4)
    if dynamo:
        program = torch.onnx.export(model, (x[:2],), dynamic_shapes=[{0: "rows"}], dynamo=True)
        exported = program.model_proto.SerializeToString()
    else:
        options = {"input_names": ["x"], "dynamic_axes": {"x": {0: "rows"}}, "dynamo": False}
        torch.onnx.export(model, (x[:2],), file := io.BytesIO(), **options)
        exported = file.getvalue()
    (found,) = onnxruntime.InferenceSession(exported).run(None, {"x": x.numpy()})
    torch.testing.assert_close(torch.from_numpy(found), model(x))


def test_plain_torch_compile_with_inductor(device):
    model = SensorRegressor(hidden_layers=2, activation="silu").to(device)
    twin = copy.deepcopy(model)
    compiled = torch.compile(twin, fullgraph=True)
    for rows in (5, 9):
        x = torch.randn(rows, 4, device=device)
        assert torch.equal(compiled(x), model(x))
        compiled(x).square().sum().backward()
        model(x).square().sum().backward()
    for a, b in zip(twin.parameters(), model.parameters(), strict=True):
        torch.testing.assert_close(a.grad, b.grad)


@pytest.mark.parametrize(
    "arguments", [{"hidden_layers": 0}, {"in_features": -1}, {"activation": "x"}]
)
def test_a_wrong_argument_is_named(arguments):
    with pytest.raises(ValueError, match=next(iter(arguments))):
        SensorRegressor(**arguments)
