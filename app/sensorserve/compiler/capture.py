"""Traces a module into a Graph, with the number of rows left open."""

import copy
import operator
import warnings
from collections.abc import Callable
from functools import partial
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.utils import _pytree as pytree

from sensorserve.compiler.from_fx import from_fx
from sensorserve.compiler.graph import Graph
from sensorserve.errors import SensorserveError

_JOINING = operator.getitem, operator.add, torch.cat, torch.zeros_like  # A wide layer's blocks.
_MANY_ROWS = 65535  # Some CUDA kernels bound a batch here, with no change in the result.


class TraceError(SensorserveError, RuntimeError):
    """A module cannot be turned into a graph."""


def snapshot(module: nn.Module) -> nn.Module:
    """Returns a copy in evaluation mode, which needs no gradients."""
    if not isinstance(module, nn.Module) or isinstance(module, torch.jit.ScriptModule):
        raise TraceError(f"Pass an nn.Module, not {type(module).__name__}.")
    if any(".quantized" in type(child).__module__ for child in module.modules()):
        raise TraceError("A quantised module cannot be compiled. Pass the float module instead.")
    module = getattr(module, "_orig_mod", module)  # What torch.compile wraps.
    computed = {  # Pruning keeps a computed weight as an attribute, which deepcopy refuses.
        id(value): value.detach().clone()
        for child in module.modules()
        for value in vars(child).values()
        if isinstance(value, Tensor) and not value.is_leaf
    }
    patched = any(
        isinstance(vars(child).get("forward"), FunctionType) for child in module.modules()
    )
    if patched and any(child.training for child in module.modules()):
        raise TraceError(
            "A replaced forward may call the module itself, so call .eval() on it first."
        )
    try:
        return copy.deepcopy(module, computed).eval().requires_grad_(False)
    except (TypeError, RuntimeError) as error:
        reason = str(error).partition(". ")[0]
        raise TraceError(f"The module cannot be copied, for a snapshot: {reason}") from error


def export(module: nn.Module, example: Tensor) -> "torch.export.ExportedProgram":
    """Exports a snapshot. An example of one row would fix that size, so it is repeated."""
    if not isinstance(example, Tensor) or example.dim() == 0 or len(example) == 0:
        raise TraceError("The example must be a tensor with at least one row.")
    rows = example.detach()[torch.arange(max(3, min(len(example), 64))) % len(example)]
    shapes = ({0: torch.export.Dim.DYNAMIC},)
    try:
        with torch.no_grad(), torch.autocast(rows.device.type, enabled=False), quiet():
            return torch.export.export(module, (rows,), dynamic_shapes=shapes, strict=False)
    except Exception as error:
        reason = " ".join(str(error).strip().splitlines()[:2])[:400]
        if "Constraints violated" in reason or "specialized" in reason:
            reason = "it fixes that number. Write x.shape[0] or -1, not len(x) or a constant."
        raise TraceError(
            f"torch.export cannot trace the module for any number of rows: {reason}"
        ) from error


def from_exported(
    program: "torch.export.ExportedProgram", decompositions: dict[Any, Any] | None = None
) -> tuple[Graph, Callable[[list[Any]], Any] | None]:
    """Returns the graph and, unless the result is one tensor, what builds it from the outputs."""
    with quiet():
        program = program.run_decompositions(decompositions or {})
    signature = program.graph_signature
    if changed := [*signature.buffers_to_mutate.values(), *signature.parameters_to_mutate.values()]:
        raise TraceError(f"The module keeps state between calls, in {changed[0]!r}.")
    if signature.input_tokens:
        raise TraceError("The module calls an op that has a side effect, such as an error check.")
    stored = program.state_dict | program.constants
    placeholders = program.graph.find_nodes(op="placeholder")
    constants = {
        node: value.detach().clone() if isinstance(value := stored[spec.target], Tensor) else value
        for node, spec in zip(placeholders, signature.input_specs, strict=True)
        if spec.target is not None
    }
    graph = from_fx(program.graph_module, constants)
    if len(graph.inputs) != 1 or graph.inputs[0].shape is None:
        raise TraceError(f"The module must take one tensor, not {len(graph.inputs)} arguments.")
    wanted = [spec.kind.name == "USER_OUTPUT" for spec in signature.output_specs]
    outputs = [each for each, keep in zip(graph.outputs, wanted, strict=True) if keep]
    layout = program.call_spec.out_spec
    finish = None if layout.is_leaf() else partial(pytree.tree_unflatten, treespec=layout)
    return Graph(graph.inputs, graph.calls, outputs), finish


def refuse_if_rows_are_bounded(program: "torch.export.ExportedProgram") -> None:
    """For a program whose module is not at hand, to show what happens beyond the bounds."""
    for node in program.graph.find_nodes(op="placeholder"):
        example = node.meta.get("val")
        rows = example.shape[0] if isinstance(example, Tensor) and example.dim() else 0
        bounds = None
        if isinstance(rows, torch.SymInt):
            bounds = program.range_constraints.get(rows.node.expr)
        if bounds and (bounds.lower > 2 or bounds.upper < _MANY_ROWS):
            raise TraceError(
                f"The graph holds only for {bounds.lower} to {bounds.upper} rows. The module must "
                "not branch on the number of rows, and an export must not bound it."
            )


def quiet() -> Any:
    """torch.export warns of its own internals, and of attributes that stock layers assign."""
    return warnings.catch_warnings(action="ignore")


def _call(model: nn.Module, x: Tensor) -> Any:
    return model(x)


def trace(model: nn.Module, example: Tensor) -> Graph | None:
    """Traces a snapshot with torch.compile, which is quicker than export.

    Returns None unless the model calls only our ops. PyTorch's own are recorded as they were
    written, and may change a tensor in place.
    """
    found = []

    def backend(traced: fx.GraphModule, _: list[Any]) -> Callable[..., Any]:
        def record(*inputs: Any) -> Any:
            found.append((traced, inputs))
            return traced(*inputs)

        return record

    # Dynamo counts compilations per code object and refuses the ninth, so each model gets its own.
    call = FunctionType(_call.__code__.replace(), dict(globals()))
    torch._dynamo.mark_dynamic(example, 0)  # And no other size, whatever earlier models were like.
    with torch.no_grad(), torch.autocast(example.device.type, enabled=False):
        torch.compile(call, backend=backend, fullgraph=True, dynamic=False)(model, example)
    if not found:
        raise RuntimeError(
            "torch.compile is disabled; unset TORCHDYNAMO_DISABLE and TORCH_COMPILE_DISABLE"
        )
    traced, inputs = found.pop()
    called = (node.target for node in traced.graph.nodes if node.op.startswith("call"))
    if any(getattr(op, "namespace", None) != "sensorserve" and op not in _JOINING for op in called):
        return None
    placeholders = zip(traced.graph.find_nodes(op="placeholder"), inputs, strict=True)
    weights = {node: value for node, value in placeholders if value is not example}
    graph = from_fx(traced, weights)
    sizes = (node for node, value in weights.items() if not isinstance(value, Tensor))
    return None if any(node.users for node in sizes) or len(graph.outputs) != 1 else graph
