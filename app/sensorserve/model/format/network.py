"""Holds a model's network: its graph, and the sample rows that every load checks it on."""

import operator
import threading
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import starmap
from typing import Any

import torch
from torch import Tensor

from sensorserve.common.caching import cached_property
from sensorserve.common.load_turns import pause
from sensorserve.compiler.graph import Graph, Node, leaves, map_leaves
from sensorserve.compiler.passes.plugin_references import (
    FunctionCall,
    find_function_calls,
    with_references,
)
from sensorserve.compiler.recurrent_shapes import traceable
from sensorserve.compiler.runtime.compiled import Interpreter
from sensorserve.model.compile import trace_regressor
from sensorserve.model.format import parts
from sensorserve.model.regressor import SensorRegressor, linear_layers
from sensorserve.ops.plugin_reference import is_user_op
from sensorserve.torch_internals import OpOverload, schema_of

_WIDER = {torch.float32: torch.float64, torch.complex64: torch.complex128}
MAX_SAMPLES = 64  # In a file.
_REGRESSOR_SAMPLES = 1301
_MAX_VALUES = 2**25  # In any one result, for each row.
_ROUNDING = 2**-21  # A few of float32's last places.
_PRODUCTS = "aten.linear", "aten.addmm", "aten.matmul", "aten.bmm", "aten.einsum"
_TRACING = threading.Lock()  # torch.compile changes settings that all threads share.


class BatchSizeError(ValueError):
    """A graph does not work for every number of rows."""


