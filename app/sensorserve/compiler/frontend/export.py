"""Traces a module into a Graph for any number of rows."""

import contextlib
import copy
import io
import operator
import traceback
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import count
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.export import Dim, ExportedProgram
from torch.library import CustomOpDef  # type: ignore[attr-defined]
from torch.nn.utils.rnn import PackedSequence

from sensorserve import torch_internals
from sensorserve.compiler.frontend import fixed_rows
from sensorserve.compiler.frontend.from_fx import from_fx
from sensorserve.compiler.frontend.stock_layers import (
    adapt_layers,
    expand_layers,
    restore_eager_meaning,
)
from sensorserve.compiler.frontend.watched import (
    VALUES_WERE_READ,
    InputReadError,
    Watched,
    symbolic_len,
)
from sensorserve.compiler.graph import Graph, leaves
from sensorserve.compiler.origin import at, origin_of_call, origin_of_error, recorded_lines
from sensorserve.errors import SensorserveError
from sensorserve.torch_internals import OpOverload, pytree, schema_of

aten = torch.ops.aten

_GLUE = operator.getitem, operator.add, torch.cat, torch.zeros_like  # For a wide layer's blocks.


class TraceError(SensorserveError, RuntimeError):
    """A module cannot be turned into a graph."""


class StatefulError(TraceError):
    """A module changes its own buffers or parameters, as batch norm does in training mode."""


@dataclass(frozen=True)
class Exported:
    """Holds a module's program, which may be wrong for some numbers of rows."""

    program: ExportedProgram
    guarded: bool  # Whether its guards record each of the module's branches on that number.


def snapshot(module: nn.Module) -> nn.Module:
    """Returns a copy in evaluation mode, which needs no gradients."""
    if not isinstance(module, nn.Module) or isinstance(module, torch.jit.ScriptModule):
        raise TraceError(f"Pass an nn.Module, not {type(module).__name__}.")
    if any(".quantized" in type(child).__module__ for child in module.modules()):
        raise TraceError("A quantised module cannot be compiled. Pass the float module instead.")
    module = torch_internals.unwrap_compiled(module)
    children = list(module.modules())
    # Pruning keeps a computed weight as an attribute, which deepcopy refuses.
    computed: dict[int, Any] = {
        id(value): value.detach().clone()
        for child in children
        for value in vars(child).values()
        if isinstance(value, Tensor) and not value.is_leaf
    }
    ops = (v for child in children for v in vars(child).values() if isinstance(v, CustomOpDef))
    computed |= {id(op): op for op in ops}  # An op holds a library, and needs no copy.
    patched = any(isinstance(vars(child).get("forward"), FunctionType) for child in children)
    if patched and any(child.training for child in children):
        raise TraceError("A replaced forward may call the original module. Call .eval() first.")
    try:
        result = copy.deepcopy(module, computed).eval().requires_grad_(False)
    except (TypeError, RuntimeError) as error:
        reason = str(error).partition(". ")[0]
        raise TraceError(f"The module cannot be copied, for a snapshot: {reason}") from error
    adapt_layers(result)
    return result


def repeated(example: Tensor, rows: int) -> Tensor:
    """Returns a new tensor with this many rows, which are the example's in turn."""
    return example.detach()[torch.arange(rows) % len(example)]


def export(module: nn.Module, example: Tensor) -> Exported:
    """Exports a snapshot of the module, with the number of rows left open."""
    if not isinstance(example, Tensor) or example.dim() == 0 or len(example) == 0:
        raise TraceError("The example must be a tensor with at least one row.")
    x = repeated(example, _unusual_size(module, example))
    with torch.no_grad(), plain_conditions(x):
        module, namespaces = _rehearsed(module, x)
        with symbolic_len(namespaces):
            program = _traced(Watched(snapshot(module), x), x, Dim.AUTO)
        if _has_open_rows(program):
            return Exported(program, guarded=True)
        return Exported(_export_by_fixed_rows(module, x), guarded=False)


