"""Converts a .pt2 file, from `torch.export.save`, into a model."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from sensorserve.compiler.frontend.export import StatefulError, TraceError, ignore_warnings
from sensorserve.convert import from_module
from sensorserve.convert.module_graph import RandomOpError, allowed_graph
from sensorserve.model.format.file import Model, ModelFileError
from sensorserve.model.format.network import BatchSizeError

_EXPORT_CALL = (
    "torch.export.export(module.eval(), (x,), dynamic_shapes=({0: torch.export.Dim.DYNAMIC},))"
)
_WRONG_EXPORT = RandomOpError, StatefulError, BatchSizeError  # That call avoids these.
_MANY_ROWS = 65535  # Some CUDA kernels bound a batch here, with no change in the result.


def read_exported(path: Path) -> Model:
    """Returns the model in a .pt2 file. This unpickles the file."""
    from torch.export.passes import move_to_device_pass

    try:
        with path.open("rb") as file, ignore_warnings():
            program = move_to_device_pass(torch.export.load(file), "cpu")
    except OSError as error:
        raise ModelFileError(f"{path} cannot be read: {error.strerror or error}") from error
    except Exception as error:  # A damaged archive can raise anything.
        reason = str(error).partition("\n")[0][:300]
        raise ModelFileError(
            f"{path} is not a file from torch.export.save that torch {torch.__version__} reads, or "
            f"it calls an op whose plug-in is not installed: {reason}"
        ) from error
    names = program.graph_signature.user_inputs
    traced = [n.meta["val"] for n in program.graph.find_nodes(op="placeholder") if n.name in names]
    fixed = bool(traced) and all(type(size) is int for size in getattr(traced[0], "shape", ()))
    try:
        given: Any = program.example_inputs or ((), {})
        args, kwargs = given
        if len(args) != 1 or kwargs:
            raise ValueError("it must hold an example of its one positional argument")
        from_module.check_example(args[0], program.state_dict.values())
        example = args[0].detach().cpu()
        module = _in_batches(program.module(), len(example) if fixed else None)
        _check_rows_are_unbounded(traced, program.range_constraints)
        return from_module.verified_model(allowed_graph(program), module, example)
    except (ValueError, TraceError) as error:
        fix = f" Export it as {_EXPORT_CALL}." if isinstance(error, _WRONG_EXPORT) else ""
        raise ModelFileError(f"{path} cannot be served: {str(error).rstrip('.')}.{fix}") from error


def _in_batches(module: Callable[[Tensor], Any], size: int | None) -> Callable[[Tensor], Tensor]:
    """Wraps a program that takes exactly `size` rows, or else at least 2, to take any number."""

    def run(x: Tensor) -> Tensor:
        rows = size or max(2, len(x))
        padded = x[torch.arange(-(-len(x) // rows) * rows) % len(x)]
        parts = [from_module.as_rows(module(part), rows) for part in padded.split(rows)]
        return torch.cat(parts)[: len(x)]

    return run


def _check_rows_are_unbounded(traced: list[Any], constraints: dict[Any, Any]) -> None:
    """Refuses a bound on the rows. Without the module, what happens beyond it cannot be tested."""
    for example in traced:
        rows = example.shape[0] if isinstance(example, Tensor) and example.dim() else 0
        bounds = constraints.get(rows.node.expr) if isinstance(rows, torch.SymInt) else None
        if bounds and (bounds.lower > 2 or bounds.upper < _MANY_ROWS):
            raise BatchSizeError(
                f"The graph holds only for {bounds.lower} to {bounds.upper} rows. The module must "
                "not branch on the number of rows, and an export must not bound it."
            )
