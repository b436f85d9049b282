"""Finds where a graph calls plug-ins' functions, and puts their references in their place.

A graph holds a function's ops, and not its arguments. So these are guessed from the values around
the op. To test a guess, the op returns noise, both to the graph and to the function. The guess
holds if the function makes the graph's call, and returns one of the graph's values. No kernel runs.
"""

import inspect
from collections import ChainMap
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from itertools import product
from math import inf, nan, prod
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sensorserve.compiler.graph import Graph, Node, leaves, map_leaves
from sensorserve.errors import is_out_of_memory
from sensorserve.ops.opinfo.info import Sample
from sensorserve.ops.plugin_reference import PluginError, UserOpHook, call_reference, is_user_op
from sensorserve.ops.plugins import Plugin, plugins_of
from sensorserve.torch_internals import OpOverload, schema_of

_ROWS = 17
_MAX_GUESSES = 2048  # For each call, and each form of a function's samples.
_MAX_GUESSED_INT = 2**16  # A function might allocate this many values.
_Values = Mapping[Node, Any]


@dataclass(frozen=True)
class FunctionCall:
    """Says that the graph's `result` is what a plug-in's function gives for these arguments."""

    plugin: Plugin
    op: OpOverload
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: Node
    dtype: torch.dtype

    def sample(self, values: _Values) -> Sample:
        """Returns the arguments, with each node's value in its place."""
        args, kwargs = _looked_up((self.args, self.kwargs), values)
        return Sample(*args, **kwargs)

    def reference(self, sample: Sample, dtype: torch.dtype) -> Tensor:
        """Returns the reference's result with its floats in `dtype`, or raises PluginError."""
        sample = sample.map(lambda x: x.to(dtype) if x.dtype == torch.float32 else x)
        try:
            return call_reference(self.plugin.info, sample)
        except Exception as error:
            if isinstance(error, PluginError) or is_out_of_memory(error):
                raise
            cause = str(error).partition("\n")[0][:200]
            raise PluginError(
                f"the reference of {self.plugin.info.name!r} fails for the model's arguments, "
                f"{describe(sample.args, sample.kwargs)} in {dtype}: {cause}. "
                "Register a reference that takes them"
            ) from error


def describe(args: Any, kwargs: Mapping[str, Any]) -> str:
    """Returns a call's arguments as text, such as (Tensor[rows, 3], 0.25)."""

    def text(value: Any) -> str:
        if isinstance(value, Node | Tensor):
            sizes = ("rows" if size is None else str(size) for size in value.shape or ())
            return f"Tensor[{', '.join(sizes)}]" if value.shape is not None else "a size"
        return f"[{', '.join(map(text, value))}]" if isinstance(value, list) else repr(value)

    named = (f"{name}={text(value)}" for name, value in kwargs.items())
    return f"({', '.join([*map(text, args), *named])[:120]})"


@torch.no_grad()
def find_function_calls(
    graph: Graph, samples: Tensor, most_rows: int = _ROWS
) -> list[FunctionCall]:
    """Returns the calls of registered functions that the graph makes, given rows of its input."""
    rows = torch.linspace(0, len(samples) - 1, min(_ROWS, most_rows)).long()
    values = {graph.inputs[0]: samples[rows]}
    found: dict[Node, list[FunctionCall]] = {}
    used: list[FunctionCall] = []
    for position, call in enumerate(graph.calls):
        if all(source in values for source in call.sources()):
            if not is_user_op(call.op):
                values[call] = _evaluated(call, values)
                continue
            for match in _matches(graph, position, values):
                found.setdefault(match.result, []).append(match)
        faults = []
        for match in found.get(call, ()):
            try:
                match.reference(match.sample(values), torch.float64)
                values[call] = _reference_value(match, values)
                used.append(match)
            except PluginError as fault:
                faults.append(fault)
        if faults and call not in values:
            raise faults[0]
    return used


