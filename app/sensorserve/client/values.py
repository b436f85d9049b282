"""Converts a caller's values to readings: numbers stay exact, and text becomes a label's index."""

import sys
from collections.abc import Mapping, Sequence
from numbers import Number
from typing import Any

import numpy as np
from msgspec import structs
from numpy.typing import NDArray

from sensorserve.client.errors import InvalidRequestError
from sensorserve.common.arrays import Float64Array, Indices
from sensorserve.common.missing import mark_missing
from sensorserve.model.card import MAX_WHOLE, Column, ModelCard
from sensorserve.model.categories import UNKNOWN, label_text

# A column as each row's index into its distinct values. A null's index may be -1.
Factors = tuple[Indices, Sequence[Any]]

_CONVERSION_ERRORS = TypeError, ValueError, OverflowError, RuntimeError


def is_instance(value: object, library: str, class_name: str) -> bool:
    """Returns whether the value is of that library's class, without importing the library."""
    return isinstance(value, getattr(sys.modules.get(library), class_name, ()))


def as_readings(rows: Any, card: ModelCard, argument: str) -> Float64Array:
    """Returns [..., inputs]. Values with names are matched by name, and others by position."""
    inputs = [column.name for column in card.inputs]
    is_typed = any(column.is_discrete for column in card.inputs)
    if is_instance(rows, "polars", "LazyFrame") or hasattr(rows, "column_names"):
        raise InvalidRequestError(f"`{argument}` must be a pandas or a collected Polars frame.")
    if names_of(rows) is not None:
        columns = [_as_array(each, argument, is_typed) for each in _named(rows, inputs, argument)]
        if len({column.shape for column in columns}) > 1:
            raise _not_rows(argument, "its columns differ in length")
        return _stack(columns, card, argument)
    if isinstance(rows, list | tuple) and any(
        type(row) is not list and names_of(row) is not None for row in rows
    ):
        rows = [row if names_of(row) is None else _named(row, inputs, argument) for row in rows]
    array = _as_array(rows, argument, is_typed)
    if array.shape == (0,):
        return np.empty((0, len(inputs)))
    if array.shape[-1:] != (len(inputs),):
        if array.dtype == object and array.size and np.ndim(array.flat[0]):
            raise _not_rows(argument, "its rows differ in length")
        raise wrong_shape(array.shape, card, argument)
    if not is_typed:
        return _as_floats(array, argument)
    return _stack([array[..., i] for i in range(len(inputs))], card, argument)


def wrong_shape(shape: tuple[int, ...], card: ModelCard, argument: str) -> InvalidRequestError:
    """Returns the error for an array that is neither one row nor several."""
    return InvalidRequestError(
        f"`{argument}` has the shape {shape}, not one row or [rows, {len(card.inputs)}]. "
        f"The inputs are {', '.join(column.name for column in card.inputs[:30])}."
    )


def names_of(row: Any) -> list[Any] | None:
    """Returns the names in a dict, a pandas row, a named tuple or a structured array."""
    if isinstance(row, Mapping):
        return [*row]
    if is_instance(row, "pandas", "Series"):
        return None if row.index.dtype.kind in "iu" else [*row.index]
    fields = getattr(row, "_fields", None) or getattr(getattr(row, "dtype", None), "names", None)
    return [*fields] if fields else None


def factorize(values: Any) -> Factors:
    """Finds the distinct values of a sequence. It raises TypeError for lists among them."""
    if is_instance(values, "pandas", "Series") or is_instance(values, "pandas", "Index"):
        codes, distinct = sys.modules["pandas"].factorize(values)
        return codes, [*np.asarray(distinct, None if distinct.dtype.kind in "biuf" else object)]
    if is_instance(values, "polars", "Series"):
        polars = sys.modules["polars"]
        if values.dtype in (polars.Categorical, polars.Enum):
            values = values.cast(polars.String)
        if values.dtype.is_nested() or values.dtype in (polars.Object, polars.Null):
            return factorize(values.to_list())
        ranks = values.rank("dense").fill_null(0).to_numpy().astype(np.intp)
        return ranks - 1, [*values.drop_nulls().unique().sort().to_numpy()]
    array = _as_array(values, "asset", keep_types=True).ravel()
    if array.dtype != object:
        distinct, codes = np.unique(array, return_inverse=True)
        return codes, [*distinct]
    indices: dict[tuple[type, Any], int] = {}  # With the type, since True equals 1.
    found = [indices.setdefault((type(value), value), len(indices)) for value in array]
    return np.array(found, np.intp), [None if _is_null(value) else value for _, value in indices]


def category_indices(values: Any, column: Column, card: ModelCard, argument: str) -> Float64Array:
    """Returns the index of each value's label. Codes in place of labels are refused."""
    try:
        codes, distinct = factorize(values)
    except TypeError:
        raise _not_rows(argument, f"{column.name} holds lists or other objects") from None
    given = [v for v in distinct if label_text(v) and v not in card.sentinels_of(column)]
    if given and all(isinstance(value, Number | np.bool_) for value in given):
        labels, is_truth = column.labels or [], isinstance(given[0], bool | np.bool_)
        knows_truth = max(column.index_of(True), column.index_of(False)) >= 0
        if not (knows_truth if is_truth else any(map(_is_number, labels))):
            raise InvalidRequestError(
                f"In `{argument}`, {column.name} holds codes such as {label_text(given[0])}, but "
                f"it is a category. Give its labels as text: {', '.join(map(repr, labels[:8]))}."
            )
    return np.array([*map(column.index_of, distinct), np.nan])[codes]


