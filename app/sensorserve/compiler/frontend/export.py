"""Traces a module into a Graph, with the number of rows left open.

Checks that a traced graph does what its module does, where a tracer cannot tell.
"""

import contextlib
import copy
import operator
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.utils import _pytree as pytree

from sensorserve.compiler.frontend.from_fx import from_fx
from sensorserve.compiler.graph import Graph
from sensorserve.compiler.runtime.compiled import Interpreter
from sensorserve.errors import SensorserveError

_JOINING = operator.getitem, operator.add, torch.cat, torch.zeros_like  # A wide layer's blocks.
_MANY_ROWS = 65535  # Some CUDA kernels bound a batch here, with no change in the result.

_MOST_TRIED_ROWS = 2**17
_TOLERANCE = 1e-3  # It looks for another computation, not for rounding.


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


@torch.no_grad()
def check_faithful(
    module: nn.Module, example: Tensor, program: "torch.export.ExportedProgram", graph: Graph
) -> None:
    """Raises TraceError if the module keeps state, or branches on the number of rows.

    It calls the module twice, and then with each number of rows for which the trace may not hold.
    """
    run, generator = Interpreter(graph), torch.Generator().manual_seed(0)
    for turn, rows in enumerate([3, 3, *_doubtful_counts(program)]):
        x = example.detach()[torch.arange(rows) % len(example)]
        tries = [x]
        if x.is_floating_point():  # An example of zeros hides much, but an embedding may need it.
            tries.insert(0, x + torch.rand(x.shape, generator=generator).to(x))
        for each in tries:
            with contextlib.suppress(RuntimeError, IndexError, ValueError), _same_conditions(x):
                expected = module(each.clone())
                break
        else:
            continue
        if not _agrees(run, each, expected):
            raise TraceError(
                "The module keeps state between calls, so no graph gives its results."
                if turn < 2
                else f"For {rows:,} rows the module takes another path than the one traced. It "
                "must not branch on the number of rows."
            )


@contextlib.contextmanager
def _same_conditions(x: Tensor) -> Iterator[None]:
    """Gives the module and the graph the same random numbers, and no autocast."""
    with (
        torch.random.fork_rng([x.device] if x.is_cuda else []),
        torch.autocast(x.device.type, enabled=False),
    ):
        yield


def _doubtful_counts(program: "torch.export.ExportedProgram") -> list[int]:
    """Returns 1, which a tracer assumes away, and a number that breaks each condition it met."""
    counts = {1}
    for node in program.graph.find_nodes(op="placeholder"):
        for size in getattr(node.meta.get("val"), "shape", ()):
            if not isinstance(size, torch.SymInt):
                continue
            rows = size.node._expr
            for guard in (each.expr for each in size.node.shape_env.guards):
                near = {int(n) + step for n in guard.atoms() if n.is_Integer for step in (-1, 0, 1)}
                tried = sorted(n for n in near | {*range(2, 10)} if 2 <= n <= _MOST_TRIED_ROWS)
                counts.update([n for n in tried if guard.subs(rows, n) == False][:1])  # noqa: E712
    return sorted(counts)


def _agrees(run: Interpreter, x: Tensor, expected: Any) -> bool:
    try:
        with _same_conditions(x):
            found = run(x)
    except (RuntimeError, IndexError):
        return False
    for ours, theirs in zip(found, pytree.tree_leaves(expected), strict=False):
        if isinstance(theirs, Tensor) and theirs.numel():
            if ours.numel() != theirs.numel():
                return False
            a, b = (each.flatten().cpu().to(torch.complex128) for each in (ours, theirs))
            tolerance = _TOLERANCE if theirs.element_size() > 2 else 2**-4
            size = b.abs().nan_to_num(posinf=0).max().item()
            if not torch.isclose(a, b, rtol=0, atol=tolerance * size, equal_nan=True).all():
                return False
    return True
