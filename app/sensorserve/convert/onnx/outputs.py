"""Lays an ONNX file's output tensors out as named columns."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from msgspec import structs

from sensorserve.compiler.passes.value_range import Ranges
from sensorserve.convert import signature
from sensorserve.convert.matrix_module import join
from sensorserve.convert.onnx.inputs import check_names, default_names
from sensorserve.convert.onnx.rules.table import Findings
from sensorserve.convert.onnx.rules.text import Text
from sensorserve.convert.onnx.rules.values import (
    Computed,
    aten,
    call,
    cast,
    graph_between,
    reshape,
    with_rows,
)
from sensorserve.convert.signature import Part
from sensorserve.model.card import MAX_WHOLE_FLOAT32, Column
from sensorserve.model.categories import label_text

_PROBABILITY = re.compile("probabilit(y|ies)")


def output_parts(results: Mapping[str, Any], names: Any, findings: Findings) -> dict[str, Part]:
    """Returns the part of each output, by the file's name for it."""
    example = {}
    for name, y in results.items():
        if not isinstance(_codes(y), Computed | torch.Tensor):
            raise ValueError(f"its output {name[:80]!r} is not a tensor")
        shape = list(_codes(y).shape)
        if 1 in shape:  # That of the one row.
            shape.remove(1)
        example[name] = torch.zeros(
            1, *shape, dtype=torch.int64 if isinstance(y, Text) else y.dtype
        )
    if not (is_named := bool(names)):
        names = {name: _default_names(name, example, findings.classes) for name in example}
        names = names if len(names) > 1 else next(iter(names.values()))
    whole = example if len(example) > 1 else next(iter(example.values()))
    parts = dict(zip(results, signature.output_parts(whole, names, 1), strict=True))
    if is_named:
        check_names(parts, "--output")
    for name, y in results.items():
        if isinstance(y, Text):
            labels = map(findings.vocabularies.labels, y.vocabulary.flatten().tolist())
            pairs = zip(parts[name].columns, labels, strict=True)
            columns = [structs.replace(c, type="category", labels=own) for c, own in pairs]
            parts[name] = replace(parts[name], columns=columns)
        elif _is_by_class(name) and y.dtype.is_floating_point:
            columns = [structs.replace(c, probability=True) for c in parts[name].columns]
            parts[name] = replace(parts[name], columns=columns)
    return parts


def _is_by_class(name: str) -> bool:
    """Returns whether an output is named as skl2onnx and onnxmltools name a classifier's scores."""
    return name in ("probabilities", "output_probability")


def with_scores_named(columns: list[Column], answers: torch.Tensor) -> list[Column]:
    """Renames the "probabilities" that are none, as a support vector machine's are."""
    values = answers[:, [column.probability for column in columns]]
    if ((values > -1e-3) & (values < 1 + 1e-3)).all():
        return columns
    return [
        structs.replace(c, name=_PROBABILITY.sub("score", c.name)) if c.probability else c
        for c in columns
    ]


def _default_names(name: str, example: dict[str, torch.Tensor], classes: list[Any]) -> list[str]:
    width = example[name].shape[-1]
    if _is_by_class(name) and example[name].shape == (1, len(classes)):
        return [f"probability_{label_text(label)}" for label in classes]
    plainer = {"output_label": "label", "variable": "y1"}.get(name, name)  # For skl2onnx's names.
    if name.isdecimal():  # PyTorch's older exporter numbers an output that it has no name for.
        plainer = f"y{[*example].index(name) + 1}"
    return default_names(
        name if plainer in example else plainer, width, "y", is_alone=len(example) == 1
    )


def joined(results: Mapping[str, Any], parts: Mapping[str, Part], matrix: Computed) -> Computed:
    """Returns the matrix of outputs. It is float64 if float32 might round a whole number."""
    *tensors, _ = with_rows(*map(_codes, results.values()), matrix)
    ranges = Ranges()
    for node in graph_between([matrix], tensors).calls:
        ranges(node)
    is_narrow = all(
        y.dtype.is_floating_point or ranges(y.node).is_within(-MAX_WHOLE_FLOAT32, MAX_WHOLE_FLOAT32)
        for y in tensors
    )
    if is_narrow:  # A float64 plan stays one call only if its rounding to float32 comes last.
        tensors = [*map(_unrounded, tensors)]
    shaped = [reshape(y, part.spec.shape) for y, part in zip(tensors, parts.values(), strict=True)]
    is_wide = not is_narrow or any(y.dtype == torch.float64 for y in tensors)
    y = join(shaped, [*parts.values()], torch.float64 if is_wide else torch.float32, call)
    return cast(y, torch.float32) if is_narrow else y  # type: ignore[no-any-return]


def _unrounded(y: Computed) -> Computed:
    """Returns what a float32 result was cast from, if that is float64."""
    is_cast = y.node.op is aten._to_copy.default and y.dtype == torch.float32
    if is_cast and y.node.args[0].dtype == torch.float64:
        return Computed(y.node.args[0], y.meta.double())
    return y


def _codes(y: Any) -> Any:
    return y.codes if isinstance(y, Text) else y
