"""Defines `torch.ops.sensorserve.*`.

The schemas live here and the kernels in the libraries, so an op exists before its library is loaded
and where none can be. Each op's catch-all kernel loads the library and calls the op again. From
then on the dispatcher goes straight to the compiled kernel.
"""

from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor

from sensorserve import extension

Op = Callable[..., Any]

_library = torch.library.Library("sensorserve", "DEF")


def define(schema: str, *, fake: Op, reference: Op) -> Op:
    """Defines an op whose first argument is a tensor.

    `fake` checks the arguments and returns empty results. `reference` computes the op in plain
    PyTorch, and runs on devices that have no library.
    """
    name = _library.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    op: Op = getattr(torch.ops.sensorserve, name).default

    def load_or_fall_back(first: Tensor, *rest: Any) -> Any:
        for argument in (first, *rest):
            for tensor in argument if isinstance(argument, list) else [argument]:
                if isinstance(tensor, Tensor) and tensor.layout != torch.strided:
                    raise RuntimeError(f"{name} takes dense tensors, not {tensor.layout}")
        fake(first, *rest)
        kind = first.device.type
        if kind in ("cpu", "cuda") and extension.load(cast(extension.Kind, kind)).path:
            return op(first, *rest)
        with torch.autocast(kind, enabled=False):
            return reference(first, *rest)

    _library.impl(name, load_or_fall_back, "CompositeExplicitAutograd")
    torch.library.register_fake(f"sensorserve::{name}", fake, lib=_library)
    return op


def define_gradient(op: Op, backward: Op, setup_context: Op) -> None:
    torch.library.register_autograd(
        cast(Any, op), backward, setup_context=setup_context, lib=_library
    )
