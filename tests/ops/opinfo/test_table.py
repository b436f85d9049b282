"""What must hold for every op, derived from its OpInfo."""

from dataclasses import replace

import pytest
import torch
from torch.autograd import forward_ad

from sensorserve.diagnostics.checks import (
    as_function,
    check_forward,
    check_gradients,
    compare_gradients,
)
from sensorserve.diagnostics.compare import gradients, upstream, with_gradients
from sensorserve.ops.opinfo import plan_steps
from sensorserve.ops.opinfo.info import GRADIENT_TOLERANCES, TOLERANCES, Sample, TensorMaker
from sensorserve.ops.opinfo.plans import packed
from sensorserve.ops.opinfo.table import OPS
from sensorserve.ops.plan.functions import FUNCTIONS
from sensorserve.ops.plan.steps import StepKind, read_steps
from tests.emulator import TINY
from tests.support.ops import Calls, assert_close, misaligned, registered_ops, same_bits, strided

# These entries run the op `plan`, as packed_mlp does. It has no backward kernel.
PLANS = {"row_program", "plan", *(info.name for info in plan_steps.OP_INFOS)}


def entries(in_full_run):
    marks = {name: [pytest.mark.full] * (name in in_full_run) for name in OPS}
    return pytest.mark.parametrize(
        "info", [pytest.param(OPS[n], id=n, marks=marks[n]) for n in OPS]
    )


every_entry, every_op = entries(()), entries(PLANS)
TOLERANCE = TOLERANCES[torch.float32]


def small_samples(info, device, dtype=torch.float32):
    return list(info.gradient_samples(TensorMaker(device, dtype)))


def kernel_calls(info, sample):
    with Calls() as calls:
        gradients(info, info.function, sample)
    return calls.seen


def test_every_registered_op_is_reached_through_the_table():
    reached = {
        op
        for info in OPS.values()
        for sample in small_samples(info, "cpu")
        for op, _ in kernel_calls(info, sample)
    }
    assert reached == set(registered_ops().values())
    assert set(OPS) - set(registered_ops()) == PLANS - {"plan"} | {"packed_mlp"}


def test_row_programs_own_samples_cover_the_plain_mlps():
    """A model lists only row_program, so only that op's check can stop it."""

    def shapes(samples):
        return {(sample.args[0].shape, tuple(sample.args[2])) for sample in samples}

    make = TensorMaker("cpu", torch.float32)
    covered = shapes(OPS["row_program"].samples(make))
    assert shapes(map(packed, OPS["fused_mlp"].samples(make))) <= covered
    assert covered.isdisjoint(shapes(OPS["packed_mlp"].samples(make)))


@pytest.mark.parametrize("name", ["row_program", "plan"])
def test_an_entry_that_can_stop_a_model_checks_every_step_that_the_model_may_hold(name):
    listed = [name, "tree_ensemble"] if name == "plan" else [name]  # A model with trees has both.
    samples = (s for op in listed for s in OPS[op].samples(TensorMaker("cpu", torch.float32)))
    steps = [step for sample in samples for step in read_steps(sample.args[2])]
    kinds = {kind for kind in StepKind if name == "plan" or kind < StepKind.GATHER}
    assert {step.kind for step in steps} == kinds
    assert len({step.function for step in steps if step.kind == StepKind.MAP}) == len(FUNCTIONS)


@pytest.mark.parametrize("name", sorted(PLANS))
def test_a_plan_passes_its_gradient_check(name, device):
    check = check_gradients(OPS[name], device)
    assert check.passed, check.reason


@every_entry
def test_forward_matches_float64(info, backend):
    check = check_forward(info, backend.device, backend.only(TOLERANCES))
    assert check.passed, check.reason


@every_op
def test_gradients_match_float64(info, backend):
    check = compare_gradients(info, backend.device, backend.only(GRADIENT_TOLERANCES))
    assert check.passed, check.reason


@every_op
def test_gradcheck(info, backend):
    check = check_gradients(replace(info, samples=info.gradient_samples), backend.device)
    assert check.passed, check.reason


@every_op
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_layout_changes_no_bit(info, backend, dtype):
    sample = next(iter(info.samples(TensorMaker(backend.device, dtype))))
    expected = (sample.call(info.function), *gradients(info, info.function, sample))
    for moved in (sample.map(strided), sample.map(misaligned)):
        found = (moved.call(info.function), *gradients(info, info.function, moved))
        assert all(map(same_bits, found, expected))


@every_entry
def test_threads_change_no_bit(info, device):
    sample, before, results = (
        info.benchmark(TensorMaker(device, torch.float32)),
        torch.get_num_threads(),
        [],
    )
    try:
        for threads in (1, 3):
            torch.set_num_threads(threads)
            ours = () if info.name in PLANS else gradients(info, info.function, sample)
            results.append((sample.call(info.function), *ours))
    finally:
        torch.set_num_threads(before)
    assert all(map(same_bits, *results))


def assert_empty_batch(info, device):
    empty = info.batch(TensorMaker(device, torch.float32), 0)
    assert empty.call(info.function).shape == empty.call(info.reference).shape
    found = gradients(info, info.function, empty)
    for gradient, tensor in zip(found, info.inputs(empty), strict=True):
        assert torch.equal(gradient, torch.zeros_like(tensor))


@every_op
def test_an_empty_batch_has_zero_gradients(info, device):
    assert_empty_batch(info, device)


@every_op
def test_an_empty_batch_launches_nothing(info, emulator):
    before = emulator.launches
    with emulator.on(TINY):
        assert_empty_batch(info, "cpu")
    assert emulator.launches == before


