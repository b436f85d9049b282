"""Detects the PyTorch modes in which an op cannot simply run its kernel."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

_LEGACY_VMAP: Any = torch._C._parse_dispatch_key("VmapMode")


def in_transform() -> bool:
    """Returns whether torch.func is running, or the legacy vmap behind `vectorize=True`."""
    legacy = torch._C._dispatch_tls_is_dispatch_key_included(_LEGACY_VMAP)
    return legacy or torch._C._are_functorch_transforms_active()


def in_onnx_export() -> bool:
    """Returns whether either ONNX exporter is tracing. Otherwise it leaves torch.onnx unloaded."""
    tracing = torch.compiler.is_exporting() or torch._C._get_tracing_state()
    return bool(tracing) and torch.onnx.is_in_onnx_export()


@contextmanager
def jit_trace_paused() -> Iterator[None]:
    """Hides a block from `torch.jit.trace`, which warns about every comparison of sizes."""
    state = torch._C._get_tracing_state()
    torch._C._set_tracing_state(None)  # type: ignore[attr-defined]
    try:
        yield
    finally:
        torch._C._set_tracing_state(state)  # type: ignore[attr-defined]


def has_tangent(values: Sequence[Any]) -> bool:
    """Returns whether any tensor among `values` carries a forward-mode tangent.

    A compiled graph opens its dual level without telling `forward_ad`, and `unpack_dual` would add
    nodes to a trace. So this asks autograd, which calls a function's `jvp` only for a tangent.
    """
    found: list[bool] = []
    _apply_probe(found, *values)
    return bool(found)


class _TangentProbe(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, found: list[bool], *_: Any) -> None:
        ctx.found = found
        ctx.set_materialize_grads(False)

    @staticmethod
    def jvp(ctx: Any, *_: Tensor | None) -> None:
        ctx.found.append(True)


_apply_probe: Any = super(torch.autograd.Function, _TangentProbe).apply
