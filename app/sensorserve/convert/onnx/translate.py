"""Translates an ONNX graph node by node, or names all that it uses outside our set."""

from collections import ChainMap
from collections.abc import Iterable, Iterator, Mapping, MutableMapping
from typing import Any

import numpy as np
import torch
from onnx import AttributeProto, GraphProto, ModelProto, NodeProto, TensorProto, numpy_helper
from torch import Tensor

from sensorserve.compiler.graph import leaves
from sensorserve.convert.onnx.rules.table import ML, PATTERNS, RULES, Context, Findings, Rule
from sensorserve.convert.onnx.rules.text import Text
from sensorserve.convert.onnx.rules.values import (
    DTYPES,
    Computed,
    UnsupportedError,
    constant,
    listed,
    require,
)

NEWEST_OPSETS = {"": 29, ML: 5}
_MAX_FOLDED = 2**28  # The values in all the constants that are worked out.
_MAX_NAMED = 30
_LISTS = {AttributeProto.FLOATS: ("floats", np.float32), AttributeProto.INTS: ("ints", np.int64)}


def check_supported(model: ModelProto) -> None:
    """Raises UnsupportedError with every op, attribute, opset and type that is outside our set."""
    causes = list(_unsupported(model.graph))
    used = {_domain(node.domain) for node in model.graph.node}
    for domain, version in _opsets(model).items():
        if domain in used and version > NEWEST_OPSETS.get(domain, version):
            causes.append(
                f"opset {version} of {domain or 'ai.onnx'} (over {NEWEST_OPSETS[domain]})"
            )
    _refuse(causes)


def _refuse(causes: Iterable[str]) -> None:
    if named := list(dict.fromkeys(causes)):
        more = f"; and {len(named) - _MAX_NAMED} more" * (len(named) > _MAX_NAMED)
        raise UnsupportedError(
            f"it uses what is not supported: {'; '.join(named[:_MAX_NAMED])}{more}"
        )


def _unsupported(graph: GraphProto) -> Iterator[str]:
    types = [tensor.data_type for tensor in graph.initializer]
    types += [v.type.tensor_type.elem_type for v in (*graph.input, *graph.output)]
    for value in graph.input:
        if (kind := value.type.WhichOneof("value")) != "tensor_type":
            yield f"an input of {kind}"
    if graph.sparse_initializer:
        yield "a sparse initializer"
    for node in graph.node:
        domain, name = _domain(node.domain), node.op_type[:80]
        if (domain, name) == ("", "If"):
            for branch in node.attribute:
                yield from _unsupported(branch.g)
        elif rule := RULES.get((domain, name)):
            attributes = {a.name[:80]: _simple_value(a) for a in node.attribute}
            yield from (f"{name} with {cause}" for cause in rule.refused_attributes(attributes))
            types += [a.t.data_type for a in node.attribute]
            types += [a.i for a in node.attribute if (name, a.name) == ("Cast", "to")]
        else:
            yield f"the op {domain[:80]}{'.' * bool(domain)}{name}"
    for code in sorted(set(types) - {TensorProto.UNDEFINED, TensorProto.STRING, *DTYPES}):
        is_known = code in TensorProto.DataType.values()
        yield f"the type {TensorProto.DataType.Name(code).lower() if is_known else code}"


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else name


def _opsets(model: ModelProto) -> dict[str, int]:
    return {_domain(opset.domain): opset.version for opset in model.opset_import}


def _simple_value(attribute: AttributeProto) -> Any:
    """Returns an attribute that is a number or a text, and None for any other."""
    if attribute.type == AttributeProto.STRING:
        return attribute.s.decode(errors="replace")
    return {AttributeProto.INT: attribute.i, AttributeProto.FLOAT: attribute.f}.get(attribute.type)


def translate(model: ModelProto, inputs: Mapping[str, Any], findings: Findings) -> dict[str, Any]:
    """Returns the value of each of the graph's outputs. It must have passed `check_supported`."""
    translator = _Translator(_opsets(model), findings)
    results = translator.run(model.graph, dict(inputs))
    _refuse(translator.causes)
    return {output.name: y for output, y in zip(model.graph.output, results, strict=True)}


class _Refused:
    """Stands for the result of a node that was refused, or that follows one."""


