"""Traces a module of one tensor into a graph of the ops that a model file may call."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from sensorserve.compiler.frontend.export import export, from_exported, snapshot
from sensorserve.compiler.frontend.faithful import check_faithful
from sensorserve.compiler.graph import Graph, Node, leaves
from sensorserve.compiler.origin import at
from sensorserve.compiler.passes.guards import lasting_calls
from sensorserve.compiler.passes.op_families import is_mask
from sensorserve.compiler.passes.row_chunks import join_row_chunks
from sensorserve.compiler.passes.simplify import simplify
from sensorserve.model.format.allowed_ops import is_allowed
from sensorserve.model.format.row_independence import with_rows_apart
from sensorserve.ops.plugins import plugin_of

aten = torch.ops.aten
_EXACT_DISTANCES = 2  # The compute_mode "donot_use_mm_for_euclid_dist".


class RandomOpError(ValueError):
    """A graph calls a random op, as dropout does in training mode."""


def graph_of(module: nn.Module, example: Tensor) -> Graph:
    """Returns the module's graph for any number of rows, or raises ValueError or TraceError."""
    module = snapshot(module)
    exported = export(module, example)
    graph = allowed_graph(exported.program)
    check_faithful(module, example, exported, graph)
    return graph


def allowed_graph(
    program: "torch.export.ExportedProgram", of_one_matrix: Callable[[Graph], Graph] = lambda g: g
) -> Graph:
    """Returns the graph, decomposing each op that a model file may not call.

    `of_one_matrix` makes a graph of several tensors take one and give one.
    """
    decompositions: dict[Any, Any] = {}
    while True:
        graph = of_one_matrix(from_exported(program, dict(decompositions))[0])
        if not isinstance(graph.outputs[0], Node):
            raise ValueError("its results must be computed from its inputs")
        graph = simplify(join_row_chunks(graph)).rewritten(_alike_in_any_batch)
        disallowed = [call for call in lasting_calls(graph) if not _may_be_stored(call)]
        if not disallowed:
            return with_rows_apart(graph)
        known = torch.export.default_decompositions()
        ops = {call.op for call in disallowed} - decompositions.keys()
        new = {op: known[op] for op in ops if op in known}
        if not new:
            raise _refusal(disallowed[0])
        decompositions |= new


def _alike_in_any_batch(call: Node) -> Any:
    """Pins what PyTorch would otherwise decide from the number of rows."""
    if call.name == "aten.squeeze" and None in (shape := call.args[0].shape or ()):
        x, *named = call.arguments()  # A single row must keep its dimension.
        dims = [dim % len(shape) for dim in leaves(named)] if named else range(len(shape))
        if any(shape[dim] is None for dim in dims):
            ones = [dim for dim in dims if shape[dim] == 1]
            return call.becomes(aten.squeeze.dims, x, ones) if ones else x
    if call.name == "aten._cdist_forward":  # From 26 rows on it takes a shortcut that cancels.
        return call.becomes(call.op, *call.arguments()[:3], _EXACT_DISTANCES)
    return call


def _may_be_stored(call: Node) -> bool:
    return (is_allowed(call.op) and not _picks_by_mask(call)) or bool(plugin_of(call.op))


def _picks_by_mask(call: Node) -> bool:
    return call.name == "aten.index" and any(is_mask(i) for i in call.args[1] if i is not None)


def _refusal(call: Node) -> ValueError:
    op = call.op
    cause = f"it calls {op if hasattr(op, 'namespace') else call.name}, which"
    tags, where = set(getattr(op, "tags", ())), at(call.origin)
    if torch.Tag.nondeterministic_seeded in tags:
        return RandomOpError(
            f"{cause} is random{where}. Dropout and noise must be off in evaluation mode: pass "
            "training=self.training, or add noise only `if self.training`"
        )
    if _picks_by_mask(call):
        return ValueError(
            f"it picks values with a boolean mask, so a shape depends on the readings{where}. Use "
            "torch.where or masked_fill"
        )
    if getattr(op, "namespace", "aten") not in ("aten", "sensorserve", "higher_order"):
        return ValueError(
            f"{cause} no plug-in has given to sensorserve.ops.register{where}. Register it first"
        )
    advice = "Write that step with other functions, or register it as a plug-in's op"
    if call.name in ("aten._embedding_bag", "aten._embedding_bag_forward_only"):
        advice = "Give the bags as [rows, length], filled up with padding_idx, and no offsets"
    elif call.name in ("aten._local_scalar_dense", "aten.item"):
        advice = "Keep values in tensors, with no .item(), and give one_hot its num_classes"
    elif torch.Tag.dynamic_output_shape in tags or call.name == "cond":
        advice = "No shape or branch may depend on the readings: use torch.where or masked_fill"
    return ValueError(f"{cause} is not among the ops that a model file may call{where}. {advice}")