@contextlib.contextmanager
def plain_conditions(x: Tensor) -> Iterator[None]:
    """Runs a block with no autocast and no warnings, and then restores the random numbers."""
    forked = torch.random.fork_rng([x.device] if x.is_cuda else [])
    with forked, torch.autocast(x.device.type, enabled=False), ignore_warnings():
        yield


def _unusual_size(module: nn.Module, example: Tensor) -> int:
    """Returns a prime that is no other size, so that no comparison of sizes ties the rows to it."""
    weights = (*module.parameters(), *module.buffers())
    taken = {*example.shape[1:], *(size for weight in weights for size in weight.shape)}
    return next(n for n in count(11) if n not in taken and all(n % k for k in range(2, n)))


def _rehearsed(module: nn.Module, x: Tensor) -> tuple[nn.Module, list[dict[str, Any]]]:
    """Runs a snapshot, and returns the module to trace and the globals of the code that ran.

    That is the snapshot if the call changed a buffer, which may be a cache that is filled once.
    """
    used = snapshot(module)
    try:
        with recorded_lines() as lines:
            used(x.clone())
    except Exception as error:
        raise TraceError(
            f"The module fails on {len(x)} rows of its example{at(origin_of_error(error))}: "
            f"{_summary(error)}. The example must be an input that it takes, and it must take any "
            "number of rows: write x.shape[0] or -1 in the place of a fixed batch size."
        ) from error
    pairs = zip(used.buffers(), module.buffers(), strict=False)
    unchanged = all(a.is_sparse or torch.equal(a, b) for a, b in pairs)
    return module if unchanged else used, list({id(names): names for _, names in lines}.values())


def _export_by_fixed_rows(module: nn.Module, x: Tensor) -> ExportedProgram:
    batches = (repeated(x, rows) for rows in fixed_rows.FIXED_COUNTS)
    programs = (_traced(Watched(snapshot(module), batch), batch, Dim.STATIC) for batch in batches)
    try:
        general = fixed_rows.for_any_rows(*(p.module(check_guards=False) for p in programs))
    except fixed_rows.UnlikeTracesError as error:
        raise TraceError(
            "What the module computes changes with the number of rows"
            f"{at(origin_of_call(error.meta))}. Apply each step to all the rows at once, with no "
            "Python loop over them, and use their number only in shapes."
        ) from None
    if _has_open_rows(program := _traced(general, x, Dim.AUTO)):
        return program
    fixing = (node for node in program.graph.nodes if _fixes_rows(node))
    advice = "Write that step with other functions"
    if any(isinstance(layer, nn.RNNBase) and not layer.batch_first for layer in module.modules()):
        advice = "A recurrent layer without batch_first=True takes the rows for its time steps"
    raise TraceError(
        "torch.export cannot trace one of the module's calls for any number of rows"
        f"{at(next((origin_of_call(node.meta) for node in fixing), None))}. {advice}."
    )


def _fixes_rows(node: fx.Node) -> bool:
    """Returns whether a call took a size that was open when it was traced, and gave none."""

    def was_open(node: fx.Node) -> bool:
        tensors = (y for y in leaves(node.meta.get("val")) if isinstance(y, Tensor))
        return any(isinstance(size, torch.SymInt) for y in tensors for size in y.shape)

    return (
        node.op == "call_function"
        and not was_open(node)
        and any(map(was_open, node.all_input_nodes))
    )


def _traced(module: nn.Module, x: Tensor, rows: Any) -> ExportedProgram:
    try:
        with contextlib.redirect_stderr(io.StringIO()):  # A failure prints the whole graph so far.
            program = torch.export.export(module, (x.clone(),), dynamic_shapes=({0: rows},))
    except Exception as error:
        if isinstance(error, InputReadError) or "data-dependent" in str(error):
            raise _reads_input(origin_of_error(error)) from error
        frames = (frame.f_locals.values() for frame, _ in traceback.walk_tb(error.__traceback__))
        if any(isinstance(value, PackedSequence) for values in frames for value in values):
            raise TraceError(
                f"A packed sequence's shape depends on the input{at(origin_of_error(error))}. "
                "Give the layer the padded windows, and take each row's last state with "
                "states[torch.arange(len(states)), lengths - 1]."
            ) from error
        raise TraceError(
            f"torch.export cannot trace the module{at(origin_of_error(error))}: {_summary(error)}. "
            "Write that step with PyTorch's own functions on tensors."
        ) from error
    fixed_rows.drop_whole_chunks(program.graph_module)
    return program