def with_references(graph: Graph, calls: list[FunctionCall]) -> Graph:
    """Returns the graph with no plug-in's op left in it, or raises PluginError.

    An op is left if the model uses a result of it that no reference gives, such as a sum's terms.
    """
    stand_ins = {
        call.result: call.result.becomes(_stand_in, call.plugin, call.dtype, call.args, call.kwargs)
        for call in calls
    }
    new = {node: node for node in graph.inputs}
    for node in graph.calls:
        new[node] = stand_ins.get(node, node).mapped(lambda leaf: _looked_up(leaf, new))
    renewed = [new[node] for node in graph.calls]
    graph = Graph(graph.inputs, renewed, _looked_up(graph.outputs, new)).pruned()
    for node in graph.calls:
        if is_user_op(node.op):
            several = len(schema_of(node.op).returns) > 1
            what = "a function for each result that the model uses" if several else "the op itself"
            raise PluginError(
                f"its call {node.name}{describe(node.args, node.kwargs)} cannot be checked, since "
                "no registered function makes that call and returns all that the model uses of it. "
                f"Give sensorserve.ops.register {what}, with a reference that takes its arguments"
            )
    return graph


def _stand_in(plugin: Plugin, dtype: torch.dtype, args: Any, kwargs: Any) -> Tensor:
    return call_reference(plugin.info, Sample(*args, **kwargs)).to(dtype)


def _reference_value(call: FunctionCall, values: _Values) -> Tensor:
    value, wanted = call.reference(call.sample(values), torch.float32), call.result.shape
    shape = zip(value.shape, wanted or (), strict=False)
    if wanted is not None and (
        value.dim() != len(wanted) or any(size not in (given, None) for given, size in shape)
    ):
        raise PluginError(
            f"the reference of {call.plugin.info.name!r} gives {describe([value], {})}, where the "
            f"function gives {describe([call.result], {})}"
        )
    return value.to(call.dtype)


def _looked_up(arguments: Any, values: _Values) -> Any:
    return map_leaves(lambda leaf: values[leaf] if isinstance(leaf, Node) else leaf, arguments)


def _evaluated(call: Node, values: _Values) -> Any:
    return call.op(*_looked_up(call.args, values), **_looked_up(call.kwargs, values))


def _matches(graph: Graph, position: int, values: dict[Node, Any]) -> Iterator[FunctionCall]:
    """Yields the results that each registered function explains, of the op call at `position`."""
    call = graph.calls[position]
    for plugin in plugins_of(call.op):
        reach = 8 + 2 * max(len(calls) for _, calls in plugin.traces)
        trials = [_Trial(graph.calls[position:], values, reach, noise) for noise in _NOISES]
        before = graph.calls[max(0, position - reach) : position]
        around = [call, *reversed(before), *trials[0].evaluated[:reach]]
        for args, kwargs in _guesses(plugin, call, around, values):
            results: dict[Node, Tensor] | None = None
            for trial in trials:
                results = trial.results_of(plugin.info.function, args, kwargs, results)
            if results:
                for node, value in results.items():
                    yield FunctionCall(plugin, call.op, args, kwargs, node, value.dtype)
                break


# Small positive values survive a root or a log. The others reveal a ReLU, a clamp or nan_to_num.
_NOISES: tuple[Callable[[Tensor], Tensor], ...] = (
    Tensor.sigmoid,
    lambda z: (5 * z).sinh(),
    lambda z: torch.where(z.abs() < 0.3, nan, torch.where(z.abs() > 1, z * inf, z)),
)


