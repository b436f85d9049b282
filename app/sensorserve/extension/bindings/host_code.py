"""Calls the functions in `csrc/host`, which both libraries hold.

Each becomes a builtin function, since ctypes would take longer to enter one than it takes for a
row. They take arrays through the buffer protocol, and rely on this module to check those.
"""

import ctypes
from collections.abc import Callable, Mapping, Sequence
from ctypes import c_bool, c_int64, c_void_p, py_object
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from sensorserve.common.arrays import Codes, Float32Array, Float64Array, Indices

_MAX_AXES = _BLOCK = 16  # As in csrc/host/correction.cpp.
_Found = c_int64 * 3  # As in csrc/host/json_rows.cpp.
_FLOAT64, _FLOAT32, _INT64 = np.dtype(np.float64), np.dtype(np.float32), np.dtype(np.int64)
_TINY_COST = 1 << 16  # In multiplications. Releasing the GIL would add much to less than this.

_new_builtin = ctypes.PYFUNCTYPE(py_object, c_void_p, py_object, c_void_p)(
    ("PyCFunction_NewEx", ctypes.pythonapi)
)


def builtin(library: ctypes.CDLL, name: str, setup: object = None) -> Any:
    """Returns the function that the library exports as `sensorserve_<name>`. See python.h."""
    return _new_builtin(_address(library, name), setup, None)


def _address(library: ctypes.CDLL, name: str) -> int:
    return ctypes.addressof(ctypes.c_char.in_dll(library, f"sensorserve_{name}"))


def c_function(library: ctypes.CDLL, name: str, result: Any, *arguments: Any) -> Any:
    """Returns the library's function `sensorserve_<name>`, with this result and argument types."""
    return ctypes.CFUNCTYPE(result, *arguments)((f"sensorserve_{name}", library))


def c_struct(*fields: int) -> Any:
    """Returns a C struct of 64-bit integers and addresses."""
    return (c_int64 * len(fields))(*fields)


def _table_of(*arrays: NDArray[Any]) -> Any:
    """Returns a C struct with each array's address and length. The caller keeps the arrays."""
    return c_struct(*(field for array in arrays for field in (array.ctypes.data, len(array))))


def _dense(array: NDArray[Any], dtype: np.dtype[Any], shape: tuple[int, ...]) -> Any:
    """Returns the array, or a dense copy of it in that dtype."""
    if array.shape != shape:
        raise ValueError(f"expected an array of shape {shape}, not {array.shape}")
    return (
        array if array.dtype is dtype and array.flags.carray else np.array(array, dtype, order="C")
    )


Code = tuple[Any, Sequence[int]]  # A plan's tensor of constants, and its code.


class Sharing(NamedTuple):
    """The work of consecutive windows, as shares of an independent window's."""

    next_row: float
    start: float  # For the history that a series starts with.


NO_SHARING = Sharing(1, 0)


def prepare_plan(library: ctypes.CDLL, *forms: Code) -> tuple[Any, list[int]]:
    """Returns a Prepared of csrc/ops/plan.cpp, and costs in multiply-adds.

    It takes a plan, and perhaps its form for consecutive windows. The costs are a row's in each
    form, and then that of a row of history in the last form.
    """
    types, shared = (c_void_p, c_int64, c_void_p, c_int64, c_void_p, c_void_p), c_struct(0)
    prepare = c_function(library, "prepare_plan", c_int64, *types, c_bool)
    prepared: Any = (c_int64 * 64)()
    prepared.points_into = [
        (values.contiguous(), np.array(code, np.int32)) for values, code in forms
    ]
    rest = prepared, shared, forms[0][0].element_size() == 8
    costs = [
        prepare(code.ctypes.data, len(code), values.data_ptr(), len(values), *rest)
        for values, code in prepared.points_into
    ]
    if not all(costs):
        raise ValueError("the plan is not valid")
    return prepared, [*costs, shared[0]]


