"""Calls the plain C functions in `csrc/host`, which work on NumPy arrays rather than tensors.

Both libraries hold them. They go through ctypes, at a tenth of the cost of torch's dispatcher.
"""

import ctypes
from collections.abc import Callable, Mapping, Sequence
from ctypes import c_char_p, c_int64, c_void_p
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sensorserve.common.arrays import Codes, Float32Array, Float64Array

_pointer: Callable[..., Any] = (ctypes.c_char * 0).from_buffer
_MAX_AXES = _BLOCK = 16  # As in csrc/host/correction.cpp.
_Found = c_int64 * 3  # As in csrc/host/json_rows.cpp.
_FLOAT64, _FLOAT32 = np.dtype(np.float64), np.dtype(np.float32)


def c_function(library: ctypes.CDLL, name: str, result: Any, *arguments: Any) -> Any:
    """Returns the library's function `sensorserve_<name>`, with this result and argument types."""
    return ctypes.CFUNCTYPE(result, *arguments)((f"sensorserve_{name}", library))


def c_struct(*fields: int) -> Any:
    """Returns a C struct of 64-bit integers and addresses."""
    return (c_int64 * len(fields))(*fields)


def _table_of(*arrays: NDArray[Any]) -> Any:
    """Returns a C struct with each array's address and length. The caller keeps the arrays."""
    return c_struct(*(field for array in arrays for field in (array.ctypes.data, len(array))))


def _dense_pointer(array: NDArray[Any], dtype: np.dtype[Any], shape: tuple[int, ...]) -> Any:
    """Returns a pointer to the array, or to a dense copy of it in that dtype."""
    if array.shape != shape:
        raise ValueError(f"expected an array of shape {shape}, not {array.shape}")
    usable = array.dtype is dtype and array.flags.carray
    return _pointer(array if usable else np.array(array, dtype, order="C"))


def prepare_program(
    library: ctypes.CDLL, constants: int, count: int, steps: Sequence[int], inputs: int
) -> Any:
    """Returns a C Program, which points into the `count` floats at the address `constants`."""
    types = c_void_p, c_int64, c_int64, c_void_p, c_int64, c_void_p
    prepare = c_function(library, "prepare_program", ctypes.c_bool, *types)
    prepared = (c_int64 * 512)()
    if not prepare(c_struct(*steps), len(steps), inputs, constants, count, prepared):
        raise ValueError("the row program is not valid")
    return prepared


class ProgramKernel:
    """Runs one float32 row program on the CPU. See csrc/ops/program.cpp."""

    def __init__(
        self, path: str, constants: Float32Array, steps: Sequence[int], inputs: int
    ) -> None:
        library = ctypes.CDLL(path)
        self._source = _dense_pointer(constants, _FLOAT32, (constants.size,))
        address = ctypes.addressof(self._source)
        self._prepared = prepare_program(library, address, constants.size, steps, inputs)
        self.inputs, self.outputs = inputs, steps[-1]
        self.address = ctypes.addressof(self._prepared)
        # It takes the bytes of a NetworkCall: `address`, the rows, and the addresses of x and y.
        # ctypes would take longer to convert four arguments than the kernel takes for a row.
        self.run = library["sensorserve_run_program"]
        self.run.restype = ctypes.c_bool


