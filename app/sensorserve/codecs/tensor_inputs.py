"""Turns the input tensors of the Open Inference Protocol into a request's rows."""

import math
from collections.abc import Iterator
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sensorserve.codecs.tensors import (
    NO_PARAMETERS,
    InferInput,
    InferParameters,
    invalid,
    numpy_dtype,
)
from sensorserve.common.arrays import Float64Array
from sensorserve.feedback.observation import MAX_NAME
from sensorserve.inference.request import InferenceRequest, check_row_count
from sensorserve.inference.windows import Fleet
from sensorserve.model.card import Column, ModelCard, with_columns
from sensorserve.model.categories import label_text

_OPTIONAL = frozenset({"history", "lengths", "asset"})
# The types of a datatype's values in JSON, and the array that they go into.
_JSON_TYPES: dict[str, Any] = {"BYTES": ({str, type(None)}, object), "BOOL": ({bool}, np.bool_)}
_JSON_NUMBERS = {float, int, type(None)}, np.float64
_EXACT_BELOW = {"FP16": 2**11, "FP32": 2**24}  # A larger whole number may have been rounded.


def read_inputs(
    request: InferenceRequest,
    tensors: list[InferInput],
    binary: memoryview,
    card: ModelCard,
    options: InferParameters,
    max_rows: int,
) -> None:
    """Sets the request's rows, and any history, series and assets, from the tensors."""
    if len(tensors) == 1 and _is_plain(tensors[0], card):  # Nearly every request is.
        check_row_count(math.prod(tensors[0].shape[:-1]), max_rows)
        if (values := _values(tensors[0], binary)).ndim == 2:
            request.readings = values
        else:
            request.set_windows(Fleet.of_windows(values), card)
        return
    blocks, arrays, is_windows = _blocks(tensors, card), {}, False
    for tensor, data in zip(tensors, _binary_parts(tensors, binary), strict=True):
        if (name := tensor.name) in blocks or name == "history":
            columns = card.inputs[blocks.get(name, slice(None))]
            shape = _shape(tensor, len(columns), may_be_empty=name not in blocks)
            check_row_count(shape[0] * shape[1], max_rows)
            values = _values(tensor, data).reshape(-1, len(columns))
            if card.is_typed or values.dtype.kind in "Ob":
                values = _typed(tensor, values, columns, bool(options.category_indices))
            arrays[name] = values.reshape(shape)
            is_windows |= shape[1] > 1 or len(tensor.shape) == 3
        else:
            check_row_count(math.prod(tensor.shape) // (2 if name == "lengths" else 1), max_rows)
            arrays[name] = _values(tensor, data)
    rows = _side_by_side({name: arrays.pop(name) for name in blocks}, blocks, card)
    if "history" in arrays:
        request.history = arrays["history"][:, 0]
    if is_windows:
        request.set_windows(Fleet.of_windows(rows), card)
    else:
        request.readings = rows[:, 0]
    if "lengths" in arrays:
        request.set_fleet(_fleet(request, arrays["lengths"]))
    if "asset" in arrays:
        request.set_assets(_assets(request, arrays["asset"]), card)


def _is_plain(tensor: InferInput, card: ModelCard) -> bool:
    """Returns whether it holds all the readings as numbers, in rows or in windows."""
    fits = tensor.shape[1:][-1:] == [len(card.inputs)] and 0 not in tensor.shape
    is_numbers = not card.is_typed and tensor.datatype not in _JSON_TYPES
    return tensor.name == "features" and fits and is_numbers


def _blocks(tensors: list[InferInput], card: ModelCard) -> dict[str, slice]:
    """Returns the columns in each tensor of readings, in order, or raises if the names are wrong.

    They are in `features`, in a tensor for each input, or in the module's own tensors.
    """
    sent = {tensor.name for tensor in tensors}
    if len(sent) < len(tensors):
        raise invalid("Two tensors in inputs have the same name")
    if sent == {"features"}:
        return {"features": slice(None)}
    by_column = {column.name: slice(i, i + 1) for i, column in enumerate(card.inputs)}
    by_tensor = {tensor.name: columns for tensor, columns in with_columns(card.input_tensors)}
    for blocks in by_column, by_tensor, {"features": slice(None)}:
        if blocks and sent - _OPTIONAL <= blocks.keys() <= sent:
            return blocks
    nearest = max(by_column, by_tensor, key=lambda blocks: len(blocks.keys() & sent))
    if absent := [name for name in nearest if name not in sent]:
        detail = f"There is none for {absent[0]!r}"
    else:
        extra = next(i for i, t in enumerate(tensors) if t.name not in nearest.keys() | _OPTIONAL)
        detail = f"inputs[{extra}] is none of these"
    own = f", or the tensors {', '.join(by_tensor)}" if by_tensor else ""
    raise invalid(
        f"The inputs are features, or one tensor for each of the model's inputs{own}, with an "
        f"optional history, lengths and asset. {detail}"
    )


def _binary_parts(tensors: list[InferInput], binary: memoryview) -> Iterator[memoryview]:
    """Yields each tensor's share of what follows the JSON. The last gets all that is left."""
    for tensor in tensors[:-1]:
        size = (tensor.parameters or NO_PARAMETERS).binary_data_size or 0
        yield binary[:size]
        binary = binary[size:]
    yield binary


def _shape(tensor: InferInput, width: int, may_be_empty: bool) -> tuple[int, int, int]:
    """Returns a tensor of readings' shape as [rows, window, columns]. Only history may be empty."""
    rows, *rest = tensor.shape
    is_matrix = tensor.name == "features" or may_be_empty
    if width == 1 and not is_matrix and len(rest) < 2:
        rest = [*rest, 1]
    fits = rest[-1:] == [width] and 0 not in rest
    if fits and (len(rest) == 1 if may_be_empty else rows):
        return rows, math.prod(rest[:-1]), width
    shape = "[rows] or [rows, 1]" if width == 1 and not is_matrix else f"[rows, {width}]"
    windows = "" if may_be_empty else f", or for windows [rows, window, {width}]"
    raise invalid(f"{tensor.name} must have shape {shape}{windows}, not {tensor.shape}")


def _values(tensor: InferInput, binary: memoryview) -> NDArray[Any]:
    """Returns a tensor's values as float64, bool, or for BYTES as text."""
    size, count = (tensor.parameters or NO_PARAMETERS).binary_data_size, math.prod(tensor.shape)
    if (tensor.data is None) == (size is None):
        raise invalid(f"{tensor.name} needs either data or parameters.binary_data_size")
    if tensor.data is not None:
        return _from_json(tensor, tensor.data, has_binary=bool(binary)).reshape(tensor.shape)
    if tensor.datatype == "BYTES":
        if size != len(binary):
            raise invalid(f"binary_data_size is {size:,}, but {len(binary):,} follow the JSON")
        return np.array(_texts(tensor.name, bytes(binary), count), object).reshape(tensor.shape)
    dtype = numpy_dtype(tensor.datatype)
    if not (needed := count * dtype.itemsize) == size == len(binary):
        raise invalid(
            f"The shape needs {needed:,} bytes, but binary_data_size is {size:,} and "
            f"{len(binary):,} follow the JSON"
        )
    if tensor.datatype == "BOOL":
        return np.asarray(np.frombuffer(binary, np.uint8).reshape(tensor.shape) != 0)
    with np.errstate(invalid="ignore"):  # A signalling NaN is a missing reading too.
        return np.frombuffer(binary, dtype).astype(np.float64).reshape(tensor.shape)


def _from_json(tensor: InferInput, data: list[Any], has_binary: bool) -> NDArray[Any]:
    kinds = {*map(type, data)}
    for size in [*tensor.shape[1:], 1][:2]:  # A column of [rows] may come as [rows, 1].
        if kinds == {list} and {*map(len, data)} == {size}:
            kinds = {*map(type, data := [*chain.from_iterable(data)])}
    if list in kinds or len(data) != math.prod(tensor.shape) or has_binary:
        rows, width = tensor.shape[0], math.prod(tensor.shape[1:])
        raise invalid(f"data must hold exactly {rows:,} rows of {width} values, flat or nested")
    allowed, dtype = _JSON_TYPES.get(tensor.datatype, _JSON_NUMBERS)
    if not kinds <= allowed:
        at = next(i for i, value in enumerate(data) if type(value) not in allowed)
        raise invalid(f"In {tensor.name}, data[{at}] is not {tensor.datatype}")
    return np.fromiter(data, dtype, len(data))


def _texts(name: str, binary: bytes, count: int) -> list[str]:
    """Splits a BYTES tensor, in which each text follows its length of four bytes."""
    texts, end = list[str](), 0
    try:
        while end < len(binary) and len(texts) < count:
            start = end + 4
            end = start + int.from_bytes(binary[end:start], "little")
            texts.append(binary[start:end].decode())
    except UnicodeDecodeError:
        raise invalid(f"{name} holds text that is not UTF-8") from None
    if (len(texts), end) != (count, len(binary)):
        raise invalid(f"{name} must hold exactly {count:,} texts, each after its length")
    return texts


def _typed(
    tensor: InferInput, values: NDArray[Any], columns: list[Column], are_indices: bool
) -> Float64Array:
    """Returns [rows, columns] values as readings, with each category as its label's index."""
    readings = values if values.dtype == np.float64 else np.empty(values.shape)
    for i, column in enumerate(columns):
        sent, limit = values[:, i], _EXACT_BELOW.get(tensor.datatype)
        if column.is_discrete and limit and (np.abs(sent) >= limit).any():
            raise invalid(
                f"{tensor.datatype} rounds whole numbers from {limit:,} on. Send {column.name} as "
                "INT64 or FP64"
            )
        if column.labels and not (are_indices and values.dtype == np.float64):
            readings[:, i] = _indices(column, sent)
        elif values.dtype == np.bool_ and column.holds != (0, 1):
            raise invalid(f"{column.name} takes numbers, not BOOL")
        elif values.dtype == object:
            try:
                readings[:, i] = [float(text) if text else math.nan for text in sent]
            except ValueError:
                raise invalid(f"{column.name} takes numbers, but some text is not one") from None
        elif readings is not values:
            readings[:, i] = sent
    return readings


def _indices(column: Column, sent: NDArray[Any]) -> list[float] | Float64Array:
    if sent.dtype == object:
        return [*map(column.index_of, sent)]
    distinct, inverse = np.unique(sent, return_inverse=True)
    indices = np.array([*map(column.index_of, distinct.tolist())])
    has_numerals = any(label.lstrip("-")[:1].isdigit() for label in column.labels or ())
    if (indices < 0).any() and not (indices >= 0).any() and not has_numerals:
        raise invalid(f"{column.name} is a category. Send its text, as BYTES, and not an index")
    return np.asarray(indices[inverse])


def _side_by_side(
    arrays: dict[str, Float64Array], blocks: dict[str, slice], card: ModelCard
) -> Float64Array:
    """Joins [rows, window, columns] arrays. One may be shorter if the model needs no more of it."""
    (first_name, first), *others = arrays.items()
    if not others:
        return first
    window = max(array.shape[1] for array in arrays.values())
    needed = [t.time_steps for t in card.input_tensors for _ in range(t.columns)]
    rows = np.full((len(first), window, len(card.inputs)), np.nan)
    for name, array in arrays.items():
        if len(array) != len(first):
            raise invalid(f"{name} has {len(array):,} rows, but {first_name} has {len(first):,}")
        steps, wanted = array.shape[1], max(needed[blocks[name]], default=window)
        if steps < min(wanted, window):
            raise invalid(
                f"{name} needs windows of {window} rows, like the others, not {steps}. Without "
                "windows, each input's tensor is [rows] or [rows, 1]"
            )
        rows[:, window - steps :, blocks[name]] = array
        if wanted > 1:  # Its earlier rows are unused, but a gap there would lower the quality.
            rows[:, : window - steps, blocks[name]] = array[:, :1]
    return rows


def _fleet(request: InferenceRequest, lengths: NDArray[Any]) -> Fleet:
    readings = request.readings
    history = readings[:0] if request.history is None else request.history
    if (
        request.lengths is not None
        or lengths.dtype != np.float64
        or lengths.shape[1:] != (2,)
        or not ((lengths >= [0, 1]) & (lengths == np.rint(lengths))).all()
        or lengths.sum(axis=0).tolist() != [len(history), len(readings)]
    ):
        raise invalid(
            "lengths must be [series, 2]: each one's rows of history, and its one or more rows of "
            "features. They must add up to those two tensors, which have no windows"
        )
    return Fleet(history, readings, lengths.astype(np.intp))


def _assets(request: InferenceRequest, names: NDArray[Any]) -> list[str | None]:
    assets = [label_text(name) for name in names.ravel().tolist()]
    if request.asset:
        raise invalid("asset is given both as a tensor and as a parameter")
    if any(len(asset or "") > MAX_NAME for asset in assets):
        raise invalid(f"An asset's name has at most {MAX_NAME} characters")
    return assets
