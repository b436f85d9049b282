"""Checks an op's results and gradients against its float64 reference."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from sensorserve.diagnostics.compare import error, gradients, upstream, widen, with_gradients
from sensorserve.diagnostics.report import Check, Comparison
from sensorserve.diagnostics.verdict import NoVerdictError, reason_for
from sensorserve.ops.opinfo.info import GRADIENT_TOLERANCES, TOLERANCES, OpInfo, Sample, TensorMaker
from sensorserve.ops.plugin_reference import call_reference
from sensorserve.ops.plugins import REGISTERED

_STEP = 1e-6
_MAX_JACOBIAN_INPUTS = 2000  # With more inputs than this, gradcheck tries random directions.


def check_forward(
    op: OpInfo, device: str, tolerances: Mapping[torch.dtype, float] = TOLERANCES
) -> Check:
    """Compares every sample, in every dtype, with the float64 reference."""
    compared = 0

    def errors(sample: Sample) -> Iterator[float]:
        nonlocal compared
        before = sample.map(Tensor.clone)
        result, wide = sample.call(op.function), before.map(widen)
        if not isinstance(result, Tensor):
            raise TypeError("it must return one tensor. Register a function for each result")
        if not all(map(_same_values, sample.tensors(), before.tensors())):
            raise TypeError("it changes its arguments")
        expected = call_reference(op, wide) if op.name in REGISTERED else wide.call(op.reference)
        floats = [tensor.dtype for tensor in sample.tensors() if tensor.is_floating_point()]
        dtype = [*floats, torch.float32][0] if expected.is_floating_point() else expected.dtype
        if result.dtype != dtype:
            raise TypeError(f"the result is {result.dtype}")
        if result.device.type == torch.device(device).type:
            compared += int(expected.isfinite().sum())
        yield error(result, expected)

    check = _check_all_samples(op, device, tolerances, errors)
    if check.passed and not compared:
        reason = f"no sample gives a finite value on {device}, so nothing was compared"
        unproven = {
            name: replace(comparison, passed=False, max_error=None, reason=reason)
            for name, comparison in check.by_dtype.items()
        }
        return Check(False, None, unproven, reason)
    return check


def compare_gradients(
    op: OpInfo, device: str, tolerances: Mapping[torch.dtype, float] = GRADIENT_TOLERANCES
) -> Check:
    """Compares every sample's gradients, in every dtype, with the float64 reference's."""

    def errors(sample: Sample) -> Iterator[float]:
        results = gradients(op, op.function, sample)
        expected = gradients(op, op.reference, sample.map(widen))
        return (error(a, b, overall=True) for a, b in zip(results, expected, strict=True))

    return _check_all_samples(op, device, tolerances, errors)


def check_gradients(op: OpInfo, device: str) -> Check:
    """Runs `torch.autograd.gradcheck` as well as `compare_gradients`.

    gradcheck gives no figure, so max_error is the distance from a float64 central difference.
    """
    check, distance = compare_gradients(op, device), None
    if torch.float64 not in op.dtypes:
        return check
    try:
        samples = list(op.gradient_samples(TensorMaker(device, torch.float64)))
        distance = _finite_or_none(max(_finite_difference_error(op, sample) for sample in samples))
        for sample in samples:
            function, inputs = as_function(op, sample)
            large = sum(map(Tensor.numel, inputs)) > _MAX_JACOBIAN_INPUTS
            if check.passed or not large:  # On a failure, fast mode computes the whole Jacobian.
                options: dict[str, Any] = {"eps": _STEP, "atol": 1e-7, "rtol": 1e-5}
                torch.autograd.gradcheck(function, inputs, fast_mode=large, **options)
    except Exception as failure:
        reason = f"gradcheck: {_reason(failure, device, found_wrong=not check.passed)}"
        return replace(check, passed=False, max_error=distance, reason=reason)
    return replace(check, max_error=distance)


def as_function(op: OpInfo, sample: Sample) -> tuple[Callable[..., Tensor], tuple[Tensor, ...]]:
    """Returns the call as a function of its differentiable inputs alone, and those inputs."""

    def function(*tensors: Tensor) -> Tensor:
        return sample.with_tensors(tensors).call(op.function)

    return function, tuple(op.inputs(with_gradients(op, sample)))


def _finite_difference_error(op: OpInfo, sample: Sample) -> float:
    """Returns the gradient's error against a central difference along one seeded direction."""
    function, inputs = as_function(op, sample)
    ahead, behind = (
        function(*(x + step * upstream(x) for x in inputs)) for step in (_STEP, -_STEP)
    )
    numerical = ((ahead - behind) / (2 * _STEP) * upstream(ahead)).sum()
    slopes = [(grad * upstream(grad)).sum() for grad in gradients(op, op.function, sample)]
    return error(torch.stack(slopes).sum(), numerical)


def _check_all_samples(
    op: OpInfo,
    device: str,
    tolerances: Mapping[torch.dtype, float],
    errors: Callable[[Sample], Iterable[float]],
) -> Check:
    by_dtype: dict[str, Comparison] = {}
    for dtype, tolerance in tolerances.items():
        if dtype not in op.dtypes:
            continue
        found = []
        try:
            for sample in op.samples(TensorMaker(device, dtype)):
                found.append(max(errors(sample)))
            worst = max(found)
            reason = None if worst <= tolerance else f"error {worst:.2g} exceeds {tolerance:.2g}"
        except Exception as failure:  # A kernel that raises has failed; the report goes on.
            passed = [*(e <= tolerance for e in found), *(c.passed for c in by_dtype.values())]
            worst, reason = math.inf, _reason(failure, device, found_wrong=not all(passed))
        name = str(dtype).removeprefix("torch.")
        by_dtype[name] = Comparison(reason is None, _finite_or_none(worst), tolerance, reason)
    reasons = [f"{name}: {result.reason}" for name, result in by_dtype.items() if not result.passed]
    return Check(not reasons, by_dtype["float32"].max_error, by_dtype, "; ".join(reasons) or None)


def _same_values(a: Tensor, b: Tensor) -> bool:
    return torch.equal(a, b) or error(a, b) == 0  # The second lets NaN equal NaN.


def _finite_or_none(value: float) -> float | None:
    return value if math.isfinite(value) else None


def _reason(failure: Exception, device: str, *, found_wrong: bool) -> str:
    """Does what `reason_for` does, but a wrong result is a verdict whatever comes after it."""
    try:
        return reason_for(failure, device)
    except NoVerdictError as cause:
        if not found_wrong:
            raise
        return f"a result was wrong, and then the check {cause}"
