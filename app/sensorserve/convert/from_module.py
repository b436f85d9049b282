"""Turns a module, or a program exported from one, into a model that a file can hold."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from msgspec.structs import replace
from torch import Tensor, nn

from sensorserve.compiler.frontend.export import snapshot
from sensorserve.compiler.graph import Graph, Node
from sensorserve.convert.module_graph import graph_of
from sensorserve.errors import SensorserveError
from sensorserve.inference.backends.runners import CpuRunner
from sensorserve.inference.verify import WrongAnswerError, verify
from sensorserve.model.card import MAX_WINDOW, Column, ModelCard, plain_columns
from sensorserve.model.format.file import Model
from sensorserve.model.format.graph_json import decode_graph, encode_graph, parse_graph
from sensorserve.model.format.network import MAX_SAMPLES, Network, measure_shapes
from sensorserve.model.format.row_independence import check_rows_are_independent
from sensorserve.registry.folder import add_version, check_writable

aten = torch.ops.aten


def save_module(
    module: nn.Module,
    example: Tensor,
    name: str,
    models: Path,
    inputs: Sequence[str] | None,
    outputs: Sequence[str] | None,
) -> Path:
    """Checks the module, writes it as the model's next version, and returns its path."""
    check_writable(models, name)
    try:
        copy = snapshot(module).cpu()
        check_example(example, [*copy.parameters(), *copy.buffers()])
        example = example.detach().cpu()
        model = verified_model(graph_of(copy, example), copy, example)
    except ValueError as error:
        raise SensorserveError(f"The module cannot be served: {error}.") from error
    card = replace(
        model.card,
        inputs=_renamed(model.card.inputs, inputs, "inputs"),
        outputs=_renamed(model.card.outputs, outputs, "outputs"),
    )
    return add_version(models, name, Model(model.network, card))


def check_example(example: Any, weights: Any) -> None:
    """Raises ValueError unless the example is finite and of a served shape, and all is float32."""
    if not isinstance(example, Tensor) or example.dim() not in (2, 3) or example.numel() == 0:
        raise ValueError("its example must be a tensor of [rows, inputs] or [rows, window, inputs]")
    if example.dim() == 3 and example.shape[1] > MAX_WINDOW:
        raise ValueError(f"its window is over {MAX_WINDOW:,} rows")
    for tensor in (example, *(weight for weight in weights if weight.is_floating_point())):
        if tensor.dtype != torch.float32:
            raise ValueError(
                f"the service computes in float32, and it or its example is {tensor.dtype}. "
                "Convert both with .float()"
            )
    if not example.isfinite().all():
        raise ValueError("its example holds NaN or infinity")


def _renamed(columns: list[Column], given: Sequence[str] | None, side: str) -> list[Column]:
    if given is None:
        return columns
    n, names = len(columns), [given] if isinstance(given, str) else list(given)
    if len(names) != n or len({name for name in names if isinstance(name, str) and name}) != n:
        raise SensorserveError(f"The module has {n} {side}, so it needs as many different names.")
    return [replace(column, name=str(name)) for column, name in zip(columns, names, strict=True)]


@torch.no_grad()
def verified_model(graph: Graph, module: Callable[[Tensor], Any], example: Tensor) -> Model:
    """Returns the model as it will be read from its file, once it passes the checks of loading."""
    inputs, outputs = _samples(module, example)
    if example.shape[1:-1] == (1,):  # A window of one row is no window.
        inputs, (x,) = inputs[:, 0], graph.inputs
        x.op, x.args = aten.unsqueeze.default, (Node(), 1)
        graph = Graph([x.args[0]], [x, *graph.calls], graph.outputs)
    text, tensors = encode_graph(_with_float32_rows(graph, outputs.shape[1]))
    network = Network(decode_graph(parse_graph(text), tensors), inputs, outputs)
    measure_shapes(network.graph, inputs)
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
        window=inputs.shape[1] if inputs.dim() == 3 else 1,
        verified=True,
    )
    return Model(network, card)


def _with_float32_rows(graph: Graph, width: int) -> Graph:
    """Makes the last call the output, as [rows, width] in float32."""
    calls, (y,) = list(graph.calls), graph.outputs
    if y.dtype != torch.float32:
        calls.append(y := Node(aten._to_copy.default, (y,), {"dtype": torch.float32}))
    if not calls or y.shape is None or y.shape[1:] != (width,):
        calls.append(y := Node(aten.reshape.default, (y, [-1, width])))
    return Graph(graph.inputs, calls, [y])


def as_rows(y: Any, rows: int) -> Tensor:
    """Returns a module's result as float32 [rows, outputs], or raises ValueError."""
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
        outputs = as_rows(module(inputs.clone()), len(inputs))
    except (RuntimeError, IndexError):  # An embedding takes only some values.
        inputs = torch.cat([given, given[:1]])
        outputs = as_rows(module(inputs.clone()), len(inputs))
    finite = outputs.isfinite().all(1)
    if not finite[: len(given)].all():
        raise ValueError("it gives NaN or infinity for its example")
    return inputs[finite], outputs[finite]
