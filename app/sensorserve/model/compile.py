"""Compiles a model once, and calls the compiled graph directly.

The callable that `torch.compile` returns checks its guards on every call, which costs ten times the
kernel at one row. So a custom back end keeps the graph, binds the weights into it and packs them.
"""

import copy
import operator
from collections.abc import Callable
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, fx, nn

from sensorserve.extension.host_code import PackedMlp
from sensorserve.model.regressor import SensorRegressor
from sensorserve.ops.mlp.fused import FUSED_MLP
from sensorserve.ops.mlp.packed import PACKED_MLP, pack


def compile_for_inference(model: SensorRegressor) -> Callable[[Tensor], Tensor]:
    """Returns a function from [n, in_features] to [n, out_features], for any n.

    It works on a snapshot of the weights, on the model's device and in its dtype, and records no
    gradients. It never compiles again, and may be called from several threads.
    """
    forward = compile_graph(model).forward

    def run(x: Tensor) -> Tensor:
        return forward(x.detach() if x.requires_grad else x)  # type: ignore[no-any-return]

    return run


def compile_graph(model: SensorRegressor) -> fx.GraphModule:
    """Returns the graph that `compile_for_inference` calls."""
    snapshot = copy.deepcopy(model).eval().requires_grad_(False)
    example = next(snapshot.parameters()).new_zeros(2, snapshot.input.in_features)
    return _specialise(*_trace(snapshot, example), example)


def as_packed_mlp(compiled: fx.GraphModule) -> PackedMlp | None:
    """Returns the packed weights and options if the graph is one `packed_mlp` call, else None.

    The graph must be for float32 on the CPU.
    """
    x, *calls, output = compiled.graph.nodes
    if len(calls) != 1 or (calls[0].args, output.args) != ((x,), (calls[0],)):
        return None
    parameters, *others = getattr(calls[0].target, "constants", (None,))
    return None if parameters is None else PackedMlp(parameters.numpy(), *others)


def _call(model: nn.Module, x: Tensor) -> Any:
    return model(x)


def _trace(model: nn.Module, example: Tensor) -> tuple[fx.GraphModule, list[Any]]:
    """Returns the model's graph, and the values of its inputs."""
    calls = []

    def backend(graph: fx.GraphModule, _: list[Any]) -> Callable[..., Any]:
        def record(*inputs: Any) -> Any:
            calls.append((graph, list(inputs)))
            return graph(*inputs)

        return record

    # Dynamo counts compilations per code object and refuses the ninth, so each model gets its own.
    call = FunctionType(_call.__code__.replace(), dict(globals()))
    torch._dynamo.mark_dynamic(example, 0)
    with torch.no_grad(), torch.autocast(example.device.type, enabled=False):
        torch.compile(call, backend=backend, fullgraph=True)(model, example)
    if not calls:
        raise RuntimeError(
            "torch.compile is disabled; unset TORCHDYNAMO_DISABLE and TORCH_COMPILE_DISABLE"
        )
    return calls.pop()


def _specialise(traced: fx.GraphModule, inputs: list[Any], example: Tensor) -> fx.GraphModule:
    """Rewrites the graph as a function of the batch alone, with packed constant weights."""
    graph, attributes = fx.Graph(), nn.Module()
    x = graph.placeholder("x")
    values: dict[fx.Node, Any] = {}  # For each traced node: a node of the new graph, or a constant.

    def embed(value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        name = f"constant_{len(graph.nodes)}"
        setattr(attributes, name, value.detach())
        return graph.get_attr(name)

    for node, value in zip(traced.graph.find_nodes(op="placeholder"), inputs, strict=True):
        if value is example:
            values[node] = x
        elif isinstance(value, Tensor):
            values[node] = value
        elif node.users:  # The only symbolic size is the batch's.
            values[node] = graph.call_method("size", (x, 0))

    for node in traced.graph.nodes:
        if node.op == "placeholder":
            continue
        if node.op == "get_attr":
            values[node] = operator.attrgetter(node.target)(traced)
            continue
        args: Any = fx.map_arg(node.args, values.__getitem__)
        kwargs: Any = fx.map_arg(node.kwargs, values.__getitem__)
        target = node.target
        if node.op == "output":
            graph.output(fx.node.map_aggregate(args[0][0], embed))
            continue
        if target in (operator.getitem, torch.zeros_like) and _is_constant((args, kwargs)):
            values[node] = target(*args, **kwargs)  # A block of a very wide layer.
            continue
        if target is FUSED_MLP.overload and _is_constant(args[1:]):
            target, args = _bind_packed_mlp(*args[1:]), args[:1]
        args, kwargs = fx.node.map_aggregate((args, kwargs), embed)
        values[node] = graph.create_node(node.op, target, args, kwargs)
    return fx.GraphModule(attributes, graph)


def _bind_packed_mlp(
    weights: list[Tensor], biases: list[Tensor], *options: Any
) -> Callable[[Tensor], Any]:
    op, constants = PACKED_MLP.untracked, (*pack(weights, biases), *options)

    def packed_mlp(x: Tensor) -> Any:
        return op(x, *constants)

    packed_mlp.constants = constants  # type: ignore[attr-defined]
    return packed_mlp


def _is_constant(arguments: Any) -> bool:
    nodes: list[fx.Node] = []
    fx.map_arg(arguments, nodes.append)
    return not nodes
