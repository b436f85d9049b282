"""Compiled modules give their modules' results, in as few calls as they should."""

import pickle
import random
import threading

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils import prune

from sensorserve import ops
from sensorserve.compiler.frontend.export import TraceError
from sensorserve.model import SensorRegressor, compile_for_inference
from sensorserve.ops.plan.steps import StepKind
from tests.support import modules
from tests.support.modules import Function
from tests.support.ops import Calls, assert_close, same_bits


def compiled(make, *row, device="cpu"):
    """The compiled module, once it has matched float64 at several batch sizes."""
    torch.manual_seed(0)
    module = modules.as_if_trained(make()).to(device)
    run = compile_for_inference(module, torch.randn(1, *row, device=device))
    module.double()
    for rows in (1, 2, 5, 53):
        x = 2 * torch.randn(rows, *row, device=device)
        assert_close(run(x), module(x.double()), 1e-5)
    return run


def on_our_ops(x, a, b):
    h = ops.layer_norm(ops.linear_act(x, a.weight, a.bias, "gelu"), eps=0.1)
    h = ops.add(ops.elu(h, 0.3), ops.tanh(ops.sigmoid(ops.gelu(h, "tanh"))))
    return ops.softmax(ops.fused_mlp(h, [b.weight], [b.bias], "relu"))


def arithmetic(x, a, b):
    left, right = a(x[:, 1:]).split([3, 4], 1)
    joined = torch.cat([2 - left, -right / 3, x[:, :1] * left, x[:, -1].unsqueeze(1)], 1)
    return torch.sub(b(joined).clamp(max=0.2), joined.sum(1, keepdim=True), alpha=0.5)


ONE_PROGRAM = {
    "residual": (modules.Residual, 16),
    "gated": (modules.Gated, 16),
    "classifier": (modules.classifier, 6),
    "ensemble": (modules.Ensemble, 5),
    "ensemble, stacked last": (lambda: modules.Ensemble(3, 17, 2, dim=-1), 3),
    "our ops": (lambda: Function(on_our_ops, nn.Linear(4, 9), nn.Linear(9, 3)), 4),
    "arithmetic": (lambda: Function(arithmetic, nn.Linear(4, 7), nn.Linear(11, 2)), 5),
    "other activations": (
        lambda: nn.Sequential(
            nn.Linear(3, 8), nn.PReLU(8), nn.GLU(), nn.Hardtanh(-0.1, 0.2), nn.ReLU6(), nn.ELU()
        ),
        3,
    ),
}


@pytest.mark.parametrize("name", ONE_PROGRAM)
def test_a_row_wise_module_is_one_program_with_the_same_bits_in_any_batch(name, device):
    make, inputs = ONE_PROGRAM[name]
    run, x = compiled(make, inputs, device=device), torch.randn(131, inputs, device=device)
    with Calls() as calls:
        whole = run(x)
    assert [str(op) for op, _ in calls.seen] == ["sensorserve.plan.default"]
    assert run.ops == ["row_program"]
    for rows in (0, 1, 2, 7, 16, 49):
        assert same_bits(run(x[rows : 2 * rows]), whole[rows : 2 * rows])


def kinds(run):
    return [StepKind(step.kind).name for step in run.plan.plan.steps]


def test_batch_norm_and_constants_are_folded_and_dropout_is_dropped():
    def make():
        layers = nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Tanh(), nn.Linear(8, 2)
        return Function(lambda x, net: net(x) * net[4].bias.exp() + 3, nn.Sequential(*layers))

    assert kinds(compiled(make, 4)) == ["LINEAR", "LINEAR"]


def test_a_piecewise_linear_encoding_is_one_step():
    assert kinds(compiled(lambda: modules.Ensemble(members=1), 5))[:3] == [
        "COPY",
        "ENCODE",
        "LINEAR",
    ]


def test_a_large_mean_costs_no_digits():
    layers = nn.Linear(3, 2), nn.LayerNorm(3)
    module = Function(
        lambda x, a, norm: a((x - 101325) / 0.7) + a(norm(x)) + (101325 - x[:, :2]) / 0.3, *layers
    )
    x = 101325 + torch.randn(50, 3)
    assert_close(compile_for_inference(module, x)(x), module.double()(x.double()), 1e-6)


