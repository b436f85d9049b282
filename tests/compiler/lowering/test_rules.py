"""Each op that has a rule joins the plan, and gives PyTorch's result."""

import math

import pytest
import torch
from torch.nn import functional as f

from sensorserve.compiler.frontend.export import export, from_exported
from sensorserve.compiler.runtime.compiled import Compiled
from tests.support.modules import Function

TIMES, CHANNELS = 9, 6


# Drawn beforehand, since a trace would hold the drawing.
WEIGHTS = {
    name: torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))) / 2
    for name, shape in {
        "channels": (CHANNELS,),
        "table": (5, 3),
        "matrix": (CHANNELS, TIMES),
        "matrices": (TIMES, CHANNELS, 2),
        "image": (4, 1, 2, 3),
        "mask": (TIMES, TIMES),
        "cell": (12, CHANNELS),
        "state": (12, 4),
        "taps": (CHANNELS, 2, 4),
    }.items()
}


def w(name, x):
    return WEIGHTS[name].to(x.dtype)


def index(x):
    return x[:, :, 0].nan_to_num().long().clamp(0, 4)


def heads(x):
    return x.unflatten(2, (2, 3)).transpose(1, 2)


def attend(x, **options):
    return f.scaled_dot_product_attention(heads(x), heads(x.flip(1)), heads(x * 0.5), **options)


def written(x):
    y = x.clone()
    y[:, 2:4] = x[:, :2].tanh()
    y[:, :, 0] = x[:, :, 1]
    y[:, -1] = 7
    return y


def upsampled(x, *args, **options):
    return f.conv_transpose1d(x.mT, w("taps", x), *args, **options)


def learnt_query(x):
    query = w("channels", x).expand(len(x), 1, -1) @ w("state", x)[:CHANNELS]
    return query.transpose(0, 1).tanh().transpose(0, 1) @ x[:, :4]


def cells(x):
    h = x.new_zeros(x.shape[0], 4)
    for time in range(3):
        h = torch.gru_cell(x[:, time], h, w("cell", x), w("state", x))
    state = torch.lstm_cell(x[:, 0], (h[:, :3], h[:, 1:]), w("cell", x), w("state", x)[:, :3])
    return torch.cat([h, *state], 1)


