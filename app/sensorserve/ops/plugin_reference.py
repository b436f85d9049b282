"""Calls a plug-in's reference, and makes sure that it is independent of the kernel."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from sensorserve.errors import SensorserveError
from sensorserve.ops.opinfo.info import OpInfo, Sample
from sensorserve.torch_internals import OpOverload, TorchDispatchMode

_BUILT_IN_NAMESPACES = "aten", "prim", "prims", "profiler", "sensorserve"
# Through these, NumPy, ctypes or Triton could run the kernel's own code unseen.
_RAW_ACCESS = Tensor.numpy, Tensor.__array__, Tensor.__dlpack__, Tensor.data_ptr


class PluginError(SensorserveError, ValueError):
    """A plug-in's op cannot be checked, or differs from its reference."""


def is_user_op(op: object) -> bool:
    """Returns whether this is a `torch.library` op that is neither PyTorch's nor ours."""
    return isinstance(op, OpOverload) and op.namespace not in _BUILT_IN_NAMESPACES


def call_reference(info: OpInfo, sample: Sample) -> Tensor:
    """Returns the reference's result, or raises PluginError if it is not plain PyTorch.

    Every call is watched, since a reference may turn to the kernel only for some arguments.
    """
    if torch.compiler.is_exporting():
        return sample.call(info.reference)
    sample, escapes = sample.map(Tensor.clone), list[str]()
    if info.reference is info.function:
        escapes.append("is the registered function itself")
    try:
        with _PythonWatch(escapes), UserOpHook(lambda op, *_: _stop(escapes, f"calls {op}")):
            result = None if escapes else sample.call(info.reference)
    except PluginError:
        if not escapes:
            raise
    if escapes:  # Also if the reference caught the exception.
        raise PluginError(
            f"the reference of {info.name!r} {escapes[0]}, so it proves nothing. "
            "Register a reference in plain PyTorch"
        )
    if not isinstance(result, Tensor):
        raise PluginError(f"the reference of {info.name!r} must return one tensor")
    return result


class UserOpHook(TorchDispatchMode):
    """Calls `instead(op, args, kwargs)` in the place of each user's op, within a `with` block."""

    def __init__(self, instead: Callable[[OpOverload, Any, Any], Any]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._instead = instead

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if is_user_op(func):
            return self._instead(func, args, kwargs or {})
        return func(*args, **(kwargs or {}))


class _PythonWatch(TorchFunctionMode):
    """Stops raw access to a tensor, and users' composite ops, which a dispatch mode never sees."""

    def __init__(self, escapes: list[str]) -> None:
        self._escapes = escapes

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _RAW_ACCESS:
            _stop(self._escapes, f"computes outside PyTorch, through {func.__name__}()")
        overloads = func.overloads() if hasattr(func, "overloads") else ()
        if is_user_op(getattr(func, overloads[0]) if overloads else func):
            _stop(self._escapes, f"calls {func}")
        return func(*args, **(kwargs or {}))


def _stop(escapes: list[str], how: str) -> None:
    escapes.append(how)
    raise PluginError(how)
