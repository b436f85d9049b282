"""Turns a module, or a program exported from one, into a model that a file can hold."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
from msgspec.structs import replace
from torch import Tensor, nn

from sensorserve.common.durations import parse_duration
from sensorserve.compiler.frontend.export import snapshot
from sensorserve.compiler.frontend.faithful import in_float64
from sensorserve.compiler.graph import Graph, Node
from sensorserve.compiler.origin import at, origin_of_error
from sensorserve.compiler.runtime.compiled import Interpreter
from sensorserve.convert import signature
from sensorserve.convert.example import described, scaled_example, scaler_names, with_scaler
from sensorserve.convert.matrix_module import MatrixModule
from sensorserve.convert.module_graph import graph_of
from sensorserve.convert.samples import GIVEN_SAMPLES, module_parts, sample_rows
from sensorserve.errors import SensorserveError
from sensorserve.inference.backends.runners import CpuRunner
from sensorserve.inference.loading.verify import WrongAnswerError, verify
from sensorserve.model.card import MAX_WHOLE_FLOAT32, Column, ModelCard, plain_columns
from sensorserve.model.format.file import Model
from sensorserve.model.format.graph_json import decode_graph, encode_graph, parse_graph
from sensorserve.model.format.network import Network, measure_shapes, rows_at_once
from sensorserve.model.format.parts import in_parts
from sensorserve.model.format.row_independence import check_rows_are_independent
from sensorserve.model.format.whole_numbers import with_whole_numbers
from sensorserve.registry.folder import check_writable
from sensorserve.registry.open import own_live_card
from sensorserve.registry.promotion import publish
from sensorserve.registry.safeguards import with_sentinels_of

PROBE_ROWS = 7, 11  # A result's first dimension is taken for the rows if it follows these.


@dataclass(frozen=True, kw_only=True)
class Interface:
    """What `sensorserve.save` is told about a module's readings and results."""

    inputs: Any = None
    outputs: Any = None
    period: str | float | timedelta | None = None
    missing: Iterable[float] | float | Mapping[str, Iterable[float] | float] | None = None
    scaler: Any = None
    fill_missing: bool = True

    @property
    def seconds(self) -> float | None:
        """The period."""
        return _seconds(self.period)

    @property
    def shared_sentinels(self) -> list[float]:
        """The readings that mean "no reading" in every column."""
        return [] if isinstance(self.missing, Mapping) else _sentinels(self.missing)

    def with_own_sentinels(self, card: ModelCard) -> ModelCard:
        """Returns the card with the sentinels that `missing` gives its columns by name."""
        by_name = self.missing if isinstance(self.missing, Mapping) else {}
        numbers = [column.name for column in card.inputs + card.outputs if not column.labels]
        if unknown := [name for name in by_name if name not in numbers]:
            raise ValueError(f"`missing` names {unknown[0]!r}, but its numbers are {numbers[:30]}")
        inputs, outputs = (_with_sentinels(side, by_name) for side in (card.inputs, card.outputs))
        return replace(card, inputs=inputs, outputs=outputs)


def save_module(
    module: nn.Module, example: Any, name: str, models: Path, interface: Interface, stage: bool
) -> Path:
    """Checks the module, writes it as the model's next version, and returns its path."""
    check_writable(models, name)
    try:
        copy = snapshot(module).cpu()
        check_weights([*copy.parameters(), *copy.buffers()])
        arguments = signature.argument_names(copy, example)
        wrapped, card, rows = as_matrix_module(copy, example, arguments, interface)
        model = verified_model(graph_of(wrapped, rows), wrapped, card, rows)
    except ValueError as error:
        raise SensorserveError(f"The module cannot be served: {str(error).rstrip('.')}.") from error
    return publish_saved(model, name, models, interface, stage)


def publish_saved(model: Model, name: str, models: Path, interface: Interface, stage: bool) -> Path:
    """Writes the next version. Unless `missing` is given, it keeps the live one's sentinels."""
    if interface.missing is None and (live := own_live_card(models, name)):
        model = Model(model.network, with_sentinels_of(live, model.card))
    return publish(models, name, model, stage=stage)[0]


def check_weights(weights: Iterable[Tensor]) -> None:
    """Raises ValueError unless every floating-point weight is float32."""
    for weight in weights:
        if weight.is_floating_point() and weight.dtype != torch.float32:
            raise signature.not_float32(weight.dtype)