CASES = {
    "views": {
        "reflect": lambda x: f.pad(x.mT, (2, 3), "reflect"),
        "replicate": lambda x: f.pad(x.mT, (2, 0), "replicate"),
        "circular": lambda x: f.pad(x.mT, (1, 4), "circular"),
        "pad and crop": lambda x: f.pad(x, (1, -2, 0, 1), value=0.7),
        "roll and flip": lambda x: x.roll(2, 1).flip(2),
        "unfold": lambda x: x.unfold(1, 4, 2),
        "diagonal": lambda x: x.diagonal(1, 1, 2),
        "repeat": lambda x: x.repeat(1, 2, 1).repeat_interleave(3, 2),
        "expand": lambda x: x[:, :1, None].expand(-1, 3, 2, -1),
        "picked columns": lambda x: x[:, :, [4, 0, 0, -1]],
        "index_select": lambda x: x.index_select(1, torch.tensor([8, 2])),
        "upsample": lambda x: f.interpolate(x.mT, scale_factor=2),
        "upsample, as float32 rounds": lambda x: f.interpolate(x.mT.float()[..., :2], 82).to(x),
        "a time for each row": lambda x: x[torch.arange(len(x)), (x[:, :2, 0] > 0).sum(1) - 1],
        "gather": lambda x: x.gather(1, index(x)[:, :2, None].expand(-1, -1, CHANNELS)),
        "written in place": written,
        "a class token": lambda x: torch.cat([w("channels", x).expand(len(x), 1, -1), x], 1),
        "rows merged": lambda x: (
            x.transpose(0, 1).flatten(0, 1).tanh().view(TIMES, -1, 6).movedim(1, 0)
        ),
        "embedding": lambda x: f.embedding(index(x), w("table", x)),
        "a table": lambda x: w("table", x)[index(x)],
    },
    "elementwise": {
        "exp and log": lambda x: x.exp() + x.abs().log() + x.square().log1p(),
        "other bases": lambda x: x.abs().log2() + x.abs().log10(),
        "powers": lambda x: x**3 + x.abs() ** 0.5 + (x * x + 1).rsqrt() + (x * x + 1) ** -2,
        "divide": lambda x: x / (1 + x.abs().sqrt()) + 2 / (3 + x * x),
        "rounding": lambda x: x.floor() + 10 * x.round() + 100 * x.ceil() + x.sign(),
        "extremes": lambda x: torch.max(x, x.flip(1)) + torch.minimum(x, w("channels", x)),
        "computed limits": lambda x: x.clamp(x[:, :1], x[:, 1:2] + 1),
        "selu and celu": lambda x: f.selu(x) + f.celu(x, 0.5) + f.elu(x, 0.3),
        "leaky": lambda x: f.leaky_relu(x, 0.1) + f.leaky_relu(x, -2),
        "softplus": lambda x: f.softplus(9 * x) + f.softplus(x, 2, 1) + f.mish(x),
        "hard gates": lambda x: f.hardswish(3 * x) + f.hardsigmoid(3 * x),
        "where": lambda x: torch.where((x > 0) & ~(x >= 1) | (x < -1), x, w("channels", x)),
        "masks": lambda x: x.masked_fill((x <= 0) ^ (x.flip(1) != x), 3) * (x == x[:, :1]),
        "not finite": lambda x: (y := 1 / x.round()).nan_to_num(1, 2, 3) + y.isinf() + y.isfinite(),
        "nan": lambda x: (y := x.sqrt()).nan_to_num(5) + y.isnan(),
        "whole numbers": lambda x: (index(x) * 3 - 1).to(x.dtype) + x[:, :, 1].bool(),
        "filled whole numbers": lambda x: (x > 0).long().masked_fill(x > 1, 2.7).to(x.dtype),
        "filled booleans": lambda x: f.pad((x > 0).masked_fill(x < -1, 5), (1, 0), value=2).to(x),
        "lerp": lambda x: x.lerp(x.flip(1), 0.3) + x.lerp(w("channels", x), x.sigmoid()),
        "log sigmoid": lambda x: f.logsigmoid(20 * x),
        "addcmul": lambda x: torch.addcmul(x, x.flip(1), x.flip(2)),
    },
    "reductions": {
        "sums": lambda x: x.sum(1)[:, :, None] + x.mean(2)[:, None] + x.mean((1, 2), True),
        "a long sum": lambda x: x.repeat(1, 9, 1)[:, 3:].mean(1) + x.flatten(1).sum(1, True),
        "extremes": lambda x: x.amax(1) - x.min(1).values + x.flatten(1).amin(1, True),
        "places": lambda x: torch.cat([x.round().argmax(1), x.argmin(2)], 1).to(x.dtype),
        "a class": lambda x: (x.softmax(2).argmax(2) + (x[:, :, 0].sigmoid() > 0.5)).to(x.dtype),
        "any and all": lambda x: ((x > 1).any(1) ^ (x > -1).all(1)).to(x.dtype),
        "spread": lambda x: x.std(1) + x.var(1, unbiased=False) + x.var((1, 2))[:, None],
        "spread and mean": lambda x: torch.cat([*torch.std_mean(x, 1), *torch.var_mean(x, 2)], 1),
        "biased spread": lambda x: torch.var_mean(x, (1, 2), correction=0, keepdim=True)[0],
        "count": lambda x: (x > 0).sum(1).to(x.dtype),
        "cumsum": lambda x: x.cumsum(1) + x.cumsum(2),
        "logsumexp": lambda x: (99 * x).logsumexp(1) + (x - math.inf).logsumexp(1).exp(),
        "interpolate": lambda x: f.interpolate(x.mT, scale_factor=2, mode="linear"),
        "to the corners": lambda x: f.interpolate(x.mT, 4, mode="linear", align_corners=True),
        "norms": lambda x: f.normalize(x, dim=1) + x.norm(1, 2, True),
        "difference": lambda x: x.diff(2, 1, prepend=x[:, :1]),
        "softmax": lambda x: x.softmax(1) + x.log_softmax(2),
        "layer norm": lambda x: (
            f.layer_norm(x, (TIMES, CHANNELS)) + f.layer_norm(x.mT, (TIMES,)).mT
        ),
        "rms norm": lambda x: f.rms_norm(x, (CHANNELS,), w("channels", x), 0.01),
        "group norm": lambda x: f.group_norm(x.mT, 2, w("channels", x), w("channels", x)),
        "instance norm": lambda x: f.instance_norm(x.mT),
        "max pool": lambda x: f.max_pool1d(x.mT, 3, 2, 1, 2, ceil_mode=True),
        "mean pool": lambda x: f.avg_pool1d(x.mT, 4, 3, 2, ceil_mode=True),
        "mean without padding": lambda x: f.avg_pool1d(x.mT, 3, 1, 1, count_include_pad=False),
        "adaptive": lambda x: f.adaptive_avg_pool1d(x.mT, 4) + f.adaptive_max_pool1d(x.mT, 4),
        "two dimensions": lambda x: f.max_pool2d(x[:, None], 2) + f.avg_pool2d(x[:, None], 2),
        "adaptive in two": lambda x: f.adaptive_avg_pool2d(x[:, None], (2, 4)),
    },
    "layers": {
        "attention by hand": lambda x: (heads(x) @ heads(x).mT / 2).softmax(-1) @ heads(x),
        "a constant first": lambda x: w("matrix", x) @ x,
        "a vector": lambda x: x @ w("channels", x),
        "a layer for each time": lambda x: x[:, :, None] @ w("matrices", x),
        "bmm": lambda x: torch.baddbmm(w("mask", x), x, x.mT, alpha=0.5) + x.bmm(x.flip(1).mT),
        "conv2d": lambda x: f.conv2d(x[:, None], w("image", x), None, (2, 1), 1, (1, 2)),
        "causal": lambda x: attend(x, is_causal=True, scale=0.3),
        "a constant mask": lambda x: attend(x, attn_mask=w("mask", x) > -0.3),
        "an added mask": lambda x: attend(x, attn_mask=w("mask", x)),
        "a computed mask": lambda x: attend(x, attn_mask=(x[:, None, None, :, 0] > 0.8)),
        "a mask for each head": lambda x: attend(x, attn_mask=x.mT[:, :2, None]),
        "one query": lambda x: f.scaled_dot_product_attention(x[:, :1], x, x[:, :, 1:]),
        "cells": cells,
        "a learnt query": learnt_query,
        "a mask for each row": lambda x: attend(
            x, attn_mask=torch.ones(len(x), 1, TIMES, TIMES, dtype=torch.bool).tril()
        ),
        "transposed": lambda x: upsampled(x, w("channels", x)[:2], 2, 1),
        "transposed, with gaps": lambda x: upsampled(x, None, 5, 3, 2, dilation=2),
        "einsum": lambda x: torch.einsum("bhqd,bhkd->bkhq", heads(x), heads(x[:, 2:])),
        "einsum by a constant": lambda x: torch.einsum("tco,...tc->...o", w("matrices", x), x),
        "einsum with no sum": lambda x: torch.einsum("bt,ca", x[:, :, 0], w("table", x)).movedim(
            1, 0
        ),
    },
}


