"""Turns a module, or an exported program, into a network that a model file can hold."""

import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from msgspec.structs import replace
from torch import Tensor, nn

from sensorserve.compiler.capture import (
    TraceError,
    export,
    from_exported,
    quiet,
    refuse_if_rows_are_bounded,
    snapshot,
)
from sensorserve.compiler.faithful import check_faithful
from sensorserve.compiler.graph import Graph, Node
from sensorserve.compiler.simplify import simplify
from sensorserve.errors import SensorserveError
from sensorserve.model.card import MAX_WINDOW, Column, ModelCard, plain_columns
from sensorserve.model.file import Model, ModelFileError
from sensorserve.model.repository import add_version, check_writable
from sensorserve.model.runner import CpuRunner
from sensorserve.model.stored.allowed import is_allowed
from sensorserve.model.stored.encoding import decode_graph, encode_graph, parse_graph
from sensorserve.model.stored.independence import check_rows_are_independent
from sensorserve.model.stored.network import MAX_SAMPLES, GraphNetwork, measure_shapes
from sensorserve.model.verify import WrongAnswerError, verify
from sensorserve.ops.plugins import plugin_of

aten = torch.ops.aten

_DYNAMIC = (
    "torch.export.export(module.eval(), (x,), dynamic_shapes=({0: torch.export.Dim.DYNAMIC},))"
)


def save_module(
    module: nn.Module,
    example: Tensor,
    name: str,
    models: Path,
    inputs: Sequence[str] | None,
    outputs: Sequence[str] | None,
) -> Path:
    check_writable(models, name)
    try:
        copy = snapshot(module).cpu()
        _check_example(example, [*copy.parameters(), *copy.buffers()])
        example = example.detach().cpu()
        program = export(snapshot(copy), example)
        graph = _allowed_graph(program)
        check_faithful(snapshot(copy), example, program, graph)
        model = _model(graph, copy, example)
    except ValueError as error:
        raise SensorserveError(f"The module cannot be served: {error}.") from error
    card = replace(
        model.card,
        inputs=_named(model.card.inputs, inputs, "inputs"),
        outputs=_named(model.card.outputs, outputs, "outputs"),
    )
    return add_version(models, name, Model(model.network, card))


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


def _check_example(example: Any, weights: Any) -> None:
    if not isinstance(example, Tensor) or example.dim() not in (2, 3) or example.numel() == 0:
        raise ValueError("its example must be a tensor of [rows, inputs] or [rows, window, inputs]")
    if example.dim() == 3 and example.shape[1] > MAX_WINDOW:
        raise ValueError(f"its window is over {MAX_WINDOW:,} rows")
    for tensor in (example, *(each for each in weights if each.is_floating_point())):
        if tensor.dtype != torch.float32:
            raise ValueError(
                f"the service computes in float32, and it or its example is {tensor.dtype}. "
                "Convert both with .float()"
            )
    if not example.isfinite().all():
        raise ValueError("its example holds NaN or infinity")


def _named(columns: list[Column], given: Sequence[str] | None, side: str) -> list[Column]:
    if given is None:
        return columns
    count = len(columns)
    names = [given] if isinstance(given, str) else list(given)
    if len(names) != count or len({n for n in names if isinstance(n, str) and n}) != count:
        raise SensorserveError(
            f"The module has {count} {side}, so it needs as many different names."
        )
    return [replace(column, name=str(name)) for column, name in zip(columns, names, strict=True)]


@torch.no_grad()
def _model(graph: Graph, module: Callable[[Tensor], Any], example: Tensor) -> Model:
    """Returns the model as a reader will find it, once it has passed a reader's checks."""
    inputs, outputs = _samples(module, example)
    if example.shape[1:-1] == (1,):  # A window of one row is no window.
        inputs, (x,) = inputs[:, 0], graph.inputs
        x.op, x.args = aten.unsqueeze.default, (Node(), 1)
        graph = Graph([x.args[0]], [x, *graph.calls], graph.outputs)
    text, tensors = encode_graph(_ending_in_rows(graph, outputs.shape[1]))
    network = GraphNetwork(decode_graph(parse_graph(text), tensors), inputs, outputs)
    measure_shapes(network.graph, inputs.shape[1:])
    check_rows_are_independent(network)
    try:
        verify(network, CpuRunner(network.graph))
    except WrongAnswerError as error:
        raise ValueError(str(error)) from error
    typical = example.flatten(0, -2).median(0).values.tolist()
    columns = zip(plain_columns("x", len(typical)), typical, strict=True)
    card = ModelCard(
        inputs=[replace(column, typical=value) for column, value in columns],
        outputs=plain_columns("y", outputs.shape[1]),
        window=network.window,
        verified=True,
    )
    return Model(network, card)


