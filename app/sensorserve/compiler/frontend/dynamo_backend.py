"""The back end of `torch.compile(module, backend="sensorserve")`."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from functorch.compile import make_boxed_func
from torch import Tensor, fx

from sensorserve.compiler.frontend.from_fx import from_fx
from sensorserve.compiler.frontend.stock_layers import restore_eager_meaning
from sensorserve.compiler.lowering.fuse import lower
from sensorserve.compiler.runtime.compiled import Interpreter
from sensorserve.torch_internals import aot_autograd, is_known_contiguous, static_input_indices


def backend(traced: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
    """Fuses a graph that needs no gradients. One that needs them runs as it was traced."""
    tensors = [x for x in inputs if isinstance(x, Tensor)]
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
        return traced.forward
    restore_eager_meaning(traced)
    compile_graph = aot_autograd(fw_compiler=_unfused, inference_compiler=_fuse)
    return compile_graph(traced, inputs)


def _unfused(traced: fx.GraphModule, _: Sequence[Any]) -> Any:
    return make_boxed_func(traced.forward)


def _fuse(traced: fx.GraphModule, inputs: Sequence[Any]) -> Any:
    if any(map(_has_side_effect, traced.graph.nodes)):
        return _unfused(traced, inputs)
    static = [i for i in static_input_indices() if isinstance(inputs[i], Tensor)]
    weights = [i for i in static if inputs[i].layout == torch.strided]
    return make_boxed_func(_FusedGraph(traced, weights).run)


def _has_side_effect(node: fx.Node) -> bool:
    return node.op == "call_function" and node.is_impure(impure_random=False)


class _FusedGraph:
    """Packs the module's weights once, and again whenever one of them has changed.

    It compares their values, since a change through `.data` or NumPy leaves no other trace.
    """

    def __init__(self, traced: fx.GraphModule, weights: list[int]) -> None:
        self._traced, self._weights = traced, weights
        self._placeholders = traced.graph.find_nodes(op="placeholder")
        self._non_weights = [i for i in range(len(self._placeholders)) if i not in weights]
        outputs: Any = traced.graph.output_node().args[0]
        results = (getattr(y, "meta", {}).get("val") for y in outputs)
        self._dense = [isinstance(y, Tensor) and is_known_contiguous(y) for y in results]
        self._packed: tuple[list[Tensor], Interpreter] | None = None

    def run(self, *inputs: Any) -> list[Any]:
        packed, weights = self._packed, [inputs[i] for i in self._weights]
        if packed is None or not all(map(torch.equal, weights, packed[0])):
            packed = self._packed = self._pack([weight.detach().clone() for weight in weights])
        outputs = packed[1](*(inputs[i] for i in self._non_weights))
        return [
            y.contiguous() if dense else y for y, dense in zip(outputs, self._dense, strict=True)
        ]

    def _pack(self, weights: list[Tensor]) -> tuple[list[Tensor], Interpreter]:
        nodes = (self._placeholders[i] for i in self._weights)
        graph = from_fx(self._traced, dict(zip(nodes, weights, strict=True)))
        return weights, Interpreter(lower(graph))