@pytest.fixture(scope="module")
def graphs():
    def traced(cases):
        module = Function(lambda x: torch.cat([case(x).flatten(1) for case in cases.values()], 1))
        return from_exported(export(module, torch.randn(2, TIMES, CHANNELS)).program)[0]

    return {family: traced(cases) for family, cases in CASES.items()}


def inputs(rows=7):
    return torch.randn(rows, TIMES, CHANNELS, generator=torch.Generator().manual_seed(0))


def compare(found, cases, x, **tolerances):
    first = 0
    for name, case in cases.items():
        expected = case(x).flatten(1)
        part, first = found[:, first : first + expected.shape[1]], first + expected.shape[1]
        torch.testing.assert_close(
            part.to(x.dtype), expected, **tolerances, msg=lambda text, name=name: f"{name}: {text}"
        )


@pytest.mark.parametrize("family", CASES)
def test_a_family_of_ops_is_one_call_that_matches_float64(graphs, family, device):
    run = Compiled(graphs[family].to(device))
    assert len(run.ops) == 1, run.ops
    compare(run(inputs().to(device)).cpu(), CASES[family], inputs().double(), rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("family", ["views", "reductions"])
def test_a_nan_reaches_the_results_that_it_does_in_pytorch(graphs, family):
    x = inputs()
    x[0, 0, 0] = x[1, 4, 2] = x[2, -1, -1] = math.nan
    compare(Compiled(graphs[family])(x), CASES[family], x, rtol=1e-5, atol=1e-5, equal_nan=True)