MIXED = {
    "an op between programs": (
        lambda: Function(
            lambda x, a, b: b(a(x).sin() + x) * a(x), nn.Linear(4, 4), nn.Linear(4, 4)
        ),
        (4,),
        "aten.sin",
    ),
    "rows that depend on each other": (
        lambda: Function(
            lambda x, a: a(x).softmax(0) + a(x - x.mean(0)) + torch.einsum("bi,cj->bi", a(x), x),
            nn.Linear(4, 4),
        ),
        (4,),
        "aten.mean",
    ),
    "rows that are time steps": (
        lambda: Function(lambda x, a, gru: a(gru(a(x))[0]), nn.Linear(4, 4), nn.GRU(4, 4)),
        (2, 4),
        "aten.gru",
    ),
    "rows that are not first, between plans": (
        lambda: Function(
            lambda x, a: a(a(x).transpose(0, 1).sin()).flatten(0, 1).cos() @ a.weight,
            nn.Linear(4, 4),
        ),
        (3, 4),
        "aten.movedim",
    ),
}


@pytest.mark.parametrize("name", MIXED)
def test_what_is_left_runs_as_calls(name, device):
    make, row, op = MIXED[name]
    found = compiled(make, *row, device=device).ops
    assert {"row_program", "plan"} & {*found}
    assert op in found


def test_a_deep_or_wide_network_is_one_program():
    def deep():
        return nn.Sequential(*(nn.Linear(2, 2) for _ in range(125)))

    assert compiled(deep, 2).ops == ["row_program"]
    assert compiled(lambda: modules.Residual(4, 1100, 1), 4).ops == ["row_program"]


def test_an_index_outside_its_table_is_an_error():
    module = Function(
        lambda x, table, a: a(table(x[:, 0].long())), nn.Embedding(3, 2), nn.Linear(2, 1)
    )
    run = compile_for_inference(module, x := torch.tensor([[0.0], [2.9], [-0.5]]))
    assert run.ops == ["plan"]
    assert_close(run(x), module(x), 1e-6)
    for index in (3, -1, 1e30, torch.nan):
        with pytest.raises(IndexError, match="index is out of range"):
            run(torch.tensor([[0], [index]], dtype=x.dtype))


def random_call(choose, x, values, layers):
    """One of the calls that the compiler knows, along a random dimension."""
    dim = choose.randrange(1, x.dim())
    size, last = x.shape[dim], x.shape[-1]
    shape = [choose.choice([1, each]) for each in x.shape[choose.randint(1, x.dim()) :]]
    constant = torch.linspace(0.5, 2, torch.Size(shape).numel()).reshape(shape).to(x)
    other = choose.choice([each for each in values if each.shape[1:] == x.shape[1:]])
    first, index = choose.randrange(size), choose.randrange(-size, size)
    calls = [
        *[lambda: functional.linear(x, layers.weight[: first + 2, :last]) if last < 99 else x] * 4,
        lambda: x * constant - constant,
        lambda: (constant - x) / constant,
        lambda: x.clamp(-constant, constant),
        lambda: x.tanh() * other,
        lambda: x - other.mean(dim, keepdim=True),
        lambda: x.softmax(dim),
        lambda: functional.layer_norm(x, x.shape[dim:], eps=0.5),
        lambda: x[(slice(None),) * dim + (slice(first, None),)],
        lambda: x.select(dim, index) if x.dim() > 2 else x.unsqueeze(dim + first % 2),
        lambda: x.sum(dim) if x.dim() > 2 else x.unsqueeze(-1) * x.unsqueeze(1).tanh(),
        lambda: torch.cat([x, other.relu()], dim),
        lambda: torch.stack([x, other], dim) if x.dim() < 4 else x.flatten(1),
        lambda: torch.stack([x, other.sigmoid()], dim).mean(dim),
        lambda: x.transpose(dim, -1),
        lambda: x.flatten(1),
        lambda: x.cos(),
    ]
    return choose.choice(calls)()


@pytest.mark.parametrize(
    "seed", [s if s < 6 else pytest.param(s, marks=pytest.mark.full) for s in range(300)]
)
def test_random_modules(seed):
    def forward(x, layers):
        choose, values = random.Random(seed), [x]
        for _ in range(14):
            values.append(random_call(choose, choose.choice(values[-2:]), values, layers))
        return torch.cat([each.flatten(1) for each in values[-3:]], 1)

    compiled(lambda: Function(forward, nn.Linear(99, 99)), *[(5,), (3, 4), (1,)][seed % 3])


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_other_dtypes(dtype):
    module, x = modules.Gated(4, 8).to(dtype), torch.randn(9, 4).to(dtype)
    run = compile_for_inference(module, x)
    assert (run.ops, run(x).dtype) == (["row_program"], dtype)
    assert_close(run(x), module.double()(x.double()), 1e-12 if dtype == torch.float64 else 2**-7)


