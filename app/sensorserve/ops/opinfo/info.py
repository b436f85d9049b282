"""Defines OpInfo, which describes an op to the diagnostics, the tests and the benchmarks."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from sensorserve.torch_internals import pytree

# The largest |result - reference| / (1 + |reference|) allowed, against float64. The 16-bit ones are
# twice the error of one correct rounding, so they fail an op that accumulates in 16 bits.
TOLERANCES = {
    torch.float32: 1e-5,
    torch.float64: 1e-12,
    torch.float16: 2**-10,
    torch.bfloat16: 2**-7,
}
# The same for a gradient, dividing by 1 + its largest |reference|. A backward pass made of
# several kernels rounds between them.
GRADIENT_TOLERANCES = TOLERANCES | {torch.float16: 2**-8, torch.bfloat16: 2**-5}


class Sample:
    """Holds the arguments of one call."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.args = args
        self.kwargs = kwargs

    def call(self, function: Callable[..., Tensor]) -> Tensor:
        """Calls the function with these arguments."""
        return function(*self.args, **self.kwargs)

    def tensors(self) -> list[Tensor]:
        """Returns the tensors among the arguments, in order, including those in lists."""
        return [v for v in pytree.tree_leaves((self.args, self.kwargs)) if isinstance(v, Tensor)]

    def map(self, change: Callable[[Tensor], Tensor]) -> "Sample":
        """Returns a copy with `change` applied to each tensor."""
        args, kwargs = pytree.tree_map_only(Tensor, change, (self.args, self.kwargs))
        return Sample(*args, **kwargs)

    def with_tensors(self, tensors: Iterable[Tensor]) -> "Sample":
        """Returns a copy whose first floating-point tensors are replaced by `tensors`, in order."""
        remaining = iter(tensors)
        return self.map(lambda old: next(remaining, old) if old.is_floating_point() else old)


class TensorMaker:
    """Makes seeded normal tensors, with the same values on every device."""

    def __init__(self, device: torch.device | str, dtype: torch.dtype, seed: int = 0) -> None:
        self._device = device
        self._dtype = dtype
        self._generator = torch.Generator().manual_seed(seed)

    def __call__(self, *shape: int, scale: float = 1.0) -> Tensor:
        """Returns the next tensor, with standard deviation `scale`."""
        values = torch.randn(shape, generator=self._generator, dtype=torch.float32) * scale
        return values.to(self._device, self._dtype)


@dataclass(frozen=True)
class OpInfo:
    """Describes one op: its function, its reference, and sample arguments."""

    name: str
    function: Callable[..., Tensor]
    # Plain PyTorch with the same signature, as a user would write it. It is timed too.
    reference: Callable[..., Tensor]
    # Awkward sizes that reach every path through the kernels.
    samples: Callable[[TensorMaker], Iterable[Sample]]
    # Small, since gradcheck calls the op twice for each element.
    gradient_samples: Callable[[TensorMaker], Iterable[Sample]]
    # A typical call with this many rows: `benchmark_rows` for timing, and 0 for an empty batch.
    batch: Callable[[TensorMaker, int], Sample]
    benchmark_rows: int = 1024
    # How many of the leading tensors have a gradient, if not all.
    differentiable: int | None = None
    autocast: Literal["narrow", "widen"] | None = None
    triton: bool = False
    # False if the reference interprets its arguments, or has time steps that Inductor would unroll.
    inductor: bool = True
    dtypes: tuple[torch.dtype, ...] = tuple(TOLERANCES)
    # The floating-point operations of a call, for an op that arithmetic limits rather than memory.
    flops: Callable[[Sample], int] | None = None

    def benchmark(self, make: TensorMaker) -> Sample:
        """Returns the call that is timed."""
        return self.batch(make, self.benchmark_rows)

    def inputs(self, sample: Sample) -> list[Tensor]:
        """Returns the sample's tensors that have a gradient."""
        leading = sample.tensors()[: self.differentiable]
        return [tensor for tensor in leading if tensor.is_floating_point()]
