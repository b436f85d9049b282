"""Models over time are one plan, which matches float64 and has the same bits however it is fed."""

import random
from functools import cache

import numpy as np
import pytest
import torch
from torch import nn

from sensorserve.model import compile_for_inference
from sensorserve.ops.plan.steps import StepKind, read_header
from tests.support.modules import Function, as_if_trained
from tests.support.ops import assert_close, same_bits
from tests.support.sequence_models import MIXES, MODELS


def over_time(layer):
    """Applies a layer that takes its channels first."""
    return Function(lambda x, layer: layer(x.mT).mT, layer)


def convolution(rng, channels, times):
    groups = rng.choice([1, channels, *(n for n in (2, 3) if channels % n == 0)])
    taps, dilation = rng.randint(1, 4), rng.randint(1, 3)
    taps = min(taps, 1 + (times - 1) // dilation)
    reach, stride = dilation * (taps - 1), rng.choice([1, 1, 2, 3])
    padding = rng.choice([0, reach, reach // 2, *(["same"] if stride == 1 else [])])
    mode = rng.choice(["zeros", "reflect", "replicate", "circular"])
    outputs = groups * rng.choice([1, 2] if groups > 3 else [1, 3, 8, 17])
    options = stride, padding, dilation, groups, rng.random() < 0.8, mode
    after = [nn.BatchNorm1d(outputs), nn.GroupNorm(1, outputs, 0.1), nn.ReLU(), nn.GELU()]
    return over_time(nn.Sequential(nn.Conv1d(channels, outputs, taps, *options), rng.choice(after)))


def causal_block(rng, channels, times):
    dilation = rng.randint(1, 4)
    pad = rng.choice([nn.ZeroPad1d, nn.ReplicationPad1d])((2 * dilation, 0))
    layers = pad, nn.Conv1d(channels, channels, 3, dilation=dilation), nn.ReLU()
    return Function(lambda x, block: x + block(x), over_time(nn.Sequential(*layers)))


def recurrent(rng, channels, times):
    kind, options = rng.choice([(nn.GRU, {}), (nn.LSTM, {}), (nn.RNN, {"nonlinearity": "relu"})])
    kind, options = (nn.RNN, {}) if rng.random() < 0.15 else (kind, options)
    flags = {name: rng.random() < 0.5 for name in ("bias", "batch_first", "bidirectional")}
    layer = kind(channels, rng.choice([1, 5, 16, 19]), rng.randint(1, 2), **flags, **options)
    states, uses_last = layer.num_layers * (1 + layer.bidirectional), rng.random() < 0.5

    def forward(x, layer, *first):
        start = [each(x[:, 0]).tanh().expand(states, -1, -1).contiguous() for each in first]
        start = (start if kind is nn.LSTM else start[0]) if start else None
        y, last = layer(x if layer.batch_first else x.transpose(0, 1), start)
        y, last = (
            y if layer.batch_first else y.transpose(0, 1),
            last[1] if kind is nn.LSTM else last,
        )
        return torch.cat([y, last[0, :, None].expand(-1, times, -1)], 2) if uses_last else y

    first = [nn.Linear(channels, layer.hidden_size) for _ in range(rng.choice([0, 0, 2]))]
    return Function(forward, layer, *first)


def pooling(rng, channels, times):
    size, ceil = rng.randint(1, min(4, times)), rng.random() < 0.5
    options = size, rng.randint(1, 2), rng.randint(0, size // 2)
    layers = (
        nn.MaxPool1d(*options, ceil_mode=ceil),
        nn.AvgPool1d(*options, ceil, rng.random() < 0.5),
    )
    return over_time(rng.choice([*layers, nn.AdaptiveAvgPool1d(rng.randint(2, 7))]))


def encoder(rng, channels, times):
    heads, is_causal = rng.randint(1, 3), rng.random() < 0.5
    width = heads * rng.choice([3, 4, 8])
    options = {"batch_first": True, "norm_first": rng.random() < 0.5, "layer_norm_eps": 0.1}
    mask = torch.ones(times, times, dtype=torch.bool).triu(1) if is_causal else None
    layers = nn.Linear(channels, width), nn.TransformerEncoderLayer(width, heads, 20, **options)
    return Function(lambda x, first, layer: layer(first(x), mask), *layers)


BLOCKS = convolution, causal_block, recurrent, pooling, encoder
ENDS = (
    lambda x: x[:, -1],
    lambda x: x.mean(1),
    lambda x: x.flatten(1),
    lambda x: x[:, 0] - x.amax(1),
)


@cache
@torch.no_grad()
def random_model(seed, device):
    """The compiled model, a batch, and its float64 result."""
    rng, layers = random.Random(seed), []
    torch.manual_seed(seed)
    y = x = torch.randn(9, rng.choice([5, 12, 21]), rng.choice([1, 3, 6, 8]))
    for block in (BLOCKS[seed % len(BLOCKS)], *rng.choices((*BLOCKS, convolution), k=2)):
        layers.append(block(rng, y.shape[2], y.shape[1]).eval())
        y = layers[-1](y)
    layers.append(Function(rng.choice(ENDS)))
    module = as_if_trained(nn.Sequential(*layers, nn.Linear(layers[-1](y).shape[1], 3)))
    expected = module.double()(x.double())
    return compile_for_inference(module.float().to(device), x.to(device)), x.to(device), expected


def as_series(run):
    """Whether windows of one array have the bits that they have apart: long, short and spaced."""
    window, inputs = run.plan.row_shape
    rows = np.random.default_rng(0).standard_normal((6 * window + 300, inputs), np.float32)
    starts = np.where(np.arange(len(rows)) < window + 150, 0, window + 150)
    last = np.r_[: 2 * window + 299, 3 : len(rows) : window // 2 + 1, 7, 7, 2]
    first = np.maximum(last + 1 - window, starts[last])
    windows = rows[np.maximum(last[:, None] + np.arange(1 - window, 1), first[:, None])]
    together = run.plan.kernel.run_windows(rows, window, first, last)
    return same_bits(torch.from_numpy(together), run(torch.from_numpy(windows)))


# In 125, the tracer is wrong about the strides of a group norm's result.
SEEDS = [
    seed if seed < 5 or seed == 125 else pytest.param(seed, marks=pytest.mark.full)
    for seed in range(200)
]


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("seed", SEEDS)
def test_random_models(seed, backend):
    run, x, expected = random_model(seed, backend.device)
    assert run.plan, run.ops
    assert_close((whole := run(x)).cpu(), expected, 1e-5)
    assert same_bits(torch.cat([run(x[:1]), run(x[1:3])]), whole[:3])
    assert not backend.name.startswith("cpu") or as_series(run)


@cache
def known_model(name):
    torch.manual_seed(0)
    make, row = (MODELS | MIXES)[name]
    module, x = as_if_trained(make()), torch.randn(7, *row)
    return compile_for_inference(module, x), module, x


@pytest.mark.parametrize(
    "name", [*MODELS, *(pytest.param(n, marks=pytest.mark.full) for n in MIXES)]
)
def test_an_ordinary_model_is_one_call(name):
    run, module, x = known_model(name)
    assert run.ops == ["plan"]
    assert_close(run(x), module.double()(x.double()), 1e-5)
    assert x.dim() == 2 or as_series(run)


def positions(steps, kind):
    return [len(step.operands[0].addresses) for step in steps if step.kind == kind]


def test_only_the_positions_that_the_output_needs_are_worked_out():
    tcn, encoder = (known_model(name)[0].plan.plan.steps for name in ("TCN", "Encoder"))
    assert positions(tcn, StepKind.LINEAR) == [31, 15, 7, 3, 1, 1]
    assert len(tcn) == 6  # No copy, and the activations and residuals are folded.
    assert positions(encoder, StepKind.ATTENTION) == [32, 1]


def test_consecutive_windows_share_their_convolutions():
    """It spoils the shared form's weights, to see which answers come from that."""
    module, x = known_model("TCN")[1].float(), np.ones((400, 8), np.float32)
    kernel = compile_for_inference(module, torch.ones(1, 32, 8)).plan.kernel
    constants, code = kernel.network.points_into.points_into[1]
    assert read_header(code).shared_steps == 4
    constants.fill_(torch.nan)
    last = np.r_[40, 100:400]
    spoilt = np.isnan(kernel.run_windows(x, 32, last - 31, last)).any(1)
    assert spoilt.tolist() == [False] + [True] * 300


def test_a_long_window_has_the_steps_of_a_short_one(monkeypatch):
    """PyTorch's own tracing of a recurrent layer would take a sigmoid at each of its times."""
    module = Function(lambda x, lstm: lstm(x)[0][:, -1], nn.LSTM(2, 3, batch_first=True))
    x, traced = torch.randn(2, 1024, 2), []
    dispatch = torch._subclasses.FakeTensorMode.dispatch
    monkeypatch.setattr(
        torch._subclasses.FakeTensorMode,
        "dispatch",
        lambda *args, **kwargs: traced.append(args[1]) or dispatch(*args, **kwargs),
    )
    run = compile_for_inference(module, x)
    assert 0 < len(traced) < 1024
    assert [step.kind for step in run.plan.plan.steps] == [StepKind.LINEAR, StepKind.SCAN]
    assert_close(run(x), module.double()(x.double()), 1e-5)
