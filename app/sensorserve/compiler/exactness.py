"""Finds the calls that must stay as they were written."""

from sensorserve.compiler.graph import Graph, Node

_STEPPED = "floor ceil round trunc frac sign remainder fmod floor_divide threshold hardshrink"
_STEPS = frozenset(f"aten.{name}" for name in _STEPPED.split())
_PRODUCTS = frozenset(["aten.linear", "aten.conv1d", "aten.convolution"])


def before_a_step(graph: Graph) -> set[Node]:
    """Returns the arithmetic whose last bit can decide a comparison, a floor or an index.

    A program divides by multiplying and folds constants, so its 41 / 41 may fall short of 1. No
    module can count on the last bit of a matrix product, so the search ends there.
    """
    exact: set[Node] = set()
    for call in reversed(graph.calls):
        if call in exact or _is_stepped(call):
            exact.update(each for each in call.sources() if each.name not in _PRODUCTS)
    return exact


def relies_on_strides(graph: Graph) -> bool:
    """Returns whether a call reads its argument's memory as it lies, which compiling changes."""
    names = (str(call.op) for call in graph.calls)
    return any(
        "as_strided" in n or n.startswith(("aten.view.dtype", "aten.view_as_complex"))
        for n in names
    )


def _is_stepped(call: Node) -> bool:
    if call.dtype is not None and not (call.dtype.is_floating_point or call.dtype.is_complex):
        return True
    return call.name in _STEPS or call.kwargs.get("rounding_mode") is not None
