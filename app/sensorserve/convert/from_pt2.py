"""Converts a .pt2 file, from `torch.export.save`, into a model."""

import inspect
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from sensorserve.compiler.frontend.export import StatefulError, TraceError, ignore_warnings
from sensorserve.compiler.graph import Graph, Node
from sensorserve.convert import from_module
from sensorserve.convert.from_module import Interface
from sensorserve.convert.matrix_module import MatrixModule, join, split
from sensorserve.convert.module_graph import RandomOpError, allowed_graph
from sensorserve.convert.signature import input_parts, names_by_tensor
from sensorserve.model.card import Column
from sensorserve.model.format.file import Model, ModelFileError
from sensorserve.model.format.network import BatchSizeError, measure_shapes

_WRONG_EXPORT = RandomOpError, StatefulError, BatchSizeError  # Another export avoids these.
_MANY_ROWS = 65535  # Some CUDA kernels bound a batch here, with no change in the result.


def read_exported(
    path: Path, interface: Interface, scaler_for: Callable[[list[Column]], Any] | None = None
) -> Model:
    """Returns the model in a .pt2 file. This unpickles the file.

    `scaler_for` gives the interface's `scaler`, once the inputs and their types are known.
    """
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
    try:
        from_module.check_weights(program.state_dict.values())
        _check_rows_are_unbounded(traced, program.range_constraints)
        module, example, arguments = _module_and_example(program)
        if isinstance(interface.inputs, list) and not isinstance(example, Tensor):
            interface = replace(interface, inputs=names_by_tensor(example, interface.inputs))
        if scaler_for:
            parts = input_parts(example, interface.inputs, arguments or ())
            scaler = scaler_for([column for part in parts for column in part.columns])
            interface = replace(interface, scaler=scaler)
        sizes = [x.shape[0] for x in traced if isinstance(x, Tensor) and x.dim()]
        fixed = next((size for size in sizes if type(size) is int), None)
        wrapped, card, rows = from_module.as_matrix_module(
            module, example, arguments, interface, [fixed] if fixed else from_module.PROBE_ROWS
        )
        graph = allowed_graph(program, partial(_of_one_matrix, wrapped, rows))
        return from_module.verified_model(graph, _in_batches(wrapped, fixed), card, rows)
    except (ValueError, TraceError) as error:
        fix = f" Export it as {_export_call(program)}." if isinstance(error, _WRONG_EXPORT) else ""
        raise ModelFileError(f"{path} cannot be served: {str(error).rstrip('.')}.{fix}") from error


def _export_call(program: Any) -> str:
    """Returns the call of `torch.export.export` that suits the program's arguments."""

    def shapes(value: Any) -> str:
        if isinstance(value, dict):
            return "{" + ", ".join(f"{key!r}: {shapes(v)}" for key, v in value.items()) + "}"
        if isinstance(value, list):
            return f"[{', '.join(map(shapes, value))}]"
        if isinstance(value, tuple):
            return f"({', '.join(map(shapes, value))}{',' * (len(value) == 1)})"
        return "rows" if isinstance(value, Tensor) and value.dim() else "None"

    args, kwargs = program.example_inputs or ((torch.empty(0),), {})
    names = inspect.signature(program.module().forward).parameters if kwargs else ()
    wanted = dict(zip(names, args, strict=False)) | kwargs if kwargs else args
    return (
        f"torch.export.export(module.eval(), args{', kwargs' * bool(kwargs)}, dynamic_shapes="
        f"{shapes(wanted)[:500]}), with rows = {{0: torch.export.Dim.DYNAMIC}} and an example of 2 "
        "rows or more"
    )


def _module_and_example(program: Any) -> tuple[Callable[..., Any], Any, list[str] | None]:
    """Returns the program as a function, its example, and the names of that one's items."""
    given: Any = program.example_inputs or ((), {})
    args, kwargs = given
    if not args and not kwargs:
        raise ValueError("it must hold an example of its arguments")
    module, count = program.module(), len(args)
    if count == 1 and not kwargs:
        return module, args[0], None

    def by_position(*values: Any) -> Any:
        return module(*values[:count], **dict(zip(kwargs, values[count:], strict=True)))

    names = list(inspect.signature(module.forward).parameters)[:count]
    return by_position, (*args, *kwargs.values()), [*names, *kwargs]


def _of_one_matrix(wrapped: MatrixModule, rows: Tensor, graph: Graph) -> Graph:
    """Returns the program's graph between the calls that split its inputs and join its outputs."""
    calls: list[Node] = []

    def add(op: Any, *args: Any, **kwargs: Any) -> Node:
        calls.append(Node(op, args, kwargs))
        return calls[-1]

    x = Node(None, shape=(None, *rows.shape[1:]), dtype=rows.dtype, device=rows.device)
    tensors = split(x, rows.dtype, wrapped.inputs, add)
    new = {graph.inputs[part.position]: y for part, y in zip(wrapped.inputs, tensors, strict=True)}
    for call in graph.calls:
        if not new.keys() >= set(call.sources()):
            raise ValueError("its arguments must be tensors or constants, not dynamic numbers")
        new[call] = call.mapped(lambda leaf: new[leaf] if isinstance(leaf, Node) else leaf)
        calls.append(new[call])
    results = [new.get(graph.outputs[part.position]) for part in wrapped.outputs]
    if None in results:
        raise ValueError("its results must be computed from its inputs")
    output = join(results, wrapped.outputs, wrapped.output_dtype, add)
    whole = Graph([x], calls, [output]).pruned()
    if len(calls) > len(graph.calls):
        measure_shapes(whole, rows)
    return whole


def _in_batches(module: Callable[[Tensor], Any], size: int | None) -> Callable[[Tensor], Tensor]:
    """Wraps a program that takes exactly `size` rows, or else at least 2, to take any number."""

    def run(x: Tensor) -> Tensor:
        rows = size or max(2, len(x))
        padded = x[torch.arange(-(-len(x) // rows) * rows) % len(x)]
        parts = [module(part) for part in padded.split(rows)]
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
