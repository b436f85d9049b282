"""Calls the CPU library's training step. See csrc/math/fit.h for the arrays."""

import ctypes
import struct
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

BATCH_ROWS, DROPOUT_MASKS = 256, 8191
_FIT = struct.Struct("9q11Qd")


def run_fit(
    path: str, sizes: Sequence[int], arrays: Sequence[NDArray[Any]], weight_decay: float
) -> None:
    """Trains in place, without the GIL. The arguments are a C Fit's fields, in order."""
    inputs, width, layers, outputs, bins, *_, steps = sizes
    x, _, _, _, noise, _, rows, offsets, *_ = arrays
    count = width * (inputs + 1 + (layers - 1) * (width + 1) + 2 * inputs * bins)
    count += outputs * (width + 1)
    data = (len(x), inputs), (len(x), outputs), (inputs, bins + 1), (inputs, bins)
    random = (len(noise),), (DROPOUT_MASKS + width,), (steps, BATCH_ROWS), (steps, BATCH_ROWS)
    shapes = *data, *random, (steps,), (count,), (2, count)
    for array, shape in zip(arrays, shapes, strict=True):
        dtype = np.int32 if array is rows or array is offsets else np.float32
        if array.shape != shape or array.dtype != dtype or not array.flags.c_contiguous:
            raise ValueError(f"expected a dense {dtype.__name__} array of shape {shape}")
    for index, limit in ((rows, len(x) - 1), (offsets, len(noise) - inputs)):
        if index.min() < 0 or index.max() > limit:
            raise ValueError("an index is out of range")
    fit = ctypes.CDLL(path).sensorserve_fit
    fit.restype = ctypes.c_bool
    if not fit(_FIT.pack(*sizes, *(array.ctypes.data for array in arrays), weight_decay)):
        raise MemoryError