@torch.no_grad()
def as_matrix_module(
    module: Callable[..., Any],
    example: Any,
    arguments: Sequence[str] | None,
    interface: Interface,
    row_counts: Sequence[int] = PROBE_ROWS,
) -> tuple[MatrixModule, ModelCard, Tensor]:
    """Returns the module as one of a single matrix, with its card and its example as that matrix.

    `arguments` names the items of `example`, or is None if that is the module's only argument.
    The module is called with each of `row_counts`, to find its outputs.
    """
    names = interface.inputs
    if names is None and isinstance(example, Tensor) and example.is_floating_point():
        fitted = scaler_names(interface.scaler)
        names = fitted if fitted and example.shape[-1:] == (len(fitted),) else None
    parts = signature.input_parts(example, names, arguments or ())
    inputs = [column for part in parts for column in part.columns]
    inputs = inputs if interface.scaler is None else with_scaler(inputs, interface.scaler)
    by_name = interface.missing if isinstance(interface.missing, Mapping) else {}
    missing = interface.shared_sentinels
    given, inputs = signature.as_matrix(example, parts), _with_sentinels(inputs, by_name)
    if given.isinf().any() or (interface.fill_missing and given.isnan().any()):
        hint = ". If it handles NaN itself, give fill_missing=False" * (not given.isinf().any())
        raise ValueError(f"its example holds NaN or infinity{hint}")
    rows = scaled_example(given, inputs, missing)
    card = ModelCard(
        inputs=described(inputs, rows),
        outputs=plain_columns("y", 1),
        window=signature.window_of(parts),
        period=interface.seconds,
        missing_values=missing,
        fill_missing=bool(interface.fill_missing),
        input_tensors=[part.spec for part in parts if part.path],
        verified=True,
    )
    fillable = torch.tensor([card.fill_missing or c.is_discrete for c in card.inputs])
    typical = torch.tensor([(c.centre - c.mean) / c.scale for c in card.inputs], dtype=rows.dtype)
    rows = torch.where(rows.isnan() & fillable, typical, rows).to(getattr(torch, card.input_dtype))
    wrapped = MatrixModule(module, example, parts, unpack=arguments is not None)
    batches = [rows[torch.arange(count) % len(rows)] for count in row_counts]
    card = _with_outputs(card, wrapped, batches, interface.outputs)
    return wrapped, interface.with_own_sentinels(card), rows


def _with_outputs(
    card: ModelCard, wrapped: MatrixModule, batches: list[Tensor], names: Any
) -> ModelCard:
    """Calls the module to find its outputs, and gives them to both the card and the wrapper."""
    for x in batches:
        try:
            result = wrapped.result(x.clone())
        except Exception as error:
            place, reason = at(origin_of_error(error)), str(error).partition("\n")[0][:300]
            raise ValueError(f"for {len(x)} rows it fails{place}: {reason}") from error
        wrapped.outputs = signature.output_parts(result, names, len(x))
    outputs = [column for part in wrapped.outputs for column in part.columns]
    if any(whole := [column.type == "integer" for column in outputs]) and (
        card.input_dtype == "float64" or wrapped(x)[:, whole].abs().max() > MAX_WHOLE_FLOAT32 / 256
    ):
        card, wrapped.output_dtype = replace(card, output_dtype="float64"), torch.float64
    tensors = [part.spec for part in wrapped.outputs if part.path or len(part.spec.shape) > 1]
    return replace(card, outputs=outputs, output_tensors=tensors)


def _with_sentinels(columns: list[Column], by_name: Mapping[str, Any]) -> list[Column]:
    return [replace(c, missing_values=_sentinels(by_name.get(c.name, ()))) for c in columns]


def _sentinels(missing: Any) -> list[float]:
    if missing is None:
        return []
    try:
        values = [float(v) for v in (missing if isinstance(missing, Iterable) else [missing])]
        if not isinstance(missing, str | dict):
            return sorted(set(filter(math.isfinite, values)))
    except (TypeError, ValueError):
        pass
    raise ValueError("`missing` must be a list of numbers, such as [-999], or a dict of such lists")


def _seconds(period: Any) -> float | None:
    if period is None:
        return None
    try:
        seconds = period.total_seconds() if isinstance(period, timedelta) else period
        seconds = parse_duration(seconds) if isinstance(seconds, str) else float(seconds)
        if 0 < seconds < math.inf:
            return seconds
    except (TypeError, ValueError):
        pass
    raise ValueError(f'`period` must be a length of time such as "1m", or seconds, not {period!r}')


@torch.no_grad()
def verified_model(
    graph: Graph, module: Callable[[Tensor], Tensor], card: ModelCard, example: Tensor
) -> Model:
    """Returns the model as it will be read from its file, once it passes the checks of loading."""
    stored = as_stored(graph, example)
    inputs, outputs = sample_rows(module, card, example, most := rows_at_once(stored, example))
    # The graph's guards may reject a made-up row that the module answers, as for a negative index.
    run = Interpreter(stored)
    answered = in_parts(lambda x: run(x)[0], inputs, most).isfinite().all(1)
    if not answered[: min(len(example), GIVEN_SAMPLES)].all():
        raise ValueError("its example has an index out of range, or fails one of its assertions")
    network = Network(stored, inputs[answered], outputs[answered])
    check_rows_are_independent(network)
    try:
        network = _verified(network, module)
    except (OverflowError, WrongAnswerError) as error:
        raise ValueError(str(error)) from error
    return Model(network, with_whole_numbers(card, network))


def as_stored(graph: Graph, example: Tensor) -> Graph:
    """Returns the graph as it will be read from its file, with its shapes."""
    if graph.outputs != graph.calls[-1:]:  # A file's output is its last call.
        last = Node(torch.ops.aten.clone.default, (graph.outputs[0],))
        graph = Graph(graph.inputs, [*graph.calls, last], [last])
    text, tensors = encode_graph(graph)
    stored = decode_graph(parse_graph(text), tensors)
    for call, traced in zip(stored.calls, graph.calls, strict=True):
        call.origin = traced.origin
    measure_shapes(stored, example)
    return stored


def _verified(network: Network, module: Callable[[Tensor], Tensor]) -> Network:
    """Checks the compiled network. If the module's own rounding is too large, float64 decides."""
    runner = CpuRunner(network.graph)
    try:
        verify(network, runner)
    except WrongAnswerError:
        if not isinstance(module, nn.Module):
            raise
        results = [in_float64(module, x) for x in module_parts(network.inputs, network.part_rows)]
        if any(y is None for y in results):
            raise
        exact = torch.cat(results)
        verify(network := Network(network.reference, network.inputs, exact), runner)
    return network
