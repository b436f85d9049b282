"""The record that describes an op to the diagnostics, the tests and the benchmarks."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree


class Sample:
    """The arguments of one call."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.args = args
        self.kwargs = kwargs

    def call(self, function: Callable[..., Tensor]) -> Tensor:
        return function(*self.args, **self.kwargs)

    def tensors(self) -> list[Tensor]:
        return [v for v in pytree.tree_leaves((self.args, self.kwargs)) if isinstance(v, Tensor)]

    def map(self, change: Callable[[Tensor], Tensor]) -> "Sample":
        args, kwargs = pytree.tree_map_only(Tensor, change, (self.args, self.kwargs))
        return Sample(*args, **kwargs)

    def with_tensors(self, tensors: Iterable[Tensor]) -> "Sample":
        remaining = iter(tensors)
        return self.map(lambda _: next(remaining))


class Maker:
    """Makes seeded normal tensors, with the same values on every device."""

    def __init__(self, device: torch.device | str, dtype: torch.dtype, seed: int = 0) -> None:
        self._device = device
        self._dtype = dtype
        self._generator = torch.Generator().manual_seed(seed)

    def __call__(self, *shape: int, scale: float = 1.0) -> Tensor:
        values = torch.randn(shape, generator=self._generator, dtype=torch.float32) * scale
        return values.to(self._device, self._dtype)


# |result - reference| may be at most tolerance * (1 + |reference|), against float64.
TOLERANCES = {torch.float32: 1e-5, torch.float64: 1e-12}


@dataclass(frozen=True)
class OpRecord:
    name: str
    function: Callable[..., Tensor]
    # Plain PyTorch, with the same signature.
    reference: Callable[..., Tensor]
    # Awkward sizes that reach every path through the kernels.
    samples: Callable[[Maker], Iterable[Sample]]
    # Small, since gradcheck calls the op twice for each element.
    gradient_samples: Callable[[Maker], Iterable[Sample]]
    benchmark: Callable[[Maker], Sample]
    tolerances: Mapping[torch.dtype, float] = field(default_factory=lambda: TOLERANCES)