@every_op
def test_a_gradient_with_stride_zero(info, backend):
    for sample in small_samples(info, backend.device):
        function, inputs = as_function(info, sample)
        output = function(*inputs)
        summed = torch.autograd.grad(output.sum(), inputs, retain_graph=True)
        assert all(
            map(same_bits, summed, torch.autograd.grad(output, inputs, torch.ones_like(output)))
        )


@every_op
def test_second_derivatives(info, device):
    for sample in small_samples(info, device, torch.float64):
        function, inputs = as_function(info, sample)
        output = function(*inputs)
        first = torch.autograd.grad(output, inputs, upstream(output), create_graph=True)
        for found, expected in zip(first, gradients(info, info.function, sample), strict=True):
            assert_close(found, expected, TOLERANCES[torch.float64])
        assert torch.autograd.gradgradcheck(function, inputs)


@every_op
@pytest.mark.filterwarnings("ignore:`torch.jit.script` is deprecated")
def test_function_transforms_and_tangents(info, device):
    sample = small_samples(info, device, torch.float64)[0]
    function, (first, *_) = as_function(info, sample)
    plain = as_function(replace(info, function=info.reference), sample)[0]
    expected = torch.autograd.functional.jacobian(plain, first)
    assert_close(torch.func.jacrev(function)(first), expected, 1e-12)
    with forward_ad.dual_level():
        dual = function(forward_ad.make_dual(first.detach(), torch.ones_like(first)))
        tangent = forward_ad.unpack_dual(dual).tangent
    assert_close(tangent, expected.reshape(*dual.shape, -1).sum(-1), 1e-12)


@every_op
def test_opcheck(info, device):
    sample = small_samples(info, device)[-1].map(strided)
    for op, arguments in dict(kernel_calls(info, sample)).items():
        call = Sample(*arguments).map(torch.Tensor.detach)
        if "backward" not in str(op):
            call = with_gradients(info, call)
        assert set(torch.library.opcheck(op, call.args).values()) == {"SUCCESS"}


# These take Inductor the longest, or differ from `silu` only in their formula.
SLOW = "row_program", "packed_mlp", "sigmoid", "tanh", "gelu", "gelu_tanh", "elu", "focal_loss"


@pytest.mark.parametrize(
    "info",
    [
        pytest.param(r, id=n, marks=[pytest.mark.full] if n in SLOW else [])
        for n, r in OPS.items()
        if n not in PLANS - {"row_program"}
    ],
)
def test_inductor_compiles_forward_and_backward_with_dynamic_shapes(info, device):
    torch.compiler.reset()
    compiled = torch.compile(lambda *a, **k: info.function(*a, **k), fullgraph=True, dynamic=True)
    make = TensorMaker(device, torch.float32)
    # Dynamo ties a size to any integer argument that equals it, and a plan's code has many.
    rows = 10007 if info.name in SLOW[:2] else 11
    for sample, stance in (
        (small_samples(info, device)[-1], "default"),
        (info.batch(make, rows), "default"),
        (info.batch(make, rows + 2), "fail_on_recompile"),
    ):
        with torch.compiler.set_stance(stance):
            found = gradients(info, compiled, sample)
            output = with_gradients(info, sample).call(compiled)
        assert same_bits(output.detach(), sample.call(info.function))
        for a, b in zip(found, gradients(info, info.function, sample), strict=True):
            assert_close(a, b, TOLERANCE)


@every_op
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
def test_autocast(info, device, dtype):
    if dtype not in info.dtypes:
        pytest.skip(f"{info.name} does not take {dtype}")
    sample = small_samples(info, device, dtype)[-1]
    rule = {"narrow": torch.bfloat16, "widen": torch.float32, None: dtype}[info.autocast]
    wanted = dtype if dtype == torch.float64 else rule
    with torch.autocast(device, torch.bfloat16):
        result, found = sample.call(info.function), gradients(info, info.function, sample)
    assert result.dtype == wanted
    assert same_bits(result, sample.map(lambda tensor: tensor.to(wanted)).call(info.function))
    assert {gradient.dtype for gradient in found} == {dtype}


@every_op
@pytest.mark.parametrize("traced", [False, True], ids=["kernel", "fake"])
def test_a_wrong_dtype_or_device_is_an_error(info, device, traced):
    sample = small_samples(info, device)[-1].map(lambda t: t.to("meta" if traced else device))
    inputs = info.inputs(sample)
    for i, tensor in enumerate(inputs):
        with pytest.raises(RuntimeError, match=r"^[\w\[\]]+ must be float32, float64"):
            sample.with_tensors([*inputs[:i], tensor.long()]).call(info.function)
        if i > 0 and not traced:
            elsewhere = tensor.to("meta" if device == "cpu" else "cpu")
            with pytest.raises(RuntimeError, match=r"^[\w\[\]]+ must be on the same device"):
                sample.with_tensors([*inputs[:i], elsewhere]).call(info.function)


@every_op
@pytest.mark.gpu
def test_runs_on_the_current_stream_and_in_a_cuda_graph(info, device):
    sample = info.benchmark(TensorMaker(device, torch.float32))
    expected = sample.call(info.function)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):  # It captures a side stream, and replays nothing else.
        output = sample.call(info.function)
    output.fill_(torch.nan)
    graph.replay()
    assert same_bits(output, expected)


@every_op
@pytest.mark.gpu
@pytest.mark.two_gpus
def test_runs_on_the_tensors_device(info, device):
    check = check_forward(info, "cuda:1")
    assert check.passed, check.reason
    assert torch.cuda.current_device() == 0
