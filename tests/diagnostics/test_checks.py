"""The checks can fail."""

from dataclasses import replace
from math import inf, nan

import pytest
import torch

from sensorserve import extension
from sensorserve.diagnostics import benchmark
from sensorserve.diagnostics.benchmark import beyond_cache, find_rivals
from sensorserve.diagnostics.checks import check_forward, check_gradients
from sensorserve.diagnostics.compare import error
from sensorserve.diagnostics.run import check_op
from sensorserve.extension.bindings import cuda_graph
from sensorserve.ops.opinfo.info import TensorMaker
from sensorserve.ops.opinfo.table import OPS

FUSED_MLP = OPS["fused_mlp"]


def spoilt(change):
    return replace(FUSED_MLP, function=lambda *arguments: change(FUSED_MLP.function(*arguments)))


@pytest.mark.parametrize(
    ("result", "expected", "distance"),
    [
        ([1.0, 2.0], [1.0, 1.0], 0.5),
        ([20_000_001], [20_000_000], inf),
        ([nan, inf, -inf], [nan, inf, -inf], 0),
        ([nan], [0], inf),
        ([0], [nan], inf),
        ([0], [inf], inf),
        ([inf], [-inf], inf),
        ([1], [1, 1], inf),
    ],
)
def test_error(result, expected, distance):
    assert error(torch.tensor(result), torch.tensor(expected)) == distance


@pytest.mark.parametrize("change", [lambda y: y * nan, lambda y: y[:1], lambda y: 1 // 0])
def test_a_result_with_no_finite_error_fails_with_none(change):
    check = check_forward(spoilt(change), "cpu")
    assert (check.passed, check.max_error) == (False, None)
    assert check.reason.startswith("float32: ")


def test_one_wrong_dtype_fails_the_whole_check():
    check = check_forward(spoilt(lambda y: y.float().to(y.dtype)), "cpu")
    assert not check.passed
    assert (check.by_dtype["float32"].passed, check.by_dtype["float64"].passed) == (True, False)


def test_a_gradient_that_is_wrong_only_in_float32_fails():
    check = check_gradients(spoilt(lambda y: y if y.dtype == torch.float64 else y * 1.01), "cpu")
    assert not check.passed
    assert check.max_error < 1e-7


def test_accumulating_in_16_bits_fails():
    def naive(a, b):
        return (
            sum(a[:, :, k, None] * b[:, None, k] for k in range(a.shape[2]))
            + a[:, :, :0] @ b[:, :0]
        )

    check = check_forward(replace(OPS["bmm"], function=naive), "cpu")
    assert [each.passed for each in check.by_dtype.values()] == [True, True, False, False]


@pytest.mark.full
def test_a_wrong_rival_is_not_timed_and_the_compiled_one_is():
    sample = FUSED_MLP.batch(TensorMaker("cpu", torch.float32), 5)
    rivals = find_rivals(spoilt(lambda y: y + 1), sample, compiling=True)
    assert rivals["custom"].startswith("it is wrong by")
    torch.testing.assert_close(sample.call(rivals["inductor"]), sample.call(FUSED_MLP.reference))


@pytest.mark.parametrize("name", ["silu", "softmax", "bmm"])
def test_a_gpus_benchmark_outgrows_its_cache(name):
    op, make = OPS[name], TensorMaker("cpu", torch.float32)

    def moved(sample):
        return sum(t.nbytes for t in (*sample.tensors(), sample.call(op.reference)))

    cache = 3 * moved(op.benchmark(make))
    assert 1.5 * cache <= moved(beyond_cache(op, make, cache)) <= 2 * cache


def test_rivals_are_checked_without_tf32(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)
    relu, seen = OPS["relu"], set()

    def reference(x):
        seen.add(torch.backends.cudnn.allow_tf32)
        return relu.reference(x)

    check_op(replace(relu, reference=reference), extension.load("cpu"))
    assert seen == {False}


@pytest.mark.parametrize("waits", [False, True])
def test_no_capture_is_begun_of_a_call_that_waits_for_the_gpu(monkeypatch, waits):
    modes, captured = [], []

    def call():
        if waits and modes[-1:] == ["error"]:
            raise RuntimeError("called a synchronizing CUDA operation")

    monkeypatch.setattr(torch.cuda, "current_stream", lambda: None)
    monkeypatch.setattr(torch.cuda, "set_sync_debug_mode", modes.append)
    monkeypatch.setattr(cuda_graph, "capture", lambda call, _: [captured.append(call)])
    replays = benchmark._as_cuda_graphs([{"forward": list}, {"backward": call}])
    assert (replays is None, len(captured), modes[-1]) == (waits, 0 if waits else 2, "default")
