"""Calls the plain C functions in `csrc/host`, which work on NumPy arrays rather than tensors.

Both libraries hold them. They go through ctypes, at a tenth of the cost of torch's dispatcher.
"""

import ctypes
from collections.abc import Callable, Sequence
from ctypes import c_char_p, c_int64, c_void_p
from typing import Any

import numpy as np
from numpy.typing import NDArray

Doubles = NDArray[np.float64]
Floats = NDArray[np.float32]
Codes = NDArray[np.uint8]

_pointer: Callable[..., Any] = (ctypes.c_char * 0).from_buffer
_Span = c_int64 * 2


def _function(library: ctypes.CDLL, name: str, result: Any, *arguments: Any) -> Any:
    return ctypes.CFUNCTYPE(result, *arguments)((f"sensorserve_{name}", library))


def _table_of(*arrays: NDArray[Any]) -> Any:
    """Returns a C struct with each array's address and length. The caller keeps the arrays."""
    fields = [field for array in arrays for field in (array.ctypes.data, len(array))]
    return (c_int64 * len(fields))(*fields)


def _checked(array: NDArray[Any], dtype: type, shape: tuple[int, ...]) -> Any:
    if array.shape != shape:
        raise ValueError(f"expected an array of shape {shape}, not {array.shape}")
    return _pointer(array if array.dtype == dtype and array.flags.carray else _dense(array, dtype))


def _dense(array: NDArray[Any], dtype: type) -> NDArray[Any]:
    return np.array(array, dtype, order="C")


class ScalingKernels:
    """Runs one model's range checks and scaling. See csrc/host/scaling.cpp for the columns."""

    def __init__(self, path: str, inputs: Doubles, outputs: Doubles, sentinels: Doubles) -> None:
        library, common = ctypes.CDLL(path), (c_void_p, c_int64, c_void_p, c_void_p, c_void_p)
        self._preprocess = _function(library, "preprocess", ctypes.c_int, *common, c_void_p)
        self._postprocess = _function(library, "postprocess", None, *common)
        self._arrays = [_dense(each, np.float64) for each in (inputs, outputs, sentinels)]
        self._model = _table_of(*self._arrays)
        self._inputs, self._outputs = len(inputs), len(outputs)

    def preprocess(self, readings: Doubles) -> tuple[Floats, Codes, Codes, int]:
        """Returns the scaled readings, their flags, each row's quality, and the flags' union."""
        rows, _ = shape = len(readings), self._inputs
        source = _checked(readings, np.float64, shape)
        scaled, flags = np.empty(shape, np.float32), np.empty(shape, np.uint8)
        quality = np.empty(rows, np.uint8)
        results = _pointer(scaled), _pointer(flags), _pointer(quality)
        return scaled, flags, quality, self._preprocess(self._model, rows, source, *results)

    def postprocess(self, scaled: Floats, quality: Codes) -> Floats:
        """Returns the predictions. It updates `quality`, which must be from `preprocess`."""
        rows, _ = shape = len(quality), self._outputs
        source, predictions = _checked(scaled, np.float32, shape), np.empty(shape, np.float32)
        self._postprocess(self._model, rows, source, _pointer(predictions), _pointer(quality))
        return predictions


class RowReader:
    """Reads a JSON request's `features` into an array, for a model with these input names."""

    def __init__(self, library: ctypes.CDLL, names: Sequence[str]) -> None:
        arguments = c_void_p, c_char_p, c_int64, c_void_p, c_int64, c_void_p
        self._read = _function(library, "read_rows", c_int64, *arguments)
        self._width = len(names)
        ordered = sorted((name.encode(), column) for column, name in enumerate(names))
        self._texts = [ctypes.create_string_buffer(text) for text, _ in ordered]
        entries = [
            (ctypes.addressof(buffer), len(text), column)
            for buffer, (text, column) in zip(self._texts, ordered, strict=True)
        ]
        self._entries = np.array(entries, np.int64)
        self._names = _table_of(self._entries)

    @staticmethod
    def open(path: str | None, names: Sequence[str]) -> "RowReader | None":
        """Returns None if there is no library, or if it was built without simdjson."""
        library = ctypes.CDLL(path) if path else None
        if library is None or not hasattr(library, "sensorserve_read_rows"):
            return None
        return RowReader(library, names)

    def read(self, body: bytes, max_rows: int) -> tuple[Doubles, bytes] | None:
        """Returns the rows, and the body with an empty list in their place, or None to decline."""
        room = min(max_rows, len(body) // (2 * self._width) + 1)  # A digit and a comma a reading.
        readings, span = np.empty((room, self._width)), _Span()
        rows = self._read(self._names, body, len(body), _pointer(readings), room, span)
        return (readings[:rows], b"%s[]%s" % (body[: span[0]], body[span[1] :])) if rows else None