def test_several_results_keep_their_structure_and_the_input_is_left_alone():
    module = Function(lambda x, a: {"y": a(x.relu_()), "both": (x + 1, a.bias)}, nn.Linear(3, 2))
    x = torch.randn(4, 3)
    before, found = x.clone(), compile_for_inference(module, x)(x)
    assert torch.equal(x, before)
    torch.testing.assert_close(found, module(x))


ALIKE = {
    "a quotient before a floor": lambda x, a: a(z := x / 41) * 0 + z.floor(),
    "a quotient before a threshold": lambda x, a: a(z := x / 410) * 0 + (z > 0.9),
    "a constant that is there to round": lambda x, a: a(x / 99) + 12582912.0 - 12582912.0,
    "bytes that wrap": lambda x, a: (
        a(x) * 0 + ((x > 99).byte() - 1) + x.clamp(0, 300).long().char()
    ),
    "floats put among booleans": lambda x, a: a(x) * 0 + (x > 9).select_scatter(x[:, 0], 1, 2),
    "a product of two constants": lambda x, a: torch.baddbmm(
        a(x)[:, None], w := a.weight.expand(len(x), -1, -1), w
    ),
    "strides": lambda x, a: (h := a(x)).relu()[:, :2] + h.as_strided((x.shape[0], 2), (4, 1)),
    "a branch inside PyTorch": lambda x, a: torch.cdist(x / 999, a.weight),
}


@pytest.mark.parametrize("name", ALIKE)
def test_what_fusing_would_change_is_left_alone(name):
    torch.manual_seed(0)
    module, x = Function(ALIKE[name], nn.Linear(4, 4)), 41 * torch.arange(140.0).reshape(-1, 4)
    assert_close(compile_for_inference(module, x[:2])(x), module(x), 1e-4)


def test_an_assertion_is_kept_and_autocast_changes_nothing():
    def forward(x, a):
        torch._assert_async((x < 9).all(), "too hot")
        return a((x @ x.mT).flatten(1))

    run, x = compiled(lambda: Function(forward, nn.Linear(4, 1)), 2, 3), torch.ones(2, 2, 3)
    expected = run(x)
    with torch.autocast("cpu"):
        assert same_bits(run(x), expected)
    with pytest.raises(RuntimeError, match="too hot"):
        run(10 * x)


def test_a_wrong_input_is_named():
    run = compiled(lambda: Function(lambda x, a: a(x.flatten(1)), nn.Linear(6, 2)), 2, 3)
    with pytest.raises(RuntimeError, match=r"x must have shape \[rows, 2, 3\], not \[4, 3, 2\]"):
        run(torch.ones(4, 3, 2))


def test_a_compiled_module_can_be_pickled():
    run, x = compiled(MIXED["an op between programs"][0], 4), torch.randn(3, 4)
    assert same_bits(pickle.loads(pickle.dumps(run))(x), run(x))


def test_a_pruned_model():
    model, x = SensorRegressor(), torch.randn(3, 4)
    prune.l1_unstructured(model.input, "weight", 0.5)
    for run in (compile_for_inference(model), compile_for_inference(model, x)):
        assert_close(run(x), model(x), 1e-6)


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        return x + self.calls.add_(1)


class Smoothing(nn.Module):
    last = None

    def forward(self, x):
        self.last = x if self.last is None else (x + self.last) / 2
        return self.last


REFUSED = {
    "keeps state between calls, in 'calls'": Stateful(),
    "keeps state between calls, so no graph": Smoothing(),
    "For 101 rows": Function(lambda x: x * 2 if x.shape[0] > 100 else x + 3),
    "For 70 rows": Function(lambda x: x * 2 if x.shape[0] == 70 else x + 3),
    "For 7 rows": Function(lambda x: x * 2 if x.shape[0] % 7 == 0 else x + 3),
    "For 1 rows": Function(lambda x: x * 2 if x.shape[0] == 1 else x + 3),
    "a fixed batch size": Function(lambda x: x.view(3, 4)),
    "cannot be copied": Function(threading.Lock()),
    "cannot trace the module": Function(lambda x: x * 2 if x.sum() > 0 else x),
    "quantised module": nn.Sequential(torch.ao.nn.quantized.ReLU6()),
    "Pass an nn.Module, not builtin_function": torch.relu,
}


@pytest.mark.parametrize("message", REFUSED)
def test_a_module_that_cannot_be_compiled_says_why(message):
    with pytest.raises(TraceError, match=message):
        compile_for_inference(REFUSED[message], torch.ones(3, 4))


def test_another_module_needs_an_example():
    with pytest.raises(TraceError, match="without an example"):
        compile_for_inference(nn.Linear(2, 2))
