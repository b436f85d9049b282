"""Inputs that break kernels like these."""

import os
from math import inf, nan

import pytest
import torch
from torch.nn import functional

from sensorserve import ops
from sensorserve.diagnostics.compare import error, widen
from sensorserve.ops.activations import NAMES
from sensorserve.ops.opinfo.info import GRADIENT_TOLERANCES, TOLERANCES, TensorMaker
from tests.support.ops import Calls, assert_close, assert_values, same_bits, with_gradient

EXTREMES = [nan, inf, -inf, 0, -1, 2, -1e-8, 88.5, -88.5, 200, -200, 3e38, -3e38]


def transformed(function, values, device, *args, **kwargs):
    """Like with_gradient, through torch.func, which runs the plain PyTorch references."""
    x = torch.tensor(values, dtype=torch.float32, device=device)
    result, pull = torch.func.vjp(lambda x: function(x, *args, **kwargs), x)
    return result, pull(torch.ones_like(result))[0]


def test_relu(backend):
    result, gradient = with_gradient(ops.relu, [nan, -1, 2, 0], backend.device)
    assert_values(result, [nan, 0, 2, 0], 0)
    assert_values(gradient[1:], [0, 1, 0], 0)


def test_elu(backend):
    result, gradient = with_gradient(ops.elu, -0.7526, backend.device, alpha=0.5)
    assert_values(torch.stack([result, gradient]), [-0.2644, 0.2356], 5e-5)
    tiny = torch.tensor(-1e-8, device=backend.device)
    assert ops.elu(tiny) == tiny


def test_silu(backend):
    result, gradient = with_gradient(ops.silu, [-200, 200], backend.device)
    assert same_bits(result.cpu(), torch.tensor([-0.0, 200]))
    assert_values(gradient, [0, 1])
    view = torch.arange(5.0, device=backend.device)[1:]
    assert_values(ops.silu(view), [0.731059, 1.761594, 2.857722, 3.928055])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("name", [name for name in NAMES if "gelu" not in name])
