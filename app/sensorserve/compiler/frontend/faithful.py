"""Checks a traced graph against its module, for state and for branches on the number of rows."""

import contextlib
import dis
import pickle
import random
from collections.abc import Iterator
from math import prod
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from sensorserve.compiler.frontend.export import (
    Exported,
    TraceError,
    plain_conditions,
    repeated,
    snapshot,
)
from sensorserve.compiler.graph import Graph, Node
from sensorserve.compiler.origin import Line, at, recorded_lines
from sensorserve.compiler.runtime.compiled import Interpreter
from sensorserve.torch_internals import pytree, symbol_and_guards, traced_value

_TOLERANCE = 1e-3  # Loose, since it is to detect a different computation, not rounding.
_FEW_ROWS = 3
_DRAWS = 500  # Calls of a module that draws random numbers.
# A number of rows is tried if no tensor then has more values than this.
_MAX_VALUES = 2**26
_MAX_VALUES_UNPROMPTED = 2**23  # The same, where nothing suggests that the number matters.
_MAX_ROWS_UNPROMPTED = 2**17 + 1
_MODULE_ERRORS = RuntimeError, IndexError, ValueError, AssertionError


@torch.no_grad()
def check_faithful(module: nn.Module, example: Tensor, exported: Exported, graph: Graph) -> None:
    """Raises TraceError if the module keeps state, or branches on the number of rows.

    It calls a snapshot twice, and then with each number of rows for which the trace may not hold.
    """
    shapes = (node.shape for node in (*graph.inputs, *graph.calls) if node.shape)
    width = max(prod(size or 1 for size in shape) for shape in shapes if None in shape)
    counts = {1, *_counts_that_break_guards(exported)}
    if not exported.guarded:
        most = min(_MAX_VALUES_UNPROMPTED // width, _MAX_ROWS_UNPROMPTED)
        counts |= {*range(2, 10), most, *_counts_in_code(module, example)}
    tried = sorted(rows for rows in counts if rows == 1 or 0 < rows * width <= _MAX_VALUES)
    copy, generator = snapshot(module), torch.Generator().manual_seed(0)
    run = Interpreter(graph.rewritten(_with_any_strides))
    _check_draws_do_not_matter(snapshot(module), repeated(example, _FEW_ROWS))
    for attempt, rows in enumerate([_FEW_ROWS, _FEW_ROWS, *tried]):
        x = repeated(example, rows)
        candidates = [x]
        # An example of zeros hides much, but an embedding may need it. On a GPU, an index past a
        # table's end is fatal, so there only the example's own rows are safe.
        if x.is_floating_point() and x.is_cpu:
            candidates.insert(0, x + torch.rand(x.shape, generator=generator).to(x))
        for candidate in candidates:
            with contextlib.suppress(*_MODULE_ERRORS), plain_conditions(x):
                expected = copy(candidate.clone())
                break
        else:
            continue
        if not _matches(run, candidate, expected) and not _differs_by_rounding(
            run, copy, candidate, expected
        ):
            raise _refusal(module, candidate, exported, is_first=attempt < 2)


def _with_any_strides(call: Node) -> Node:
    """Replaces a view by a reshape, since the tracer's idea of a result's strides may be wrong."""
    is_view = call.op is torch.ops.aten.view.default
    return call.becomes(torch.ops.aten.reshape.default, *call.args) if is_view else call


def in_float64(module: nn.Module, x: Tensor) -> Any:
    """Returns the result of a float64 copy of the module, or None if that does not run."""
    with contextlib.suppress(*_MODULE_ERRORS), plain_conditions(x):
        return snapshot(module).double()(x.double() if x.is_floating_point() else x)
    return None


def _differs_by_rounding(run: Interpreter, module: nn.Module, x: Tensor, expected: Any) -> bool:
    """Returns whether the graph is about as near to the module in float64 as the module itself."""
    exact = in_float64(module, x)
    with contextlib.suppress(*_MODULE_ERRORS), plain_conditions(x):
        again = module(x.clone())
        is_repeatable = _are_close(pytree.tree_leaves(again), expected, exact=expected)
        return exact is not None and is_repeatable and _matches(run, x, expected, exact)
    return False


def _check_draws_do_not_matter(module: nn.Module, x: Tensor) -> None:
    """Refuses a module whose result follows Python's or NumPy's random numbers.

    A trace keeps one draw. Many modules draw and ignore it, as for teacher forcing with ratio 0.
    """

    def states() -> bytes:
        return pickle.dumps((random.getstate(), np.random.get_state()))

    is_steady = True
    with contextlib.suppress(*_MODULE_ERRORS), plain_conditions(x):
        before, first = states(), module(x.clone())
        results = (module(x.clone()) for _ in range(_DRAWS if states() != before else 0))
        is_steady = all(_are_close(pytree.tree_leaves(y), first, first) for y in results)
    if not is_steady:
        lines = (line for line, _ in _lines(module, x) if "random" in _words(line))
        raise TraceError(
            f"The module's result is random{at(next(lines, None))}. Draw random numbers only "
            "`if self.training`."
        )


def _traced_rows(exported: Exported) -> Any:
    return exported.program.graph.find_nodes(op="placeholder")[-1].meta["val"].shape[0]


def _counts_that_break_guards(exported: Exported) -> Iterator[int]:
    """Yields, for each condition that the trace relied on, a number of rows that breaks it."""
    rows, guards = symbol_and_guards(_traced_rows(exported))
    for guard in guards:
        numbers = {abs(int(n)) for n in guard.atoms() if n.is_number and n.is_finite}
        # A quotient that is compared with a number changes near the product of the two.
        marks = numbers | {a * (b + step) for a in numbers for b in numbers for step in (0, 1)}
        near = sorted({n + step for n in marks for step in (-1, 0, 1)} | {*range(2, 10)})
        yield from [n for n in near if n >= 2 and guard.subs(rows, n) == False][:1]  # noqa: E712


def _counts_in_code(module: nn.Module, example: Tensor) -> set[int]:
    """Returns the numbers beside each one that the lines that run compare something with."""
    layers = [vars(layer) for layer in module.modules()]
    numbers = []
    for line, names in dict(_lines(module, repeated(example, _FEW_ROWS))).items():
        steps = _instructions(line)
        if any(step.opname == "COMPARE_OP" or step.argval in ("range", "min") for step in steps):
            for step in steps:
                if step.opname in ("LOAD_CONST", "LOAD_SMALL_INT"):
                    numbers.append(step.argval)
                elif step.opname in ("LOAD_ATTR", "LOAD_GLOBAL"):
                    numbers += [scope.get(step.argval) for scope in (names, *layers)]
    whole = {int(n) for n in numbers if type(n) in (int, float) and 1 < n < _MAX_VALUES}
    return {n + step for n in whole for step in (-1, 0, 1)}


def _lines(module: nn.Module, x: Tensor) -> list[tuple[Line, dict[str, Any]]]:
    copy = snapshot(module)
    with plain_conditions(x), contextlib.suppress(*_MODULE_ERRORS), recorded_lines() as lines:
        copy(x.clone())
    return lines


def _instructions(line: Line) -> list[dis.Instruction]:
    steps = dis.get_instructions(line.code)
    return [step for step in steps if step.positions and step.positions.lineno == line.number]


def _words(line: Line) -> set[str]:
    """Returns the names of the line's instructions, and of what they use."""
    return {word for step in _instructions(line) for word in (step.opname, step.argrepr)}


def _refusal(module: nn.Module, x: Tensor, exported: Exported, is_first: bool) -> TraceError:
    """Works out which line made the module differ from its graph for these rows."""
    traced = traced_value(_traced_rows(exported)) if exported.guarded else _FEW_ROWS
    usual, other = ([line for line, _ in _lines(module, y)] for y in (repeated(x, traced), x))
    forks = (i for i, pair in enumerate(zip(usual, other, strict=False)) if pair[0] != pair[1])
    fork = next(forks, min(len(usual), len(other)) if usual != other else 0)

    def first_with(*words: str) -> Line | None:
        return next((line for line in dict.fromkeys(other) if _words(line) & {*words}), None)

    writer = first_with("STORE_ATTR", "STORE_GLOBAL", "append", "random")
    if is_first and not fork and (writer or not first_with("COMPARE_OP")):
        return TraceError(
            "The module keeps state between calls, so no graph gives its results"
            f"{at(writer or (other[0] if other else None))}. Its result must depend only on its "
            "input and its weights: take any history from a window of rows."
        )
    branch = usual[fork - 1] if fork else first_with("COMPARE_OP") or first_with("CALL")
    return TraceError(
        f"For {len(x):,} rows the module takes another path than the one traced{at(branch)}. It "
        "must not branch on the number of rows: treat every batch alike."
    )


def _matches(run: Interpreter, x: Tensor, expected: Any, exact: Any = None) -> bool:
    try:
        with plain_conditions(x):
            results = run(x)
    except (RuntimeError, IndexError):
        return False
    return _are_close(results, expected, expected if exact is None else exact)


def _are_close(results: list[Any], expected: Any, exact: Any) -> bool:
    """Compares with `expected`, and also allows ten times that one's distance from `exact`."""
    for result, wanted, best in zip(
        results, *map(pytree.tree_leaves, (expected, exact)), strict=False
    ):
        if isinstance(wanted, Tensor) and wanted.numel():
            if result.numel() != wanted.numel():
                return False
            a, b, c = (y.flatten().cpu().to(torch.complex128) for y in (result, wanted, best))
            tolerance = _TOLERANCE if wanted.element_size() > 2 else 2**-4
            size, rounding = (y.abs().nan_to_num(posinf=0).max().item() for y in (b, b - c))
            allowed = tolerance * size + 10 * rounding
            if not torch.isclose(a, b, rtol=0, atol=allowed, equal_nan=True).all():
                return False
    return True