def _allowed_graph(program: "torch.export.ExportedProgram") -> Graph:
    """Returns the graph, with any op that a file may not call broken into ones that it may."""
    decompositions: dict[Any, Any] = {}
    while True:
        graph, finish = from_exported(program, dict(decompositions))
        if finish is not None or not isinstance(graph.outputs[0], Node):
            raise ValueError("it must return one tensor, computed from its input")
        if graph.outputs[0].dtype and graph.outputs[0].dtype.is_complex:
            raise ValueError("it must return real numbers")
        graph = simplify(graph)
        others = {
            call.op for call in graph.calls if not is_allowed(call.op) and not plugin_of(call.op)
        }
        if not others:
            return graph
        known = torch.export.default_decompositions()
        new = {op: known[op] for op in others if op in known and op not in decompositions}
        if not new:
            raise ValueError(_why_not(min(others, key=str)))
        decompositions |= new


def _why_not(op: Any) -> str:
    name = str(op) if hasattr(op, "namespace") else getattr(op, "__name__", str(op))
    if torch.Tag.nondeterministic_seeded in getattr(op, "tags", ()):
        return f"it calls {name}, which is random. Dropout must be off in evaluation mode"
    if getattr(op, "namespace", "aten") not in ("aten", "sensorserve", "higher_order"):
        return f"it calls {name}, which no plug-in has given to sensorserve.ops.register"
    return f"it calls {name}, which is not among the ops that a model file may call"


def _ending_in_rows(graph: Graph, width: int) -> Graph:
    """Makes the last call the output, as [rows, width] in float32."""
    calls, (y,) = list(graph.calls), graph.outputs
    if y.dtype != torch.float32:
        calls.append(y := Node(aten._to_copy.default, (y,), {"dtype": torch.float32}))
    if not calls or y.shape is None or y.shape[1:] != (width,):
        calls.append(y := Node(aten.reshape.default, (y, [-1, width])))
    return Graph(graph.inputs, calls, [y])


def _as_rows(y: Any, rows: int) -> Tensor:
    shape = list(y.shape) if isinstance(y, Tensor) else None
    if rows > 1 and not (shape and len(shape) <= 2 and shape[0] == rows and y.numel()):
        raise ValueError(f"for {rows} rows it must return [{rows}, outputs], not {shape}")
    return y.reshape(rows, -1).float()  # type: ignore[no-any-return]


def _samples(module: Callable[[Tensor], Any], example: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the example's rows and others near them, with the module's outputs.

    One row of zeros is a usual example, and alone it would test no weight of the first layer.
    """
    given = example[: MAX_SAMPLES // 2]
    count = max(2, min(MAX_SAMPLES // 2, 2**16 // given[0].numel()))
    spread = example.flatten(0, -2).std(0, correction=0)
    noise = torch.randn(count, *given.shape[1:], generator=torch.Generator().manual_seed(0))
    near = given[torch.arange(count) % len(given)] + noise * torch.where(spread > 0, spread, 1)
    try:
        inputs = torch.cat([given, near])
        outputs = _as_rows(module(inputs.clone()), len(inputs))
    except (RuntimeError, IndexError):  # An embedding takes only some values.
        inputs = torch.cat([given, given[:1]])
        outputs = _as_rows(module(inputs.clone()), len(inputs))
    finite = outputs.isfinite().all(1)
    if not finite[: len(given)].all():
        raise ValueError("it gives NaN or infinity for its example")
    return inputs[finite], outputs[finite]
