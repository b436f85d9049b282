"""Defines `torch.ops.sensorserve.*`.

The schemas live here and the kernels in the libraries, so an op exists before its library is loaded
and where none can be. Each op's catch-all kernel loads the library and calls the op again. From
then on the dispatcher goes straight to the compiled kernel.

Each op has two overloads on the same kernels. The default one is what tracers record. It handles
autograd and transforms in the dispatcher, so a recorded graph supports them too, at the price of a
pass through Python. Plain eager calls take `untracked`, which goes straight to the kernel.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, Generic, TypeVar, cast

import torch
from torch import Tensor, is_grad_enabled
from torch.compiler import is_dynamo_compiling
from torch.overrides import has_torch_function

from sensorserve import extension, torch_internals
from sensorserve.ops.gradient import Backward, Gradient, Keep, flatten, has_tangent, tensor_lists
from sensorserve.torch_internals import any_requires_grad, is_recording, pytree

Result = TypeVar("Result")

_library = torch.library.Library("sensorserve", "DEF")


class Op(Generic[Result]):
    """Defines and calls one op, whose first argument is a tensor.

    `fake` checks the arguments and returns empty results. `reference` computes the op in plain
    PyTorch, and runs under transforms, for tangents, in ONNX export and on devices that have no
    library. For `backward` and `keep`, see Gradient. An op without a `backward` is differentiated
    through its reference; that is how backward ops give second derivatives.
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
        self.reference = reference
        self.overload = self._define(schema)
        self.untracked = self._define(schema.replace("(", ".untracked(", 1))
        self._kernel = torch_internals.unwrap_op(self.untracked)
        self._lists = tensor_lists(self.overload)
        self._gradient = Gradient(self.overload, backward, keep) if backward else None
        _library.impl(self.overload, self._autograd, "Autograd", with_keyset=True)
        _library.impl(self.untracked, torch.library.fallthrough_kernel, "Autograd")

    def _define(self, schema: str) -> Any:
        _library.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
        packet, _, overload = schema.partition("(")[0].partition(".")
        op = getattr(getattr(torch.ops.sensorserve, packet), overload or "default")
        _library.impl(op, self._load_or_fall_back, "CompositeExplicitAutograd")
        for key in ("FuncTorchDynamicLayerFrontMode", "Batched"):  # torch.func, and legacy vmap.
            _library.impl(op, self._run_reference, key)
        torch.library.register_fake(op, self._fake, lib=_library)
        return op

    def __call__(self, *arguments: Any) -> Result:
        """Runs the op by the cheapest route that the current tracers and autograd allow."""
        result: Result
        # fx.symbolic_trace and torch.export work through __torch_function__.
        if is_dynamo_compiling() or has_torch_function(arguments) or is_recording():
            result = (self._run_reference if _in_onnx_export() else self.overload)(*arguments)
        elif is_grad_enabled() and any_requires_grad(*arguments):
            result = self._with_gradient(self._kernel, arguments)
        else:
            result = self._kernel(*arguments)
        return result

    def _autograd(self, keys: torch.DispatchKeySet, *arguments: Any) -> Any:
        if has_tangent(flatten(arguments, self._lists)) or _in_onnx_export():
            return self._run_reference(*arguments)
        kernel = partial(torch_internals.redispatch_below_autograd, self.overload, keys)
        if is_grad_enabled() and any_requires_grad(*arguments):
            return self._with_gradient(kernel, arguments)
        return kernel(*arguments)

    def _with_gradient(self, kernel: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
        if self._gradient is None or torch_internals.in_transform():
            return self._run_reference(*arguments)
        return self._gradient.apply(kernel, arguments)

    def _load_or_fall_back(self, *arguments: Any) -> Any:
        tensors = [leaf for leaf in pytree.tree_leaves(arguments) if isinstance(leaf, Tensor)]
        if any(tensor.layout != torch.strided for tensor in tensors):
            raise RuntimeError(f"{self.overload} takes dense tensors only")
        self._fake(*arguments)
        if len({tensor.device for tensor in tensors}) > 1:  # Else the second call would land here.
            raise RuntimeError(f"{self.overload} takes tensors on one device")
        kind = arguments[0].device.type
        if kind in ("cpu", "cuda") and extension.load(cast(extension.DeviceType, kind)).path:
            return self._kernel(*arguments)
        return self._run_reference(*arguments)

    def _run_reference(self, *arguments: Any) -> Any:
        """Runs the reference as a kernel would: in float32 or wider, with contiguous results."""
        with torch_internals.jit_trace_paused():
            fakes = self._fake(*arguments)
        wide = pytree.tree_map_only(
            Tensor, lambda t: t.to(torch.promote_types(t.dtype, torch.float32)), arguments
        )
        with torch.autocast(arguments[0].device.type, enabled=False):
            results = self.reference(*wide)
        return pytree.tree_map(lambda r, fake: r.to(fake.dtype).contiguous(), results, fakes)


def _in_onnx_export() -> bool:
    """Returns whether either ONNX exporter is tracing. Otherwise it leaves torch.onnx unloaded."""
    tracing = torch.compiler.is_exporting() or torch_internals.jit_tracing_state()
    return bool(tracing) and torch.onnx.is_in_onnx_export()
