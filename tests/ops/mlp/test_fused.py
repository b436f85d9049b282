import math
import random
from itertools import pairwise

import pytest
import torch

from sensorserve.diagnostics.compare import gradients, widen
from sensorserve.ops import fused_mlp
from sensorserve.ops.activations import NAMES
from sensorserve.ops.mlp.fused import FUSED_MLP
from sensorserve.ops.opinfo.info import TOLERANCES, TensorMaker
from sensorserve.ops.opinfo.mlp import network
from sensorserve.ops.opinfo.table import OPS
from tests.emulator import TINY
from tests.support.ops import assert_close, same_bits

RECORD = OPS["fused_mlp"]
REFERENCE = RECORD.reference


def assert_right(sample):
    tolerance = TOLERANCES[sample.args[0].dtype]
    assert_close(sample.call(fused_mlp), sample.map(widen).call(REFERENCE), tolerance)


def test_random_networks(backend):
    choose = random.Random(1)
    for seed in range(25):
        widths = [
            choose.choice([1, 2, 3, 4, 8, 9, 16, 31, 70]) for _ in range(choose.randint(2, 5))
        ]
        make = TensorMaker(backend.device, choose.choice(list(TOLERANCES)), seed)
        assert_right(network(make, choose.randint(1, 100), widths, choose.choice(NAMES)))


@pytest.mark.parametrize(
    ("activation", "dtype"), list(zip(["silu", "elu", "relu", "silu"], TOLERANCES, strict=True))
)
def test_a_row_has_the_same_bits_in_any_batch(backend, activation, dtype):
    x, *layers = network(TensorMaker(backend.device, dtype), 1100, (9, 21, 18, 3), activation).args
    whole = fused_mlp(x, *layers)
    for rows in (*range(1, 35), 47, 64, 131):
        assert same_bits(fused_mlp(x[rows : 2 * rows], *layers), whole[rows : 2 * rows]), rows


def test_a_nan_stays_in_its_row(backend):
    x, *layers = network(TensorMaker(backend.device, torch.float32), 27, (5, 9, 2), "relu").args
    x[[3, 26], 1] = math.nan
    assert fused_mlp(x, *layers).isnan().any(1).nonzero().flatten().tolist() == [3, 26]


@pytest.mark.parametrize("shape", [(5,), (2, 3, 5), (2, 0, 5)])
def test_leading_dimensions(backend, shape):
    make = TensorMaker(backend.device, torch.float32)
    sample = network(make, 1, (5, 9, 2), "elu")
    assert_right(sample.with_tensors([make(*shape), *sample.tensors()[1:]]))


def test_launches_at_the_limits_and_for_no_rows(emulator):
    """Weights that do not fit in shared memory are packed by a launch of their own."""
    widths = (1024, *[2] * 14, 1024, 2)  # Sixteen layers, with both buffers at their widest.
    for dtype in (torch.float16, torch.float64):
        for rows, launches in ((0, 0), (9, 2)):
            before = emulator.launches
            with emulator.on(TINY):
                assert_right(network(TensorMaker("cpu", dtype), rows, widths, "relu"))
            assert emulator.launches - before == launches
    before = emulator.launches
    with emulator.on(TINY):
        assert_right(network(TensorMaker("cpu", torch.float16), 9, (9, 64, 64, 2), "relu"))
    assert emulator.launches - before == 1


@pytest.mark.parametrize(
    "widths", [(6,) * 40, (3, 1025, 2), (2050, 3, 2), (3, 4, 1030, 1100, 4, 2)]
)
def test_larger_networks_take_several_calls(device, widths):
    sample = network(TensorMaker(device, torch.float64), 9, widths, "silu")
    assert_right(sample)
    for found, expected in zip(
        gradients(RECORD, fused_mlp, sample), gradients(RECORD, REFERENCE, sample), strict=True
    ):
        assert_close(found, expected, 1e-12)
    x, *layers = sample.args
    assert same_bits(fused_mlp(x[4:5], *layers), fused_mlp(x, *layers)[4:5])
    assert_right(sample.map(torch.Tensor.bfloat16))


def test_the_largest_single_call(device):
    assert_right(network(TensorMaker(device, torch.float32), 29, (1024,) * 17, "relu"))


def layers(*widths, **like):
    weights = [torch.ones(n, k, **like) for k, n in pairwise(widths)]
    return weights, [torch.ones(n, **like) for n in widths[1:]]


WRONG = {
    "x must be float32, float64": lambda x, w, b: (x.long(), w, b),
    "x must have at least one dimension": lambda x, w, b: (x[0, 0], w, b),
    r"weights\[0\] must have shape \[outputs, 2\] to follow x": lambda x, w, b: (x[:, :2], w, b),
    r"weights\[1\] must have shape \[outputs, 4\]": lambda x, w, b: (x, [w[0], w[1][0]], b),
    r"weights\[1\] must have the dtype of x": lambda x, w, b: (x, [w[0], w[1].double()], b),
    r"biases\[0\] must have the dtype of x": lambda x, w, b: (x, w, [b[0].double(), b[1]]),
    r"biases\[1\] must have shape \[2\], not \[4\]": lambda x, w, b: (x, w, [b[0], b[0]]),
    "biases must hold one tensor for each of the 2": lambda x, w, b: (x, w, b[:1]),
    "weights must hold": lambda x, w, b: (x, [], []),
    "x and weights must be": lambda x, w, b: (x[:, :0], [w[0][:, :0], w[1]], b),
}


@pytest.mark.parametrize("traced", [False, True], ids=["kernel", "fake"])
@pytest.mark.parametrize("message", WRONG)
def test_a_wrong_argument_is_named(device, message, traced):
    where = "meta" if traced else device
    arguments = WRONG[message](torch.ones(5, 3, device=where), *layers(3, 4, 2, device=where))
    with pytest.raises(RuntimeError, match=message):
        fused_mlp(*arguments, "relu")


def test_other_wrong_arguments(device):
    x, (weights, biases) = torch.ones(5, 3, device=device), layers(3, 2, device=device)
    with pytest.raises(ValueError, match=r"activation must be one of relu, elu, .*, not 'snake'"):
        fused_mlp(x, weights, biases, "snake")
    for other in {"meta", "cpu"} - {device}:
        with pytest.raises(RuntimeError, match=r"weights\[0\] must be on the same device as x"):
            fused_mlp(x, [weights[0].to(other)], biases, "relu")
    with pytest.raises(RuntimeError, match="takes dense tensors"):
        fused_mlp(x.to_sparse(), weights, biases, "relu")
    with pytest.raises(RuntimeError, match="biases"):
        fused_mlp(x, weights, [None], "relu")
    with pytest.raises(RuntimeError, match="activation 7 is unknown"):
        FUSED_MLP(x, weights, biases, 7, False)