class _Trial:
    """Runs calls from a plug-in's op on, with noise for the result of every plug-in's op."""

    def __init__(
        self, calls: list[Node], values: dict[Node, Any], reach: int, noise: Callable[..., Tensor]
    ) -> None:
        self.evaluated: list[Node] = []
        self._values, self._noise = ChainMap({}, values), noise
        self._generator = torch.Generator().manual_seed(0)
        self._op_calls: list[tuple[OpOverload, list[Any], Any]] = []
        self._dependents: dict[Node, Any] = {}
        with UserOpHook(self._invent):
            for call in calls:
                with suppress(KeyError, IndexError, RuntimeError):  # Noise is no valid index.
                    self._values[call] = _evaluated(call, self._values)
                    self.evaluated.append(call)
                    if call is calls[0] or not self._dependents.keys().isdisjoint(call.sources()):
                        self._dependents[call] = self._values[call]
                if len(self._dependents) >= reach:
                    break

    def results_of(
        self, function: Callable[..., Any], args: Any, kwargs: Any, among: _Values | None
    ) -> dict[Node, Tensor]:
        """Returns the op's dependents whose value the function gives, of those `among` if given."""
        if among is not None and not among:
            return {}
        args, kwargs = _looked_up((args, kwargs), self._values)
        sample, recalled = Sample(*args, **kwargs).map(Tensor.clone), list[Any]()

        def recall(op: OpOverload, args: Any, kwargs: Any) -> Any:
            recalled.append(op)
            return self._recall(op, args, kwargs)

        try:
            with UserOpHook(recall):
                result = sample.call(function)
        except Exception as error:  # A wrong guess can make the function raise anything.
            if is_out_of_memory(error):
                raise
            return {}
        if not recalled or not isinstance(result, Tensor):
            return {}
        nodes = (node for node in self._dependents if among is None or node in among)
        return {node: result for node in nodes if _same(result, self._dependents[node])}

    def _recall(self, op: OpOverload, args: Any, kwargs: Any) -> Any:
        arguments = Node(op, args, kwargs).arguments()
        for known_op, known_arguments, result in self._op_calls:
            if known_op is op and _same(arguments, known_arguments):
                return map_leaves(lambda y: y.clone() if isinstance(y, Tensor) else y, result)
        raise KeyError(op)

    def _invent(self, op: OpOverload, args: Any, kwargs: Any) -> Any:
        with suppress(KeyError):
            return self._recall(op, args, kwargs)
        fakes = Sample(*args, **kwargs).map(lambda x: x.to("meta")).call(op)
        result = map_leaves(self._noise_like, fakes)
        self._op_calls.append((op, Node(op, args, kwargs).arguments(), result))
        return result

    def _noise_like(self, fake: Any) -> Any:
        if not isinstance(fake, Tensor):
            return fake
        noise = self._noise(torch.randn(fake.shape, generator=self._generator))
        if fake.dtype == torch.bool:
            return noise > 0.5
        return (noise if fake.is_floating_point() else noise.round().long()).to(fake.dtype)


def _same(a: Any, b: Any) -> bool:
    """Returns whether two values, or lists of them, are equal but for rounding."""
    if isinstance(a, list | tuple) and isinstance(b, list | tuple):
        return len(a) == len(b) and all(map(_same, a, b))
    if not isinstance(a, Tensor) or not isinstance(b, Tensor):
        return not isinstance(a, Tensor) and not isinstance(b, Tensor) and _equal(a, b)
    if a.is_meta or (a.shape, a.dtype) != (b.shape, b.dtype):
        return a is b
    if not a.is_floating_point():
        return torch.equal(a, b)
    typical = b.abs().nanmedian().nan_to_num(posinf=0).item()
    return torch.allclose(a, b, rtol=1e-5, atol=1e-5 * typical, equal_nan=True)


def _equal(a: Any, b: Any) -> bool:
    return bool(a == b or (a != a and b != b))


class _Parameter(NamedTuple):
    name: str
    example: Any  # The sample's value, or else the default.
    by_name: bool


