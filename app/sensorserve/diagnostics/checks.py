"""An op's forward check and gradient check."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

import torch
from torch import Tensor

from sensorserve.diagnostics.compare import error, gradients, upstream, widen, with_gradients
from sensorserve.diagnostics.report import Check, Comparison
from sensorserve.ops.record import Maker, OpRecord, Sample

_STEP = 1e-6


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def check_forward(record: OpRecord, device: str) -> Check:
    """Compares every sample, in every dtype, with the float64 reference."""

    def errors(make: Maker) -> Iterator[float]:
        for sample in record.samples(make):
            yield error(sample.call(record.function), sample.map(widen).call(record.reference))

    return _over_dtypes(record, device, errors)


def check_gradients(record: OpRecord, device: str) -> Check:
    """Runs `torch.autograd.gradcheck`, and compares each dtype's gradients with the reference's.

    gradcheck gives no figure, so max_error is the distance from a float64 central difference.
    """

    def errors(make: Maker) -> Iterator[float]:
        for sample in record.gradient_samples(make):
            expected = gradients(record.reference, sample.map(widen))
            yield from map(error, gradients(record.function, sample), expected)

    check = _over_dtypes(record, device, errors)
    distance = None
    try:
        samples = list(record.gradient_samples(Maker(device, torch.float64)))
        distance = _finite(max(_finite_difference_error(record, sample) for sample in samples))
        for sample in samples:
            _gradcheck(record, with_gradients(sample))
    except Exception as failure:
        reason = f"gradcheck: {_first_line(failure)}"
        return replace(check, passed=False, max_error=distance, reason=reason)
    return replace(check, max_error=distance)


def _gradcheck(record: OpRecord, sample: Sample) -> None:
    def call(*tensors: Tensor) -> Tensor:
        return sample.with_tensors(tensors).call(record.function)

    torch.autograd.gradcheck(call, tuple(sample.tensors()), eps=_STEP, atol=1e-7, rtol=1e-5)


def _finite_difference_error(record: OpRecord, sample: Sample) -> float:
    """Along one seeded direction."""
    ahead, behind = (
        sample.map(lambda tensor, step=step: tensor + step * upstream(tensor)).call(record.function)  # type: ignore[misc]
        for step in (_STEP, -_STEP)
    )
    numerical = ((ahead - behind) / (2 * _STEP) * upstream(ahead)).sum()
    slopes = [(grad * upstream(grad)).sum() for grad in gradients(record.function, sample)]
    return error(torch.stack(slopes).sum(), numerical)


def _over_dtypes(
    record: OpRecord, device: str, errors: Callable[[Maker], Iterable[float]]
) -> Check:
    by_dtype = {}
    for dtype, tolerance in record.tolerances.items():
        try:
            worst = max(errors(Maker(device, dtype)))
            reason = None if worst <= tolerance else f"error {worst:.2g} exceeds {tolerance:.2g}"
        except Exception as failure:  # A kernel that raises has failed; the report goes on.
            worst, reason = math.inf, _first_line(failure)
        by_dtype[dtype_name(dtype)] = Comparison(reason is None, _finite(worst), tolerance, reason)
    reasons = [f"{name}: {each.reason}" for name, each in by_dtype.items() if not each.passed]
    return Check(not reasons, by_dtype["float32"].max_error, by_dtype, "; ".join(reasons) or None)


def _finite(value: float) -> float | None:
    return value if math.isfinite(value) else None


def _first_line(failure: Exception) -> str:
    return str(failure).strip().partition("\n")[0] or type(failure).__name__
