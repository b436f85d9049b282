"""Traces a module into a Graph for any number of rows, and checks it against the module."""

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

from sensorserve import torch_internals
from sensorserve.compiler.frontend.from_fx import from_fx
from sensorserve.compiler.graph import Graph
from sensorserve.compiler.runtime.compiled import Interpreter
from sensorserve.errors import SensorserveError
from sensorserve.torch_internals import pytree

_GLUE = operator.getitem, operator.add, torch.cat, torch.zeros_like  # For a wide layer's blocks.
_MAX_TESTED_ROWS = 2**17
_TOLERANCE = 1e-3  # Loose, since it is to detect a different computation, not rounding.


class TraceError(SensorserveError, RuntimeError):
    """A module cannot be turned into a graph."""


class StatefulError(TraceError):
    """A module changes its own buffers or parameters, as batch norm does in training mode."""


def snapshot(module: nn.Module) -> nn.Module:
    """Returns a copy in evaluation mode, which needs no gradients."""
    if not isinstance(module, nn.Module) or isinstance(module, torch.jit.ScriptModule):
        raise TraceError(f"Pass an nn.Module, not {type(module).__name__}.")
    if any(".quantized" in type(child).__module__ for child in module.modules()):
        raise TraceError("A quantised module cannot be compiled. Pass the float module instead.")
    module = torch_internals.unwrap_compiled(module)
    children = list(module.modules())
    computed = {  # Pruning keeps a computed weight as an attribute, which deepcopy refuses.
        id(value): value.detach().clone()
        for child in children
        for value in vars(child).values()
        if isinstance(value, Tensor) and not value.is_leaf
    }
    patched = any(isinstance(vars(child).get("forward"), FunctionType) for child in children)
    if patched and any(child.training for child in children):
        raise TraceError("A replaced forward may call the original module. Call .eval() first.")
    try:
        return copy.deepcopy(module, computed).eval().requires_grad_(False)
    except (TypeError, RuntimeError) as error:
        reason = str(error).partition(". ")[0]
        raise TraceError(f"The module cannot be copied, for a snapshot: {reason}") from error


def export(module: nn.Module, example: Tensor) -> "torch.export.ExportedProgram":
    """Exports a snapshot. The example's rows are repeated, since one row would fix that size."""
    if not isinstance(example, Tensor) or example.dim() == 0 or len(example) == 0:
        raise TraceError("The example must be a tensor with at least one row.")
    rows = example.detach()[torch.arange(max(3, min(len(example), 64))) % len(example)]
    shapes = ({0: torch.export.Dim.DYNAMIC},)
    try:
        with torch.no_grad(), torch.autocast(rows.device.type, enabled=False), ignore_warnings():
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
    _keep_assertions(program.graph_module)
    with ignore_warnings():
        program = program.run_decompositions(decompositions or {})
    signature = program.graph_signature
    if changed := [*signature.buffers_to_mutate.values(), *signature.parameters_to_mutate.values()]:
        raise StatefulError(f"The module keeps state between calls, in {changed[0]!r}.")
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
    wanted = [spec.kind.name == "USER_OUTPUT" for spec in signature.output_specs]
    outputs = [output for output, keep in zip(graph.outputs, wanted, strict=True) if keep]
    layout = program.call_spec.out_spec
    unflatten = None if layout.is_leaf() else partial(pytree.tree_unflatten, treespec=layout)
    return Graph(graph.inputs, graph.calls, outputs), unflatten


def _keep_assertions(traced: fx.GraphModule) -> None:
    """Gives each assertion a message, since torch removes those that have none as dead code."""
    assertion = torch.ops.aten._assert_async
    for node in traced.graph.find_nodes(op="call_function", target=assertion.default):
        node.target, node.args = assertion.msg, (*node.args, "The module's own assertion failed")
    traced.recompile()