class PlanKernel:
    """Runs one plan on the CPU. See csrc/ops/plan.cpp and csrc/host/network.cpp.

    Its rows are in the type of its constants, and its results in float32.
    """

    def __init__(self, path: str, *forms: Code) -> None:
        library = self.library = ctypes.CDLL(path)
        prepared, self._costs = prepare_plan(library, *forms)
        self.inputs, self.outputs = forms[0][1][:2]
        self.takes_float64: bool = forms[0][0].element_size() == 8
        functions = _address(library, "run_plan"), _address(library, "run_series")
        self.network = c_struct(
            ctypes.addressof(prepared), *functions, _TINY_COST // self._costs[0], self.takes_float64
        )
        self.network.points_into = prepared  # So it lives as long as that does.
        self._run_windows = builtin(library, "run_windows")

    def sharing(self, window: int) -> Sharing:
        """Returns what consecutive windows of this length cost."""
        alone, (in_series, earlier) = self._costs[0], self._costs[-2:]
        return Sharing(in_series / alone, (window - 1) * earlier / alone)

    def run_windows(
        self, x: Float32Array, window: int, first: Indices, last: Indices
    ) -> Float32Array:
        """Runs it on windows of the rows of x. In a short one, the row `first` repeats."""
        x = _dense(x, _FLOAT32, (len(x), self.inputs // window))
        first, last = (_dense(edges, _INT64, (len(last),)) for edges in (first, last))
        if (
            self.takes_float64
            or self.inputs % window
            or ((first < 0) | (first > last) | (last >= len(x))).any()
        ):
            raise ValueError("the windows do not fit the plan or the rows")
        y = np.empty((len(last), self.outputs), _FLOAT32)
        self._run_windows(self.network, len(last), window, x, first, last, y)
        return y


class ScalingKernels:
    """Runs one model's range checks and scaling. See csrc/math/scaling.h for the columns."""

    def __init__(
        self, path: str, inputs: Float64Array, outputs: Float64Array, sentinels: Float64Array
    ) -> None:
        library = self._library = ctypes.CDLL(path)
        self._preprocess = builtin(library, "preprocess")
        self._postprocess = builtin(library, "postprocess")
        self._arrays = [np.array(a, _FLOAT64, order="C") for a in (inputs, outputs, sentinels)]
        self._model = _table_of(*self._arrays)
        self._inputs, self._outputs = len(inputs), len(outputs)

    def preprocess(self, readings: Float64Array) -> tuple[Float32Array, Codes, Codes, int]:
        """Returns the scaled readings, their flags, each row's quality, and the flags' union."""
        rows, _ = shape = len(readings), self._inputs
        source = _dense(readings, _FLOAT64, shape)
        scaled, flags = np.empty(shape, np.float32), np.empty(shape, np.uint8)
        quality = np.empty(rows, np.uint8)
        seen = self._preprocess(self._model, rows, source, scaled, flags, quality)
        return scaled, flags, quality, seen

    def postprocess(self, scaled: Float32Array, quality: Codes) -> Float32Array:
        """Returns the predictions. It updates `quality`, which must be from `preprocess`."""
        rows, _ = shape = len(quality), self._outputs
        source, predictions = _dense(scaled, _FLOAT32, shape), np.empty(shape, np.float32)
        self._postprocess(self._model, rows, source, predictions, quality)
        return predictions

    def fused_with(
        self,
        network: PlanKernel,
        window: int,
        sentinels: Float64Array,
        whole_columns: tuple[Float64Array, Float64Array],
        latest_only: Sequence[int],
    ) -> Callable[..., int]:
        """Returns `predict` of csrc/host/predict.cpp, with a Pipeline of these as its model."""
        if (network.inputs, network.outputs) != (window * self._inputs, self._outputs):
            raise ValueError("the plan does not fit the model's inputs and outputs")
        tables = self._arrays[0].T[:4], sentinels, *whole_columns
        arrays = [np.array(table, _FLOAT64, order="C") for table in tables]
        arrays.append(np.array(latest_only, _INT64))
        parts = map(ctypes.addressof, (network.network, self._model))
        pipeline = c_struct(*parts, window, *_table_of(*arrays))
        pipeline.points_into = self, network, arrays
        return partial(builtin(self._library, "predict"), pipeline)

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
        correct = builtin(self._library, "correct")
        per_output = c_struct(*fields)
        correction = c_struct(ctypes.addressof(per_output), inputs, outputs)
        correction.points_into = per_output, kept

        def call(readings: Float64Array, raw: Float32Array) -> Float32Array:
            rows, _ = shape = len(raw), outputs
            source, corrected = (
                _dense(readings, _FLOAT64, (rows, inputs)),
                np.empty(shape, _FLOAT32),
            )
            correct(correction, rows, source, _dense(raw, _FLOAT32, shape), corrected)
            return corrected

        return call


class RowReader:
    """Reads a JSON request's `features` into an array. `inputs` has each one's labels, by name."""

    def __init__(self, library: ctypes.CDLL, inputs: Mapping[str, Sequence[str]]) -> None:
        self._read, self._width = builtin(library, "read_rows"), len(inputs)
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
        rows = self._read(self._inputs, body, len(body), readings, capacity, found)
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