def _guesses(
    plugin: Plugin, call: Node, around: list[Node], values: _Values
) -> Iterator[tuple[tuple[Any, ...], dict[str, Any]]]:
    """Yields arguments with which the function might make this call, the likeliest first."""
    given = (item for node in around for item in (*node.arguments(), *node.sources()))
    nearby = [item for item in given if all(_is_guessable(x, values) for x in leaves(item))]
    forms = set()
    for sample, calls in plugin.traces:
        traced = next((Node(*each) for each in calls if each[0] is call.op), None)
        form = repr(sample.map(lambda x: x.new_empty(0)).args)
        if traced is None or form in forms:
            continue
        forms.add(form)
        parameters = _parameters(plugin.info.function, call.op, sample)
        options = [_options(p, i, traced, call, nearby, values) for i, p in enumerate(parameters)]
        while prod(map(len, options)) > _MAX_GUESSES:
            max(reversed(options), key=len).pop()
        for ranks in sorted(product(*(range(len(each)) for each in options)), key=sum):
            chosen = [each[rank] for each, rank in zip(options, ranks, strict=True)]
            yield _as_arguments(parameters, chosen, len(sample.args))


def _is_guessable(leaf: Any, values: _Values) -> bool:
    if isinstance(leaf, Node):
        return leaf in values
    return type(leaf) is not int or abs(leaf) <= _MAX_GUESSED_INT


def _parameters(function: Callable[..., Any], op: OpOverload, sample: Sample) -> list[_Parameter]:
    """Lists the function's parameters. One that takes *args, as an op does, has the op's."""
    declared = [_Parameter(a.name, a.default_value, a.kwarg_only) for a in schema_of(op).arguments]
    with suppress(ValueError, TypeError):
        own = inspect.signature(function).parameters.values()
        if all(p.kind != p.VAR_POSITIONAL for p in own):
            named = [_Parameter(p.name, p.default, p.kind == p.KEYWORD_ONLY) for p in own]
            if any(p.kind == p.VAR_KEYWORD for p in own):
                taken = {p.name for p in named}
                later = (p for p in declared[len(named) - 1 :] if p.name not in taken)
                named[-1:] = [p._replace(by_name=True) for p in later]
            declared = named
    names = [p.name for p in declared if not p.by_name] + [""] * len(sample.args)
    sampled = [_Parameter(names[i], value, False) for i, value in enumerate(sample.args)]
    return sampled + [p for i, p in enumerate(declared) if p.by_name or i >= len(sampled)]


def _options(
    parameter: _Parameter, index: int, traced: Node, call: Node, nearby: list[Any], values: _Values
) -> list[Any]:
    """Lists a parameter's possible values: first the op's arguments that it seems to be."""
    example, names = parameter.example, [a.name for a in schema_of(call.op).arguments]
    places = [i for i, value in enumerate(traced.arguments()) if _same(value, example)]
    places.sort(key=lambda i: (names[i] != parameter.name, abs(i - index)))
    options = [call.arguments()[i] for i in places]
    has_tensor = any(isinstance(leaf, Tensor) for leaf in leaves(example))
    if not has_tensor:
        options.append(example)
    if not (has_tensor and options):
        kind = _kind(example)
        options += [x for x in nearby if example is None or _kind(_looked_up(x, values)) == kind]
    unique = {id(x) if isinstance(x, Node | Tensor | list) else repr(x): x for x in options}
    return list(unique.values())


def _kind(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return frozenset(map(_kind, value))
    if isinstance(value, Tensor):
        return Tensor, value.is_floating_point()
    return float if type(value) is int else type(value)


def _as_arguments(
    parameters: list[_Parameter], chosen: list[Any], required: int
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Leaves out the defaults that the samples leave out, since the reference may lack them."""
    pairs = list(zip(parameters, chosen, strict=True))
    positional = [(p, value) for p, value in pairs if not p.by_name]
    while len(positional) > required and _same(positional[-1][0].example, positional[-1][1]):
        positional.pop()
    named = {p.name: value for p, value in pairs if p.by_name and not _same(p.example, value)}
    return tuple(value for _, value in positional), named
