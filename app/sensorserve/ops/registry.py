"""Defines `torch.ops.sensorserve.*`.

The schemas live here and the kernels in the libraries, so an op exists before its library is loaded
and where none can be. Each op's catch-all kernel loads the library and calls the op again. From
then on the dispatcher goes straight to the compiled kernel.

Each op has two overloads on the same kernels. The default one has autograd, which passes every call
through Python, and is what compilers trace. Eager calls take `untracked`, which has none.
"""

from collections.abc import Callable
from typing import Any, Generic, TypeVar, cast

import torch
from torch import Tensor, is_grad_enabled
from torch._C import (
    _any_requires_grad,
    _are_functorch_transforms_active,
)
from torch.autograd import forward_ad
from torch.compiler import is_compiling
from torch.utils import _pytree as pytree

from sensorserve import extension
from sensorserve.ops.gradient import Backward, Gradient, Keep

Result = TypeVar("Result")

_library = torch.library.Library("sensorserve", "DEF")


class Op(Generic[Result]):
    """An op whose first argument is a tensor.

    `fake` checks the arguments and returns empty results. `reference` computes the op in plain
    PyTorch, and runs on devices that have no library. For `backward` and `keep`, see Gradient.
    An op without a `backward` is differentiated through its reference; that is how backward ops
    give second derivatives.
    """

    def __init__(
        self,
        schema: str,
        *,
        fake: Callable[..., Any],
        reference: Callable[..., Any],
        backward: Backward | None = None,
        keep: Keep | None = None,
    ) -> None:
        self._fake = fake
        self._reference = reference
        self.overload = self._define(schema)
        self.untracked = self._define(schema.replace("(", ".untracked(", 1))
        _library.impl(self.untracked, torch.library.fallthrough_kernel, "Autograd")
        self._kernel = self.untracked._op  # What calling the overload calls.
        self._with_gradient: Callable[..., Any] = self._run_reference
        if backward is not None:
            gradient = Gradient(self.overload, self._kernel, backward, keep, _library)
            self._with_gradient = gradient.apply

    def _define(self, schema: str) -> Any:
        _library.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
        packet, _, overload = schema.partition("(")[0].partition(".")
        op = getattr(getattr(torch.ops.sensorserve, packet), overload or "default")
        _library.impl(op, self._load_or_fall_back, "CompositeExplicitAutograd")
        torch.library.register_fake(op, self._fake, lib=_library)
        return op

    def __call__(self, *arguments: Any) -> Result:
        result: Result
        if is_compiling():
            result = self.overload(*arguments)
        elif forward_ad._current_level >= 0 or _are_functorch_transforms_active():
            result = self._run_reference(
                *arguments
            )  # The kernels know nothing of tangents or vmap.
        elif is_grad_enabled() and _any_requires_grad(*arguments):
            result = self._with_gradient(*arguments)
        else:
            result = self._kernel(*arguments)
        return result

    def _load_or_fall_back(self, *arguments: Any) -> Any:
        tensors = [each for each in pytree.tree_leaves(arguments) if isinstance(each, Tensor)]
        if any(tensor.layout != torch.strided for tensor in tensors):
            raise RuntimeError(f"{self.overload} takes dense tensors only")
        self._fake(*arguments)
        if len({tensor.device for tensor in tensors}) > 1:  # Else the second call would land here.
            raise RuntimeError(f"{self.overload} takes tensors on one device")
        kind = arguments[0].device.type
        if kind in ("cpu", "cuda") and extension.load(cast(extension.Kind, kind)).path:
            return self._kernel(*arguments)
        return self._run_reference(*arguments)

    def _run_reference(self, *arguments: Any) -> Any:
        """Runs the reference as a kernel would: in float32 or wider, with contiguous results."""
        like = self._fake(*arguments)
        wide = pytree.tree_map_only(
            Tensor, lambda t: t.to(torch.promote_types(t.dtype, torch.float32)), arguments
        )
        with torch.autocast(arguments[0].device.type, enabled=False):
            results = self._reference(*wide)
        return pytree.tree_map(lambda r, fake: r.to(fake.dtype).contiguous(), results, like)
