"""Registers users' own ops, and finds the modules that register them."""

import contextlib
import importlib
import os
import re
import sys
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from sensorserve.extension.builder import plugin_library
from sensorserve.ops.opinfo.info import TOLERANCES, OpInfo, Sample, TensorMaker
from sensorserve.ops.plugin_reference import is_user_op
from sensorserve.torch_internals import OpOverload, TorchDispatchMode

_Call = tuple[OpOverload, tuple[Any, ...], dict[str, Any]]


@dataclass(frozen=True)
class Plugin:
    """Describes a registered op. `package` is the top-level package that registered it."""

    info: OpInfo
    package: str

    @property
    def torch_ops(self) -> set[OpOverload]:
        """The user's `torch.library` ops that the function calls, as a traced model holds them."""
        return {op for _, calls in self.traces for op, _, _ in calls if is_user_op(op)}

    @property
    def is_one_call(self) -> bool:
        """Whether the function does nothing but call one op."""
        return all(len(calls) == 1 for _, calls in self.traces)

    @cached_property
    def traces(self) -> list[tuple[Sample, list[_Call]]]:
        """Each sample on the meta device, with the calls that the function makes for it."""
        traces = []
        for sample in self.info.samples(TensorMaker("cpu", torch.float32)):
            sample = sample.map(lambda tensor: tensor.to("meta"))
            with _CallTracer() as tracer, contextlib.suppress(RuntimeError):  # If it has no fake.
                sample.call(self.info.function)
            traces.append((sample, tracer.calls))
        return traces


REGISTERED: dict[str, Plugin] = {}


def register(
    name: str,
    function: Callable[..., Tensor],
    *,
    reference: Callable[..., Tensor],
    samples: Callable[[TensorMaker], Iterable[Sequence[Any]]],
    dtypes: Sequence[torch.dtype] = (torch.float32, torch.float64),
    differentiable: int | None = None,
) -> None:
    """Has your op checked and timed in /health/ops, and lets a model file call it.

    `reference` computes the same in plain PyTorch. `samples(make)` returns the arguments of some
    calls, where `make(*shape, scale=1)` gives a seeded normal tensor; the largest is also timed.
    `differentiable` is how many of the leading tensors have a gradient, if not all.
    """
    from sensorserve.ops.opinfo.table import OPS  # It imports the package that imports this.

    package = _caller_globals()["__name__"].partition(".")[0]
    if not re.fullmatch(r"[A-Za-z_]\w{0,63}", name, re.ASCII):
        raise ValueError(f"name must be up to 64 letters, digits and underscores, not {name!r}")
    if name in OPS or (name in REGISTERED and REGISTERED[name].package != package):
        raise ValueError(f"There is an op {name!r} already")
    if torch.float32 not in dtypes or not set(dtypes) <= TOLERANCES.keys():
        raise ValueError("dtypes must hold float32, and may hold float64, float16 and bfloat16")

    def calls(make: TensorMaker) -> list[Sample]:
        given = list(samples(make))
        if not given or not all(isinstance(arguments, tuple | list) for arguments in given):
            raise TypeError("samples must return a tuple of arguments for each call, at least one")
        return [Sample(*arguments) for arguments in given]

    info = OpInfo(
        name,
        function,
        reference,
        calls,
        lambda make: [min(calls(make), key=lambda sample: _size(sample) or float("inf"))],
        lambda make, _: max(calls(make), key=_size),
        differentiable=differentiable,
        dtypes=tuple(dtypes),
    )
    REGISTERED[name] = Plugin(info, package)


def load_extension(name: str, sources: Sequence[str | os.PathLike[str]]) -> Any:
    """Builds C++ and CUDA sources through the kernel cache, and returns `torch.ops.<name>`.

    Paths are relative to the calling file. The .cu files are built only where there is a GPU.
    """
    folder = Path(_caller_globals().get("__file__", "./interactive")).parent
    plugin_library.load(name, [folder / source for source in sources])
    return getattr(torch.ops, name)


def plugin_modules() -> list[str]:
    """Names the modules that register ops, without importing any."""
    listed = os.environ.get("SENSORSERVE_PLUGINS", "").replace(",", " ").split()
    installed = sorted(entry.module for entry in entry_points(group="sensorserve.ops"))
    return list(dict.fromkeys(listed + installed))


def import_plugins() -> list[str]:
    """Imports every plug-in into this process, and returns a message for each that fails."""
    failures = []
    for module in plugin_modules():
        try:
            importlib.import_module(module)
        except Exception as error:
            cause = f"{type(error).__name__}: {error}"
            failures.append(f"The plug-in {module} does not import: {cause}")
    return failures


def plugins_of(op: object) -> list[Plugin]:
    """Returns the plug-ins whose functions call this `torch.library` op."""
    if not is_user_op(op):
        return []
    return [plugin for plugin in list(REGISTERED.values()) if op in plugin.torch_ops]


def plugin_of(op: object) -> Plugin | None:
    """Returns the first plug-in whose function calls this `torch.library` op, or None."""
    return next(iter(plugins_of(op)), None)


def _caller_globals() -> dict[str, Any]:
    return sys._getframe(2).f_globals


def _size(sample: Sample) -> int:
    return sum(tensor.numel() for tensor in sample.tensors())


class _CallTracer(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.calls: list[_Call] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.calls.append((func, args, kwargs or {}))
        return func(*args, **(kwargs or {}))
