"""Checks that a traced graph does what its module does, where a tracer cannot tell."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from sensorserve.compiler.capture import TraceError
from sensorserve.compiler.graph import Graph
from sensorserve.compiler.interpreter import Interpreter

_MANY_ROWS = 2**17
_TOLERANCE = 1e-3  # It looks for another computation, not for rounding.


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
                tried = sorted(n for n in near | {*range(2, 10)} if 2 <= n <= _MANY_ROWS)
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