def ignore_warnings() -> Any:
    """Silences warnings. torch.export warns of its internals, and of what stock layers assign."""
    return warnings.catch_warnings(action="ignore")


def trace(model: nn.Module, example: Tensor) -> Graph | None:
    """Traces a snapshot with torch.compile, which is quicker than export.

    Returns None unless the model calls only our ops. PyTorch's own are recorded as they were
    written, and may change a tensor in place.
    """
    captured = []

    def backend(traced: fx.GraphModule, _: list[Any]) -> Callable[..., Any]:
        def capture(*inputs: Any) -> Any:
            captured.append((traced, inputs))
            return traced(*inputs)

        return capture

    torch_internals.import_dynamo().mark_dynamic(example, 0)
    with torch.no_grad(), torch.autocast(example.device.type, enabled=False):
        torch_internals.compile_afresh(model, backend=backend)(example)
    if not captured:
        raise RuntimeError(
            "torch.compile is disabled; unset TORCHDYNAMO_DISABLE and TORCH_COMPILE_DISABLE"
        )
    traced, inputs = captured.pop()
    called = (node.target for node in traced.graph.nodes if node.op.startswith("call"))
    if any(getattr(op, "namespace", None) != "sensorserve" and op not in _GLUE for op in called):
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
    for attempt, rows in enumerate([3, 3, *_boundary_row_counts(program)]):
        x = example.detach()[torch.arange(rows) % len(example)]
        candidates = [x]
        if x.is_floating_point():  # An example of zeros hides much, but an embedding may need it.
            candidates.insert(0, x + torch.rand(x.shape, generator=generator).to(x))
        for candidate in candidates:
            with contextlib.suppress(RuntimeError, IndexError, ValueError), _same_conditions(x):
                expected = module(candidate.clone())
                break
        else:
            continue
        if not _matches(run, candidate, expected):
            raise TraceError(
                "The module keeps state between calls, so no graph gives its results."
                if attempt < 2
                else f"For {rows:,} rows the module takes another path than the one traced. It "
                "must not branch on the number of rows."
            )


@contextlib.contextmanager
def _same_conditions(x: Tensor) -> Iterator[None]:
    """Gives the module and the graph the same random numbers, and no autocast."""
    devices = [x.device] if x.is_cuda else []
    with torch.random.fork_rng(devices), torch.autocast(x.device.type, enabled=False):
        yield


def _boundary_row_counts(program: "torch.export.ExportedProgram") -> list[int]:
    """Returns row counts for which the trace may not hold: 1, and one that breaks each guard."""
    counts = {1}
    for node in program.graph.find_nodes(op="placeholder"):
        for size in getattr(node.meta.get("val"), "shape", ()):
            if not isinstance(size, torch.SymInt):
                continue
            rows, guards = torch_internals.symbol_and_guards(size)
            for guard in guards:
                near = {int(n) + step for n in guard.atoms() if n.is_Integer for step in (-1, 0, 1)}
                tried = sorted(n for n in near | {*range(2, 10)} if 2 <= n <= _MAX_TESTED_ROWS)
                counts.update([n for n in tried if guard.subs(rows, n) == False][:1])  # noqa: E712
    return sorted(counts)


def _matches(run: Interpreter, x: Tensor, expected: Any) -> bool:
    try:
        with _same_conditions(x):
            results = run(x)
    except (RuntimeError, IndexError):
        return False
    for result, wanted in zip(results, pytree.tree_leaves(expected), strict=False):
        if isinstance(wanted, Tensor) and wanted.numel():
            if result.numel() != wanted.numel():
                return False
            a, b = (y.flatten().cpu().to(torch.complex128) for y in (result, wanted))
            tolerance = _TOLERANCE if wanted.element_size() > 2 else 2**-4
            size = b.abs().nan_to_num(posinf=0).max().item()
            if not torch.isclose(a, b, rtol=0, atol=tolerance * size, equal_nan=True).all():
                return False
    return True