class ScalingKernels:
    """Runs one model's range checks and scaling. See csrc/math/scaling.h for the columns."""

    def __init__(
        self, path: str, inputs: Float64Array, outputs: Float64Array, sentinels: Float64Array
    ) -> None:
        library, common = ctypes.CDLL(path), (c_void_p, c_int64, c_void_p, c_void_p, c_void_p)
        self._preprocess = c_function(library, "preprocess", ctypes.c_int, *common, c_void_p)
        self._postprocess = c_function(library, "postprocess", None, *common)
        self._arrays = [np.array(a, _FLOAT64, order="C") for a in (inputs, outputs, sentinels)]
        self._model = _table_of(*self._arrays)
        self._inputs, self._outputs = len(inputs), len(outputs)
        self._library = library

    def preprocess(self, readings: Float64Array) -> tuple[Float32Array, Codes, Codes, int]:
        """Returns the scaled readings, their flags, each row's quality, and the flags' union."""
        rows, _ = shape = len(readings), self._inputs
        source = _dense_pointer(readings, _FLOAT64, shape)
        scaled, flags = np.empty(shape, np.float32), np.empty(shape, np.uint8)
        quality = np.empty(rows, np.uint8)
        results = _pointer(scaled), _pointer(flags), _pointer(quality)
        return scaled, flags, quality, self._preprocess(self._model, rows, source, *results)

    def postprocess(self, scaled: Float32Array, quality: Codes) -> Float32Array:
        """Returns the predictions. It updates `quality`, which must be from `preprocess`."""
        rows, _ = shape = len(quality), self._outputs
        source, predictions = _dense_pointer(scaled, _FLOAT32, shape), np.empty(shape, np.float32)
        self._postprocess(self._model, rows, source, _pointer(predictions), _pointer(quality))
        return predictions

    def fused_with(self, network: ProgramKernel) -> Callable[[Float64Array], Float32Array | None]:
        """Returns a function that predicts in one call, or gives None unless every row is good."""
        library, inputs, outputs = self._library, self._inputs, self._outputs
        predict = c_function(library, "predict", ctypes.c_bool, c_void_p, c_int64, *[c_void_p] * 2)
        if (network.inputs, network.outputs) != (inputs, outputs):
            raise ValueError("the program does not fit the model's inputs and outputs")
        run = ctypes.cast(network.run, c_void_p).value or 0
        pipeline = c_struct(ctypes.addressof(self._model), run, network.address)
        pipeline.points_into = self, network  # So they live as long as it does.

        def call(readings: Float64Array) -> Float32Array | None:
            rows = len(readings)
            source = _dense_pointer(readings, _FLOAT64, (rows, inputs))
            predictions = np.empty((rows, outputs), _FLOAT32)
            good = rows and predict(pipeline, rows, source, _pointer(predictions))
            return predictions if good else None

        return call

    def corrector(
        self, surfaces: Sequence[tuple[float, float, Float64Array, Float64Array, Float64Array]]
    ) -> Callable[[Float64Array, Float32Array], Float32Array]:
        """Returns a function that corrects predictions. See csrc/host/correction.cpp.

        Each output has a level, a limit, [axes, 3] axes, [samples, axes] points and their gains.
        """
        inputs, outputs, kept, fields = self._inputs, self._outputs, [], []
        for level, limit, axes, points, gains in surfaces:
            if len(axes) > _MAX_AXES or not set(axes[:, 0]) <= set(range(inputs + 1)):
                raise ValueError("the correction does not fit the model's inputs")
            table = np.zeros((len(axes) + 1, -(-len(gains) // _BLOCK) * _BLOCK), _FLOAT32)
            table[:-1, : len(gains)] = points.T if len(gains) else 0
            table[-1, : len(gains)] = gains
            kept.append(arrays := (np.array([level, limit], float), axes.copy(), table, table[-1]))
            bounds_at, axes_at, *samples = (array.ctypes.data for array in arrays)
            fields += [bounds_at, axes_at, len(axes), *samples, table.shape[1]]
        if len(surfaces) != outputs:
            raise ValueError("the correction does not fit the model's outputs")
        correct = c_function(self._library, "correct", None, c_void_p, c_int64, *[c_void_p] * 3)
        per_output = c_struct(*fields)
        correction = c_struct(ctypes.addressof(per_output), inputs, outputs)
        correction.points_into = per_output, kept

        def call(readings: Float64Array, raw: Float32Array) -> Float32Array:
            rows, _ = shape = len(raw), outputs
            source = _dense_pointer(readings, _FLOAT64, (rows, inputs))
            corrected = np.empty(shape, _FLOAT32)
            predictions = _dense_pointer(raw, _FLOAT32, shape)
            correct(correction, rows, source, predictions, _pointer(corrected))
            return corrected

        return call


class RowReader:
    """Reads a JSON request's `features` into an array. `inputs` has each one's labels, by name."""

    def __init__(self, library: ctypes.CDLL, inputs: Mapping[str, Sequence[str]]) -> None:
        arguments = c_void_p, c_char_p, c_int64, c_void_p, c_int64, c_void_p
        self._read = c_function(library, "read_rows", c_int64, *arguments)
        self._width = len(inputs)
        self._tables = [*map(_sorted_names, ([*inputs], *inputs.values()))]
        names, *labels = (entries for entries, _ in self._tables)
        self._labels = _table_of(*labels)
        self._inputs = c_struct(*_table_of(names), ctypes.addressof(self._labels))

    @staticmethod
    def open(path: str | None, inputs: Mapping[str, Sequence[str]]) -> "RowReader | None":
        """Returns a reader, or None if there is no library or it was built without simdjson."""
        library = ctypes.CDLL(path) if path else None
        if library is None or not hasattr(library, "sensorserve_read_rows"):
            return None
        return RowReader(library, inputs)

    def read(self, body: bytes, max_rows: int) -> tuple[Float64Array, int, bytes | None] | None:
        """Returns the rows, their windows' length and the rest of the body, or None to decline.

        The length is 0 unless there are windows. The rest has an empty list in the rows' place, and
        is yet to be validated. It is None if the body has no other field.
        """
        capacity = min(max_rows, len(body) // (2 * self._width) + 1)  # At least 2 bytes a reading.
        readings, found = np.empty((capacity, self._width)), _Found()
        rows = self._read(self._inputs, body, len(body), _pointer(readings), capacity, found)
        if not rows:
            return None
        rest = b"%s[]%s" % (body[: found[0]], body[found[1] :]) if found[1] else None
        return readings[:rows], found[2], rest


def _sorted_names(names: Sequence[str]) -> tuple[NDArray[np.int64], Any]:
    """Returns each name's address, size and index, sorted by its bytes, and what holds those."""
    ordered = sorted((name.encode(), index) for index, name in enumerate(names))
    texts = ctypes.create_string_buffer(b"".join(text for text, _ in ordered))
    sizes, indices = [len(text) for text, _ in ordered], [index for _, index in ordered]
    starts = ctypes.addressof(texts) + np.cumsum([0, *sizes])[:-1]
    return np.array([starts, sizes, indices], np.int64).T.copy(), texts
