"""Converts a .pt2 file, from `torch.export.save`, into a model."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from sensorserve.compiler.frontend.export import (
    TraceError,
    quiet,
    refuse_if_rows_are_bounded,
)
from sensorserve.convert.from_module import (
    _allowed_graph,
    _as_rows,
    _check_example,
    _model,
)
from sensorserve.model.format.file import Model, ModelFileError

_DYNAMIC = (
    "torch.export.export(module.eval(), (x,), dynamic_shapes=({0: torch.export.Dim.DYNAMIC},))"
)


def read_exported(path: Path) -> Model:
    """Returns the model in a .pt2 file. This unpickles the file."""
    from torch.export.passes import move_to_device_pass

    try:
        with path.open("rb") as file, quiet():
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
        _check_example(args[0], program.state_dict.values())
        example = args[0].detach().cpu()
        module = _in_batches(program.module(), len(example) if fixed else None)
        refuse_if_rows_are_bounded(program)
        return _model(_allowed_graph(program), module, example)
    except (ValueError, TraceError) as error:
        fixable = re.search("random|keeps state|fails for|holds only", str(error))
        hint = f" Export it as {_DYNAMIC}." if fixable else ""
        raise ModelFileError(f"{path} cannot be served: {str(error).rstrip('.')}.{hint}") from error


def _in_batches(module: Callable[[Tensor], Any], size: int | None) -> Callable[[Tensor], Tensor]:
    """Lets an exported program take any number of rows, though it takes just `size`, or over 1."""

    def run(x: Tensor) -> Tensor:
        rows = size or max(2, len(x))
        filled = x[torch.arange(-(-len(x) // rows) * rows) % len(x)]
        return torch.cat([_as_rows(module(part), rows) for part in filled.split(rows)])[: len(x)]

    return run