def _reads_input(origin: str | None) -> TraceError:
    return TraceError(
        f"torch.export cannot trace the module, since a branch or a shape depends on the values of "
        f"its input{at(origin)}. Use torch.where in the place of an `if` or a boolean index, give "
        "one_hot its num_classes, and keep values in tensors, with no .item() or NumPy."
    )


def _summary(error: Exception) -> str:
    return " ".join(str(error).strip().splitlines()[:2])[:300].rstrip(".") or type(error).__name__


def _has_open_rows(program: ExportedProgram) -> bool:
    rows = program.graph.find_nodes(op="placeholder")[-1].meta["val"].shape[0]
    return isinstance(rows, torch.SymInt) and rows.node.expr.is_symbol


def from_exported(
    program: ExportedProgram, decompositions: dict[Any, Any] | None = None
) -> tuple[Graph, Callable[[list[Any]], Any] | None]:
    """Returns the graph and, unless the result is one tensor, what builds it from the outputs."""
    restore_eager_meaning(program.graph_module)
    expand_layers(program.graph_module)
    with ignore_warnings():
        written, program = program, program.run_decompositions(decompositions or {})
    _check_stateless(written, program)
    signature = program.graph_signature
    if signature.input_tokens:
        effect = program.graph.find_nodes(
            op="call_function", target=torch.ops.higher_order.with_effects
        )
        raise TraceError(
            "The module calls an op that has a side effect, such as an error check"
            f"{at(origin_of_call(effect[0].meta))}. Write that step without it."
        )
    stored = program.state_dict | program.constants
    placeholders = program.graph.find_nodes(op="placeholder")
    constants = {
        node: value.detach().clone() if isinstance(value := stored[spec.target], Tensor) else value
        for node, spec in zip(placeholders, signature.input_specs, strict=True)
        if spec.target is not None
    }
    graph = from_fx(program.graph_module, constants)
    for call in graph.calls:
        if call.op is aten._assert_async.msg and call.args[1] == VALUES_WERE_READ:
            raise _reads_input(call.origin)
    wanted = [spec.kind.name == "USER_OUTPUT" for spec in signature.output_specs]
    outputs = [output for output, keep in zip(graph.outputs, wanted, strict=True) if keep]
    layout = program.call_spec.out_spec
    unflatten = None if layout.is_leaf() else partial(pytree.tree_unflatten, treespec=layout)
    return Graph(graph.inputs, graph.calls, outputs), unflatten


def _check_stateless(written: ExportedProgram, functional: ExportedProgram) -> None:
    signature = functional.graph_signature
    changed = signature.buffers_to_mutate | signature.parameters_to_mutate
    if node := next((node for node in functional.graph.nodes if node.name in changed), None):
        name = changed[node.name]
        raise StatefulError(
            f"The module keeps state between calls, in {name.rpartition('.')[2]!r}"
            f"{at(origin_of_call(_writer_of(name, written, node).meta))}. Update it only while "
            "training, and take any history from a window of rows."
        )


def _writer_of(name: str, program: ExportedProgram, otherwise: fx.Node) -> fx.Node:
    """Returns the first call that writes in place to this buffer or parameter, or to a view."""
    views = {spec.arg.name for spec in program.graph_signature.input_specs if spec.target == name}
    for node in program.graph.nodes:
        if isinstance(node.target, OpOverload) and any(
            x.name in views for x in node.all_input_nodes[:1]
        ):
            if schema_of(node.target).is_mutable:
                return node  # type: ignore[no-any-return]
            views.add(node.name)
    return otherwise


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