@dataclass(frozen=True)
class Network:
    """Pairs a graph with sample rows. `outputs` is what the original module gave for `inputs`."""

    reference: Graph  # In stock PyTorch and plug-in ops, so it shares no code with our kernels.
    # Each is float32, or float64 where that is needed to keep whole numbers exact.
    inputs: Tensor  # [rows, inputs], or [rows, window, inputs]
    outputs: Tensor  # [rows, outputs]
    regressor: SensorRegressor | None = None  # The module itself, if it is a SensorRegressor.

    @staticmethod
    def from_regressor(regressor: SensorRegressor) -> "Network":
        """Returns the module's network, with random sample rows."""
        nodes, activation = [Node()], regressor.activation
        for layer in linear_layers(regressor):
            if nodes[1:]:
                nodes.append(Node(activation, (nodes[-1],)))
            weights = layer.weight.detach(), layer.bias.detach()
            nodes.append(Node(torch.ops.aten.linear.default, (nodes[-1], *weights)))
        graph, generator = Graph(nodes[:1], nodes[1:], nodes[-1:]), torch.Generator().manual_seed(0)
        x = 2 * torch.randn(_REGRESSOR_SAMPLES, regressor.input.in_features, generator=generator)
        return Network(graph, x, Interpreter(graph)(x)[0], regressor)

    @cached_property
    def graph(self) -> Graph:
        """The graph to compile. A SensorRegressor's comes from `torch.compile`."""
        if self.regressor is None:
            return self.reference
        with _TRACING:
            return trace_regressor(self.regressor)

    @cached_property
    def part_rows(self) -> int:
        """How many rows the checks may run at once."""
        if self.regressor:  # Its reference has no shapes.
            widest = max(max(layer.weight.shape) for layer in linear_layers(self.regressor))
            return max(1, parts.PART_VALUES // (2 * widest))
        return rows_at_once(self.reference, self.inputs)

    @cached_property
    def plugin_calls(self) -> list[FunctionCall]:
        """The calls that it makes of plug-ins' registered functions."""
        if not any(is_user_op(call.op) for call in self.reference.calls):
            return []
        kept = sum(starmap(parts.row_values, _for_two_rows(self.reference, self.inputs).items()))
        return find_function_calls(self.reference, self.inputs, max(2, parts.PART_VALUES // kept))

    @torch.no_grad()
    def run_reference(self, x: Tensor) -> Tensor:
        """Runs the reference graph, uncompiled, with each plug-in's reference in place of its op.

        This and the other runs raise PluginError if some op has no reference to stand in for it.
        """
        return Interpreter(self._plain, lambda call: call.op)(x)[0]  # type: ignore[no-any-return]

    @torch.no_grad()
    def run_in_float64(self, x: Tensor) -> Tensor:
        """Runs the reference graph with float64 in place of float32 throughout."""
        return self._float64(x.double())[0]  # type: ignore[no-any-return]

    @torch.no_grad()
    def watch_in_float64(self, x: Tensor, watched: Callable[[Node, Any], Any]) -> None:
        """Runs in float64, with watched(call, op) in the place of each call's op."""
        run = Interpreter(self._widened, lambda call: watched(call, partial(_widely, call.op)))
        for part in parts.split(x.double(), self.part_rows):
            run(part)

    @torch.no_grad()
    def run_with_rounding_noise(self, x: Tensor) -> Tensor:
        """Runs in float64, but moves at random each value that float32 code would round.

        Copies of one row then show which answers it can get from correct float32 kernels.
        """
        generator = torch.Generator().manual_seed(0)

        def noisy(call: Node) -> Any:
            dtypes = [call.dtype] if call.dtype else [source.dtype for source in call.sources()]
            if torch.float32 not in dtypes:
                return call.op
            if call.name == "aten._to_copy":  # All code rounds a conversion alike.
                return lambda *args, **kwargs: call.op(*args, **kwargs).float().double()
            moved = partial(_with_noise, generator, call.name in _PRODUCTS)
            return lambda *args, **kwargs: map_leaves(moved, _widely(call.op, *args, **kwargs))

        run = Interpreter(self._widened, noisy)
        return parts.in_parts(lambda part: run(part)[0], x.double(), self.part_rows)

    @cached_property
    def _plain(self) -> Graph:
        return with_references(self.reference, self.plugin_calls)

    @cached_property
    def _widened(self) -> Graph:
        return self._plain.rewritten(lambda call: call.mapped(_widened))

    @cached_property
    def _float64(self) -> Interpreter:
        return Interpreter(self._widened, lambda call: partial(_widely, call.op))


def _widened(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.to(_WIDER.get(value.dtype, value.dtype))
    return _WIDER.get(value, value) if isinstance(value, torch.dtype) else value


def _widely(op: Any, /, *args: Any, **kwargs: Any) -> Any:
    return map_leaves(_widened, op(*args, **kwargs))


def _with_noise(generator: torch.Generator, is_product: bool, y: Any) -> Any:
    if not isinstance(y, Tensor) or y.dtype != torch.float64:
        return y
    size = y.abs().nan_to_num(posinf=0)
    if is_product and y.dim() > 1:  # A small sum has the error of its large terms.
        size = size + size.mean(-1, keepdim=True)
    noise = _ROUNDING * size * torch.randn(y.shape, generator=generator, dtype=y.dtype)
    return torch.where(y.float() == y, y, y + noise)


def measure_shapes(graph: Graph, samples: Tensor) -> None:
    """Fills in each node's shape and dtype, or raises ValueError. It allocates no tensor."""
    two, three = (_run_on_meta(graph, (n, *samples.shape[1:]), samples.dtype) for n in (2, 3))
    for node, first in two.items():
        if isinstance(first, Tensor):
            second = three[node]
            if not isinstance(second, Tensor) or second.dim() != first.dim():
                raise ValueError(f"the rank of the result of {node.name} depends on the rows")
            sizes = zip(first.shape, second.shape, strict=True)
            node.shape = tuple(a if a == b else None for a, b in sizes)
            node.dtype, node.device = first.dtype, torch.device("cpu")
    if parts.values_held(graph, two) > parts.MAX_ROW_VALUES:
        raise ValueError(f"it holds over {parts.MAX_ROW_VALUES:,} values at once for each row")


def rows_at_once(graph: Graph, samples: Tensor) -> int:
    """Returns how many rows like these make one part of a check."""
    return max(1, parts.PART_VALUES // parts.values_held(graph, _for_two_rows(graph, samples)))


def _for_two_rows(graph: Graph, samples: Tensor) -> dict[Node, Any]:
    return _run_on_meta(graph, (2, *samples.shape[1:]), samples.dtype)


def _run_on_meta(graph: Graph, shape: tuple[int, ...], dtype: torch.dtype) -> dict[Node, Any]:
    values = {graph.inputs[0]: torch.empty(shape, dtype=dtype, device="meta")}

    def on_meta(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            return leaf.to("meta")
        if isinstance(leaf, torch.device):
            return torch.device("meta")
        return values[leaf] if isinstance(leaf, Node) else leaf

    for call in graph.calls:
        pause()
        args, kwargs = map_leaves(on_meta, (call.args, call.kwargs))
        if not isinstance(call.op, OpOverload):
            sizes = args[1:] if call.op is operator.getitem else args
            if not all(type(size) is int and abs(size) < 2**63 for size in sizes):
                raise ValueError(f"{call.name} takes only sizes")
        elif any(arg.name == "device" for arg in schema_of(call.op).arguments if arg.kwarg_only):
            kwargs["device"] = torch.device("meta")
        try:
            values[call] = traceable(call.op, args, kwargs)(*args, **kwargs)
        except Exception as error:
            reason = str(error).partition("\n")[0]
            raise BatchSizeError(f"{call.name} fails for {shape[0]} rows: {reason}") from error
        results = (y for y in leaves(values[call]) if isinstance(y, Tensor))
        if sum(y.numel() for y in results) > _MAX_VALUES * shape[0]:
            raise ValueError(f"{call.name} gives over {_MAX_VALUES:,} values for each row")
    return values