class _Translator:
    def __init__(self, opsets: dict[str, int], findings: Findings) -> None:
        self._opsets, self._findings, self._folded = opsets, findings, 0
        self.causes: list[str] = []

    def run(self, graph: GraphProto, values: MutableMapping[str, Any]) -> list[Any]:
        values.update({tensor.name: self._constant(tensor) for tensor in graph.initializer})
        for node in _needed(graph):
            inputs = [_value(values, name) if name else None for name in node.input]
            results: tuple[Any, ...] = (_Refused,) * len(node.output)
            try:
                if not any(x is _Refused for x in inputs):
                    results = self._results(node, inputs, values)
            except UnsupportedError as error:
                self.causes.append(f"{node.op_type} with {error}")
            except Exception as error:  # A damaged node can raise anything.
                reason = str(error).partition("\n")[0][:200] or type(error).__name__
                raise ValueError(
                    f"its {node.op_type} node {node.name[:80]!r} fails for one row: {reason}"
                ) from error
            values.update(zip(node.output, results, strict=False))
        return [_value(values, output.name) for output in graph.output]

    def _results(
        self, node: NodeProto, inputs: list[Any], values: MutableMapping[str, Any]
    ) -> tuple[Any, ...]:
        if node.op_type == "If":
            taken = "then_branch" if listed(inputs[0], "cond")[0] else "else_branch"
            (branch,) = (a.g for a in node.attribute if a.name == taken)
            return tuple(self.run(branch, ChainMap({}, values)))
        domain, attributes = _domain(node.domain), {a.name: self._given(a) for a in node.attribute}
        c = Context(node.op_type, self._opsets.get(domain, 1), len(node.output), self._findings)
        matches = (pattern(*inputs) for pattern in PATTERNS.get(c.op, ()))
        if (y := next((y for y in matches if y is not None), None)) is not None:
            return (y,)
        if c.op == "Imputer" and inputs[0].dtype == torch.float64:
            self._findings.imputed_doubles.add(node.output[0])
        results = _applied(RULES[domain, c.op], c, inputs, attributes)
        require(not any(node.output[len(results) :]), f"over {len(results)} outputs")
        for y in leaves(results):
            if isinstance(y, Computed) and not any(y is x for x in leaves(inputs)):
                y.made_by, y.node.origin = (c.op, inputs, attributes), node.name[:80] or c.op
            self._folded += y.numel() if isinstance(y, Tensor) else 0
        if self._folded > _MAX_FOLDED:
            raise ValueError(f"the file's constants come to over {_MAX_FOLDED:,} values")
        return results

    def _given(self, attribute: AttributeProto) -> Any:
        if attribute.type == AttributeProto.TENSOR:
            return self._constant(attribute.t)
        if attribute.type == AttributeProto.STRINGS:
            return np.array([text.decode() for text in attribute.strings], object)
        if attribute.type in _LISTS:
            field, dtype = _LISTS[attribute.type]
            return np.array(getattr(attribute, field), dtype)
        return _simple_value(attribute)

    def _constant(self, tensor: TensorProto) -> Any:
        try:
            array = numpy_helper.to_array(tensor)
        except (TypeError, ValueError) as error:
            raise ValueError(f"its tensor {tensor.name[:80]!r} is damaged: {error}") from error
        if tensor.data_type == TensorProto.STRING:
            return self._findings.vocabularies.text(array)
        return torch.tensor(array)


def _needed(graph: GraphProto) -> list[NodeProto]:
    """Returns the nodes that the outputs may depend on. A branch may read any earlier value."""
    names, needed, has_branch = {output.name for output in graph.output}, [], False
    for node in reversed(graph.node):
        if has_branch or names.intersection(node.output):
            needed.append(node)
            names.update(node.input)
            has_branch |= node.op_type == "If"
    return needed[::-1]


def _value(values: Mapping[str, Any], name: str) -> Any:
    if name not in values:
        raise ValueError(f"it reads {name[:80]!r}, which no earlier node gives")
    return values[name]


def _applied(
    rule: Rule, c: Context, inputs: list[Any], attributes: dict[str, Any]
) -> tuple[Any, ...]:
    """Returns the rule's results. An op that moves text moves its codes and its vocabularies."""

    def results(inputs: Iterable[Any]) -> tuple[Any, ...]:
        y = rule.function(c, *inputs, **attributes)
        return y if isinstance(y, tuple) else (y,)

    texts = [x for x in inputs if isinstance(x, Text)]
    if not texts or rule.text == "reads":
        return results(inputs)
    require(rule.text == "moves", "text")
    codes = results(x.codes if isinstance(x, Text) else x for x in inputs)
    numbers = torch.cat([x.vocabulary.flatten() for x in texts])
    if len(numbers.unique()) == 1:
        return tuple(Text(y, numbers[0].expand(y.shape)) for y in codes)
    moved = results(x.vocabulary if isinstance(x, Text) else constant(x, "indices") for x in inputs)
    return tuple(map(Text, codes, moved))