def test_activations_are_accurate_to_a_few_ulps_and_match_at_extremes(backend, name, dtype):
    ours, theirs = getattr(ops, name), getattr(functional, name)
    sizes = torch.cat([torch.logspace(-30, 0, 300), torch.linspace(0, 80, 1700)])
    x = torch.cat([sizes, -sizes]).to(backend.device, dtype)
    rtol = 4 * torch.finfo(dtype).eps
    torch.testing.assert_close(widen(ours(x)), theirs(widen(x)), rtol=rtol, atol=0)
    x = torch.tensor(EXTREMES, dtype=dtype, device=backend.device)
    torch.testing.assert_close(ours(x), theirs(x), rtol=1e-6, atol=1e-30, equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_activations_saturate_exactly_and_never_overshoot(backend, dtype):
    x = torch.linspace(0, 40, 4001, dtype=dtype, device=backend.device)
    assert torch.equal(ops.tanh(-x), -ops.tanh(x))
    assert ops.tanh(x).max() == ops.sigmoid(x).max() == 1
    large = torch.logspace(3, 38, 71, dtype=dtype, device=backend.device)
    assert (ops.tanh(large) == 1).all()
    for function, top in ((ops.sigmoid, 1), (ops.silu, large), (ops.gelu, large)):
        assert (function(large) == top).all()
        assert (function(-large) == 0).all()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("form", ["none", "tanh"])
def test_gelu_is_accurate_to_a_few_ulps_of_its_input(backend, form, dtype):
    """Not of its result, whose digits PyTorch also loses where the negative side nears 0."""
    sizes = torch.cat([torch.logspace(-30, 30, 300), torch.linspace(0, 20, 1700)])
    x = torch.cat([sizes, -sizes]).to(backend.device, dtype)
    errors = widen(ops.gelu(x, form)) - functional.gelu(widen(x), approximate=form)
    assert (errors.abs() <= 4 * torch.finfo(dtype).eps * widen(x).abs()).all()
    assert_values(ops.gelu(x.new_tensor([torch.nan, torch.inf]), form), [torch.nan, torch.inf])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_every_16_bit_value_converts_and_rounds_as_in_pytorch(backend, dtype):
    x = torch.arange(-(2**15), 2**15, device=backend.device).short().view(dtype)
    for y in (torch.zeros_like(x), x.roll(1), x.roll(2500), x.roll(-3001)):
        torch.testing.assert_close(ops.add(x, y), x + y, rtol=0, atol=0, equal_nan=True)


def test_add_of_nine_dimensions(backend):
    x = torch.randn([2] * 9, device=backend.device)
    assert torch.equal(ops.add(x, x.permute(*range(8, -1, -1))), x + x.permute(*range(8, -1, -1)))


def test_add_promotes_like_pytorch(device):
    half, single = torch.ones(3, device=device).half(), torch.ones(3, device=device)
    for x, y in ((half, single), (half, single[0]), (half[0], single[0]), (half.bfloat16(), half)):
        torch.testing.assert_close(ops.add(x, y), x + y)


def test_softmax_of_a_transposed_view(backend):
    x = torch.arange(6.0, device=backend.device).view(3, 2).t()
    assert_values(ops.softmax(x), [[0.015876, 0.117310, 0.866813]] * 2)
    assert ops.softmax(x).stride() == ops.softmax(x.to("meta")).stride()


def test_logsumexp(backend):
    result, gradient = with_gradient(ops.logsumexp, [[1000, 1000]], backend.device, 1)
    assert_values(result, [1000.6931], 1e-7)
    assert_values(gradient, [[0.5, 0.5]])
    for row, expected in (([-inf, -inf], -inf), ([-inf, -inf, 2], 2), ([inf, 1], inf), ([], -inf)):
        assert_values(ops.logsumexp(torch.tensor([row], device=backend.device), 1), [expected])


@pytest.mark.parametrize("name", ["logsumexp", "softmax"])
def test_rows_with_nan_and_infinity_match_pytorch(backend, name):
    rows = [
        [inf, 100, 1],
        [nan, 1, 2],
        [1, inf, nan],
        [-inf] * 3,
        [-inf, 0, -inf],
        [3e38, 0, -3e38],
    ]
    found = with_gradient(getattr(ops, name), rows, backend.device, 1)
    expected = with_gradient(getattr(torch, name), rows, backend.device, 1)
    torch.testing.assert_close(found, expected, equal_nan=True)


def test_layer_norm_beside_a_large_offset(backend):
    x = torch.tensor([40000.0, 40001, 40002, 40003], device=backend.device)
    assert_values(ops.layer_norm(x), [-1.341635, -0.447212, 0.447212, 1.341635])
    x = 40000 + torch.randn(3, 83, generator=torch.Generator().manual_seed(0)).to(backend.device)
    assert_values(ops.layer_norm(x), functional.layer_norm(widen(x), [83]).tolist(), 1e-5)


@pytest.mark.parametrize("shape", [(71, 19), (2101, 3), (9, 1031)], ids=str)
@pytest.mark.parametrize("wanted", ["weight", "bias"])
def test_layer_norm_sums_one_parameters_gradient_over_several_parts(backend, shape, wanted):
    for dtype, tolerance in backend.only(GRADIENT_TOLERANCES).items():
        make = TensorMaker(backend.device, dtype)
        x, grad, parameter = make(*shape), make(*shape), make(shape[-1]).requires_grad_()
        (found,) = torch.autograd.grad(ops.layer_norm(x, **{wanted: parameter}), parameter, grad)
        factor = functional.layer_norm(widen(x), shape[-1:]) if wanted == "weight" else 1
        assert error(found, (widen(grad) * factor).sum(0), overall=True) <= tolerance


@pytest.mark.parametrize("transposed", [False, True], ids=["by_row", "by_column"])
def test_a_packed_product_has_the_bits_of_a_small_one(device, transposed):
    m, k, n = 1327, 331, 405
    for dtype, tolerance in TOLERANCES.items():
        make = TensorMaker(device, dtype)
        a, b = make(1, m, k), make(1, k, n, scale=k**-0.5)
        if transposed:
            a, b = a.mT.contiguous().mT, b.mT.contiguous().mT
        found = ops.bmm(a, b)
        assert_close(found, widen(a) @ widen(b), tolerance)
        assert same_bits(found[:, -7:], ops.bmm(a[:, -7:], b))


@pytest.mark.parametrize("activation", NAMES)
def test_linear_act_trains_with_one_forward_product_and_the_same_bits(device, activation):
    make = TensorMaker(device, torch.float32)
    x, weight, bias = make(131, 70), make(133, 70).requires_grad_(), make(133)
    with Calls() as calls:
        result = ops.linear_act(x, weight, bias, activation)
        result.sum().backward()
    assert [op for op, _ in calls.seen].count(torch.ops.sensorserve.linear_act.default) == 1
    assert same_bits(result.detach(), ops.linear_act(x, weight.detach(), bias, activation))


@pytest.mark.parametrize("wanted", [0, 1, 2], ids=["x", "weight", "bias"])
def test_linear_act_gives_one_gradient_alone(backend, wanted):
    make = TensorMaker(backend.device, torch.float32)
    tensors = make(2, 5, 7), make(3, 7), make(3)
    leaf = tensors[wanted].requires_grad_()
    (found,) = torch.autograd.grad(ops.linear_act(*tensors, "silu").sum(), leaf)
    (expected,) = torch.autograd.grad(functional.silu(functional.linear(*tensors)).sum(), leaf)
    torch.testing.assert_close(found, expected)


def test_a_long_row_of_equal_terms_does_not_drift(backend):
    x = torch.full([2**20], -1.1, device=backend.device)
    x[0] = 0
    assert_values(ops.logsumexp(x, 0), widen(x).logsumexp(0).item(), 2e-7)
    x = torch.zeros_like(x)
    x[0] = 1000.1
    assert ops.layer_norm(x)[1].item() == pytest.approx(-0.00097656, rel=1e-4)


@pytest.mark.parametrize("route", [with_gradient, transformed])
def test_focal_loss(backend, route):
    targets = torch.tensor([0, 1], device=backend.device)
    result, gradient = route(ops.focal_loss, [0.4228, 0.6925], backend.device, targets)
    assert_values(result, [0.0737, 0.0087], 5e-5)
    assert_values(gradient, [0.5808, -0.0906], 1e-4)
    targets = targets.repeat(2)
    for gamma in (0.0, 0.5, 2.0):
        result, gradient = route(ops.focal_loss, [0, 0, 1, 1], backend.device, targets, gamma=gamma)
        assert_values(result, [0, 25, 75, 0])
        assert_values(
            gradient, [0.75 * (gamma == 0), -25 * gamma, 75 * gamma, -0.25 * (gamma == 0)]
        )
    logits = [-100, -100, 100, 100]
    result, gradient = route(ops.focal_loss_with_logits, logits, backend.device, targets, gamma=0.5)
    assert_values(result, [0, 25, 75, 0])
    assert_values(gradient, [0, -0.25, 0.75, 0])


@pytest.mark.parametrize("route", [with_gradient, transformed])
def test_focal_loss_is_nan_for_what_is_no_probability_or_target(backend, route):
    targets = torch.tensor([1, 0, 1, 0, 0.5, 1], device=backend.device)
    result = route(ops.focal_loss, [1.5, 1.5, -0.1, nan, 0.5, 0.5], backend.device, targets)[0]
    assert result.isnan().tolist() == [True] * 5 + [False]


def test_focal_loss_keeps_the_digits_of_a_small_loss(backend):
    x = torch.logspace(-12, -1, 50, device=backend.device)
    zeros, options = torch.zeros_like(x), {"gamma": 0.0, "alpha": 0.0}
    expected = -(-widen(x)).log1p()
    torch.testing.assert_close(
        widen(ops.focal_loss(x, zeros, **options)), expected, rtol=1e-6, atol=0
    )
    found = ops.focal_loss_with_logits(x.log(), zeros, **options)
    torch.testing.assert_close(widen(found), widen(x.log()).exp().log1p(), rtol=1e-6, atol=0)


def test_focal_loss_from_logits_is_accurate_to_a_few_ulps(backend):
    x = torch.linspace(-20, 20, 4001, device=backend.device)
    found = ops.focal_loss_with_logits(x, torch.zeros_like(x), gamma=0.0, alpha=0.0)
    rtol = 4 * torch.finfo(x.dtype).eps
    torch.testing.assert_close(widen(found), widen(x).exp().log1p(), rtol=rtol, atol=0)


def test_focal_second_derivatives_at_saturation_and_no_gradient_for_targets(device):
    x, targets = (torch.tensor([0.0, 1.0], device=device, requires_grad=True) for _ in range(2))
    loss = ops.focal_loss(x, targets, reduction="sum")
    first, none = torch.autograd.grad(loss, (x, targets), create_graph=True, allow_unused=True)
    assert none is None
    assert_values(torch.autograd.grad(first.sum(), x)[0], [0, 0])


def test_a_16_bit_mean_accumulates_in_float32(backend):
    x = torch.full([70000], 8.0, device=backend.device).half()
    loss = ops.focal_loss_with_logits(x, torch.zeros_like(x), reduction="mean")
    assert_values(loss, 5.998, 1e-3)
    assert ops.focal_loss(x[:0], x[:0], reduction="mean").isnan()


@pytest.mark.parametrize("route", [with_gradient, transformed])
def test_attention_with_extreme_scores(backend, route):
    k, v = (torch.tensor(rows, device=backend.device) for rows in ([[1.0], [2]], [[3.0], [5]]))
    result = route(ops.attention, [[1000], [-1000], [-inf], [nan]], backend.device, k, v)[0]
    assert_values(result, [[5], [3], [0], [nan]])
    assert_values(route(ops.attention, [[1]], backend.device, k[:0], v[:0])[0], [[0]])


def test_attention_never_stores_the_scores(device):
    q = torch.randn(4096, 2, device=device, requires_grad=True)
    with torch.profiler.profile(profile_memory=True, acc_events=True) as profile:
        ops.attention(q, q, q).sum().backward()
    sizes = [max(e.cpu_memory_usage, e.device_memory_usage) for e in profile.events()]
    assert 0 < max(sizes) < 4096 * 4096 / 16


@pytest.mark.parametrize("traced", [False, True], ids=["kernel", "fake"])
@pytest.mark.parametrize(
    ("name", "shapes", "options", "message"),
    [
        ("add", [(2, 3), (2,)], {}, r"y has shape \[2\], which does not broadcast with \[2, 3\]"),
        ("softmax", [(2, 3)], {"dim": 2}, "dim must be between -2 and 1"),
        ("logsumexp", [(2, 3)], {"dim": (1, -1)}, "dim must name .* none twice"),
        ("layer_norm", [()], {}, "x must have at least one dimension"),
        ("focal_loss", [(2, 3), (3,)], {}, r"targets must have shape \[2, 3\]"),
        ("focal_loss", [(2,), (2,)], {"gamma": -1}, "gamma must be at least 0"),
        ("focal_loss", [(2,), (2,)], {"alpha": 2}, "alpha must be between"),
        ("focal_loss", [(2,), (2,)], {"reduction": "max"}, "reduction must be"),
        ("bmm", [(2, 3), (3, 2)], {}, r"a must have shape \[batches, m, k\]"),
        ("bmm", [(1, 2, 3), (1, 2, 3)], {}, r"b must have shape \[1, 3, n\]"),
        ("attention", [(3,), (3,), (3,)], {}, "q must have shape"),
        ("attention", [(2, 3), (4, 5), (4, 5)], {}, r"k must have shape \[4, 3\]"),
        ("attention", [(2, 3), (4, 3), (5, 3)], {}, r"v must have shape \[4, 3\]"),
        ("attention", [(2, 1, 3), (3, 1, 3), (1, 3)], {}, "k has leading dimensions"),
        ("linear_act", [(2, 3), (3, 2), (3,)], {"activation": "elu"}, "weight must have shape"),
        ("linear_act", [(2, 3), (4, 3), (3,)], {"activation": "elu"}, "bias must have shape"),
    ],
)
def test_a_wrong_argument_is_named(device, name, shapes, options, message, traced):
    tensors = [torch.ones(shape, device="meta" if traced else device) for shape in shapes]
    with pytest.raises((RuntimeError, ValueError, IndexError), match=message):
        getattr(ops, name)(*tensors, **options)


@pytest.mark.parametrize("shape", [(2,), (2, 3), ()])
def test_a_wrong_layer_norm_weight_is_named(device, shape):
    with pytest.raises(RuntimeError, match=r"weight must have shape \[3\]"):
        ops.layer_norm(torch.ones(2, 3, device=device), weight=torch.ones(shape, device=device))


@pytest.mark.full
def test_more_than_two_billion_elements(device):
    host = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if (torch.cuda.mem_get_info()[0] if device == "cuda" else host) < 12 * 2**30:
        pytest.skip("it needs 12 GiB of memory")
    x = torch.zeros(2**23 + 3, 256, device=device, dtype=torch.bfloat16)
    x[-1], one = 2, x.new_ones(1, 256)
    assert ops.relu(x)[-2:, -1].tolist() == [0, 2]
    assert ops.add(x, one)[-2:, -1].tolist() == [1, 3]
    assert_values(ops.logsumexp(x, 1)[-2:], [5.545, 7.545], 1e-2)
    assert ops.bmm(x[None], one.t()[None])[0, -2:, 0].tolist() == [0, 512]
    assert ops.fused_mlp(x, [one], [one[0, :1] * 4], "relu")[-2:, 0].tolist() == [4, 516]
