"""Users' own ops: registering them, and finding the modules that do."""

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
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode

from sensorserve.extension.builder import plugin_library
from sensorserve.ops.opinfo.info import TOLERANCES, Maker, OpRecord, Sample


@dataclass(frozen=True)
class Plugin:
    """A registered op. `package` is the top-level package that registered it."""

    record: OpRecord
    package: str

    @property
    def torch_ops(self) -> set[OpOverload]:
        """The ops of its own that its function calls, which is what a traced model holds."""
        return {op for _, calls in self._traces for op, _ in calls if _is_foreign(op)}

    @cached_property
    def is_one_call(self) -> bool:
        """Whether its function only passes its arguments on, so the reference takes the op's."""
        return all(
            len(calls) == 1
            and not sample.kwargs
            and len(calls[0][1]) == len(sample.args)
            and all(map(_same, calls[0][1], sample.args))
            for sample, calls in self._traces
        )

    @cached_property
    def _traces(self) -> list[tuple[Sample, list[tuple[OpOverload, Any]]]]:
        traces = []
        for sample in self.record.samples(Maker("cpu", torch.float32)):
            sample = sample.map(lambda tensor: tensor.to("meta"))
            with _Calls() as calls, contextlib.suppress(RuntimeError):  # It may have no fake.
                sample.call(self.record.function)
            traces.append((sample, calls.seen))
        return traces


REGISTERED: dict[str, Plugin] = {}


def register(
    name: str,
    function: Callable[..., Tensor],
    *,
    reference: Callable[..., Tensor],
    samples: Callable[[Maker], Iterable[Sequence[Any]]],
    dtypes: Sequence[torch.dtype] = (torch.float32, torch.float64),
    differentiable: int | None = None,
) -> None:
    """Has your op checked and timed in /health/ops, and lets a model file call it.

    `reference` computes the same in plain PyTorch. `samples(make)` returns the arguments of some
    calls, where `make(*shape, scale=1)` gives a seeded normal tensor; the largest is also timed.
    `differentiable` is how many of the leading tensors have a gradient, if not all.
    """
    from sensorserve.ops.opinfo.table import OPS  # It imports the package that imports this.

    package = _caller()["__name__"].partition(".")[0]
    if not re.fullmatch(r"[A-Za-z_]\w{0,63}", name, re.ASCII):
        raise ValueError(f"name must be up to 64 letters, digits and underscores, not {name!r}")
    if name in OPS or (name in REGISTERED and REGISTERED[name].package != package):
        raise ValueError(f"There is an op {name!r} already")
    if torch.float32 not in dtypes or not set(dtypes) <= TOLERANCES.keys():
        raise ValueError("dtypes must hold float32, and may hold float64, float16 and bfloat16")

    def calls(make: Maker) -> list[Sample]:
        given = list(samples(make))
        if not given or not all(isinstance(each, tuple | list) for each in given):
            raise TypeError(
                "samples must return a tuple of arguments for each of one or more calls"
            )
        return [Sample(*each) for each in given]

    record = OpRecord(
        name,
        function,
        reference,
        calls,
        lambda make: [min(calls(make), key=lambda sample: _size(sample) or float("inf"))],
        lambda make, _: max(calls(make), key=_size),
        differentiable=differentiable,
        dtypes=tuple(dtypes),
    )
    REGISTERED[name] = Plugin(record, package)


def load_extension(name: str, sources: Sequence[str | os.PathLike[str]]) -> Any:
    """Builds C++ and CUDA sources through the kernel cache, and returns `torch.ops.<name>`.

    Paths are relative to the calling file. The .cu files are built only where there is a GPU.
    """
    folder = Path(_caller().get("__file__", "./interactive")).parent
    plugin_library.load(name, [folder / source for source in sources])
    return getattr(torch.ops, name)


def plugin_modules() -> list[str]:
    """Names the modules that register ops, without importing any."""
    listed = os.environ.get("SENSORSERVE_PLUGINS", "").replace(",", " ").split()
    installed = sorted(each.module for each in entry_points(group="sensorserve.ops"))
    return list(dict.fromkeys(listed + installed))


def import_plugins() -> list[str]:
    """Imports every plug-in into this process, and returns a sentence on each that fails."""
    faults = []
    for module in plugin_modules():
        try:
            importlib.import_module(module)
        except Exception as error:
            faults.append(f"The plug-in {module} does not import: {type(error).__name__}: {error}")
    return faults


def plugin_of(op: object) -> Plugin | None:
    if not _is_foreign(op):
        return None
    return next((each for each in REGISTERED.values() if op in each.torch_ops), None)


def _caller() -> dict[str, Any]:
    return sys._getframe(2).f_globals


def _is_foreign(op: object) -> bool:
    return isinstance(op, OpOverload) and op.namespace not in (
        "aten",
        "prim",
        "prims",
        "sensorserve",
    )


def _size(sample: Sample) -> int:
    return sum(tensor.numel() for tensor in sample.tensors())


def _same(a: Any, b: Any) -> bool:
    return a is b if isinstance(a, Tensor) or isinstance(b, Tensor) else bool(a == b)


class _Calls(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.seen: list[tuple[OpOverload, Any]] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.seen.append((func, (*args, *(kwargs or {}).values())))
        return func(*args, **(kwargs or {}))