def check_whole_numbers(
    values: Float64Array, source: np.dtype[Any], column: Column, card: ModelCard, argument: str
) -> None:
    """Refuses numbers that may have been rounded, in their `source` type or on leaving it."""
    digits = np.finfo(source).nmant + 1 if source.kind == "f" else 64
    sizes = np.abs(mark_missing(values, card.sentinels_of(column)))
    if (rounded := (sizes > min(2**digits - 1, MAX_WHOLE)) & np.isfinite(sizes)).any():
        value = float(values.flat[rounded.argmax()])
        cause = column.refusal(value)
        if abs(value) <= MAX_WHOLE:
            cause = (
                f"{column.name} has {value:.0f} as {source}, which may have rounded it. Give whole "
                "numbers as integers or as float64"
            )
        raise InvalidRequestError(f"In `{argument}`, {cause}.")


def keeping_text(card: ModelCard) -> ModelCard:
    """Returns a card whose categories take any text, so that `shown` gives back what was read."""
    inputs = [
        _OpenCategory(name=column.name, mean=0, scale=1, type="category", labels=[*column.labels])
        if column.labels
        else column
        for column in card.inputs
    ]
    return structs.replace(card, inputs=inputs)


class _OpenCategory(Column, frozen=True, kw_only=True, dict=True):
    def index_of(self, value: object) -> float:
        if (index := super().index_of(value)) != UNKNOWN or self.labels is None:
            return index
        self.labels.append(label_text(value) or "")
        return len(self.labels) - 1


def _named(row: Any, inputs: list[str], argument: str) -> list[Any]:
    """Returns the value, or the column of values, of each input."""
    names = names_of(row) or []
    if not (given := set(names)).issuperset(inputs):
        lacking = next(name for name in inputs if name not in given)
        message = f"`{argument}` lacks {lacking!r}. For a missing reading, give None."
        raise InvalidRequestError(message)
    row = dict(zip(names, row, strict=True)) if isinstance(row, tuple) else row
    columns = [row[name] for name in inputs]
    indexes = [column.index for column in columns if is_instance(column, "pandas", "Series")]
    if not all(index.equals(indexes[0]) for index in indexes):
        message = f"The series in `{argument}` differ in index. Join them in a frame."
        raise InvalidRequestError(message)
    return [None if column is np.ma.masked else column for column in columns]


def _as_array(values: Any, argument: str, keep_types: bool) -> NDArray[Any]:
    """Returns an array, with None for masked values. With `keep_types`, a list's stay objects."""
    try:
        if np.ma.isMaskedArray(values):
            filler: Any = np.nan if values.dtype.kind == "f" else None
            return np.where(np.ma.getmaskarray(values), filler, values.data)
        if keep_types and isinstance(values, list | tuple):
            if not values or not all(hasattr(row, "shape") and row.shape for row in values):
                return np.array(values, object)
            if len({row.dtype for row in values}) > 1:
                return np.array(values, object)
        return np.asarray(values)
    except _CONVERSION_ERRORS as error:
        raise _not_rows(argument, str(error)) from None


def _stack(columns: Sequence[NDArray[Any]], card: ModelCard, argument: str) -> Float64Array:
    readings = np.empty((*columns[0].shape, len(columns)))
    for i, (values, column) in enumerate(zip(columns, card.inputs, strict=True)):
        if column.labels:
            indices = category_indices(values, column, card, argument)
            readings[..., i] = indices.reshape(values.shape)
            continue
        readings[..., i] = _as_floats(values, argument, column.name)
        if column.type == "integer":
            types = {*map(type, values.flat)} if values.dtype == object else set()
            source = next((np.dtype(t) for t in (np.float16, np.float32) if t in types), None)
            check_whole_numbers(readings[..., i], source or values.dtype, column, card, argument)
    return readings


def _as_floats(array: NDArray[Any], argument: str, name: str = "it") -> Float64Array:
    """Converts numbers, with NaN for None and pandas.NA. Text is refused."""
    try:
        if array.dtype == object:
            flat = [np.nan if _is_null(value) else value for value in array.ravel()]
            if not any(isinstance(value, str | bytes) for value in flat):
                array = np.array(flat, float).reshape(array.shape)
        if array.dtype.kind in "biuf":
            return array.astype(np.float64, copy=False)
    except _CONVERSION_ERRORS as error:
        raise _not_rows(argument, str(error)) from None
    raise _not_rows(argument, f"{name} holds text, times or other objects")


def _is_null(value: object) -> bool:
    return value is None or value is getattr(sys.modules.get("pandas"), "NA", None)


def _is_number(text: str) -> bool:
    try:
        return bool(np.isfinite(float(text)))
    except ValueError:
        return False


def _not_rows(argument: str, cause: str) -> InvalidRequestError:
    return InvalidRequestError(f"`{argument}` must be rows of numbers, all of one length: {cause}")
