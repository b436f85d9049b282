"""Turns a result into the output tensors of the Open Inference Protocol."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from sensorserve.codecs.tensors import NO_PARAMETERS, InferParameters, RequestedOutput, invalid
from sensorserve.inference.result import BAD, InferenceResult
from sensorserve.model.card import Column, ModelCard, TensorSpec, with_columns
from sensorserve.model.categories import label_text

BOUNDS = "lower", "upper"
_DEFAULT = "predictions", "quality"
_BUILT_IN = (*_DEFAULT, *BOUNDS, "flags")
_BUILT_IN_NAMES = frozenset(_BUILT_IN)


def requested_outputs(
    outputs: list[RequestedOutput], options: InferParameters, card: ModelCard
) -> dict[str, bool]:
    """Returns the outputs to send, and whether each goes as binary."""
    default = bool(options.binary_data_output)
    is_binary: dict[str, bool] = {} if outputs else dict.fromkeys(_DEFAULT, default)
    if card.is_typed and not outputs:
        is_binary |= {column.name: default for column in card.outputs if column.labels}
    for output in outputs:
        binary = (output.parameters or NO_PARAMETERS).binary_data
        is_binary[output.name] = default if binary is None else binary
    if outputs and (own := is_binary.keys() - _BUILT_IN) and own - named_outputs(card).keys():
        raise invalid(f"The outputs are {', '.join(_BUILT_IN)}, and the model's, by name")
    for name in BOUNDS if options.intervals else ():
        is_binary.setdefault(name, is_binary.get("predictions", default))
    return is_binary


def named_outputs(card: ModelCard) -> dict[str, tuple[TensorSpec, slice]]:
    """Returns what can be asked for by name, with its columns: each output, and each tensor."""
    named = {}
    for i, column in enumerate(card.outputs):
        dtype = card.output_dtype if column.is_discrete else "float32"
        named[column.name] = TensorSpec(column.name, dtype, [1], 1), slice(i, i + 1)
    return named | {tensor.name: (tensor, at) for tensor, at in with_columns(card.output_tensors)}


def output_values(card: ModelCard, result: InferenceResult, names: list[str]) -> dict[str, Any]:
    """Returns each output's array. That of text holds objects.

    An array of whole numbers has no NaN for a bad row, so then the quality is always among them.
    """
    arrays, named = {}, named_outputs(card) if not _BUILT_IN_NAMES.issuperset(names) else {}
    for name in names:
        if name == "flags":
            arrays[name] = np.zeros((len(result.quality), len(card.inputs) + 1), np.uint8)
            if (codes := result.all_flags(len(card.inputs))) is not None:
                arrays[name][:, : codes.shape[1]] = codes
        elif name in _BUILT_IN:
            arrays[name] = getattr(result, name)
        else:
            tensor, columns = named[name]
            values = _in_own_type(tensor, card.outputs[columns], result.predictions[:, columns])
            arrays[name] = values.reshape(-1, *tensor.shape)
            if values.dtype.kind in "biu" and (result.quality == BAD).any():
                arrays["quality"] = result.quality
    return arrays


def _in_own_type(tensor: TensorSpec, columns: list[Column], values: NDArray[Any]) -> NDArray[Any]:
    """Converts [rows, columns]. A bad row is NaN, "", false, or the integer farthest from 0."""
    if any(column.labels for column in columns):
        pairs = zip(columns, values.T.tolist(), strict=True)
        texts = [[label_text(column.shown(v)) or "" for v in part] for column, part in pairs]
        return np.array(texts, object).T
    if (dtype := np.dtype(tensor.dtype)).kind == "f":
        return np.ascontiguousarray(values, dtype)
    whole: NDArray[Any] = np.nan_to_num(values).astype(dtype)
    if dtype.kind != "b":
        whole[np.isnan(values)] = np.iinfo(dtype).min or np.iinfo(dtype).max
    return whole


def as_binary(values: NDArray[Any]) -> memoryview:
    """Returns a tensor's bytes. Each text follows its length of four bytes."""
    if values.dtype != object:
        return values.ravel().view(np.uint8).data
    encoded = (text.encode() for text in values.flat)
    return memoryview(b"".join(len(text).to_bytes(4, "little") + text for text in encoded))
