"""Checks an imported model against outputs from where it was trained."""

import math
import zipfile
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sensorserve.common.arrays import Float64Array
from sensorserve.errors import SensorserveError
from sensorserve.inference.predictor import Predictor
from sensorserve.model.card import Column, means_and_scales

MAX_BYTES = 256 * 2**20
_KEYS = ("inputs", "outputs"), ("x", "y"), ("arr_0", "arr_1")
TOLERANCE = 1e-4
_MIN_ROWS = 8  # Fewer could all miss the side of a clamp or a ReLU that tells two networks apart.


def check_known_outputs(predictor: Predictor, path: Path, hint: str) -> float:
    """Compares the model with the outputs in an .npz file, and refuses it if they differ.

    Returns the largest difference as a share of the outputs' size. A discrete one may have none.
    """
    card, (readings, known) = predictor.card, read_known_outputs(path)
    row = (len(card.inputs),) if card.window == 1 else (card.window, len(card.inputs))
    if card.window == 1 and readings.shape[1:] in ((), (1, len(card.inputs))):
        readings = readings.reshape(len(readings), math.prod(readings.shape[1:]))
    if known.ndim == 1 or any(list(known.shape[1:]) == t.shape for t in card.output_tensors):
        known = known.reshape(len(known), math.prod(known.shape[1:]))  # As a horizon is served.
    given_outputs = _given_outputs(card.outputs, known)
    outputs = [card.outputs[i] for i in given_outputs]
    if readings.shape[1:] != row or known.shape != (len(readings), len(outputs)):
        raise SensorserveError(
            f"{path} should have inputs of shape {['rows', *row]} and outputs of shape "
            f"{['rows', len(card.outputs)]}, not {list(readings.shape)} and {list(known.shape)}."
        )
    readings, known = (
        _as_numbers(path, readings, card.inputs),
        _as_numbers(path, known, outputs),
    )
    given = readings if card.fill_missing else readings[~np.isnan(readings)]
    if not (np.isfinite(given).all() and np.isfinite(known).all()):
        raise SensorserveError(f"{path} cannot be used: it holds NaN or infinity.")
    possible = math.prod(len(c.labels) if c.labels else _MIN_ROWS for c in card.inputs)
    if len(np.unique(np.nan_to_num(readings), axis=0)) < (needed := min(possible, _MIN_ROWS)):
        raise SensorserveError(f"{path} needs at least {needed} different rows to prove anything.")
    predicted = predictor.predict_windows(readings).predictions[:, given_outputs]
    shares = relative_differences(outputs, predicted, known)
    if (worst := float(shares.max())) > TOLERANCE:
        at, output = np.unravel_index(shares.argmax(), shares.shape)
        column = outputs[output]
        ours, theirs = (
            repr(column.shown(float(v))) if column.is_discrete else f"{v:.7g}"
            for v in (predicted[at, output], known[at, output])
        )
        raise SensorserveError(
            f"The model does not give the outputs in {path}: for row {at} it gives "
            f"{column.name} = {ours}, not {theirs}.",
            hint=hint,
        )
    return worst


def _given_outputs(outputs: list[Column], known: NDArray[Any]) -> list[int]:
    """Returns which outputs the array has. A classifier's probabilities are enough."""
    probabilities = [i for i, column in enumerate(outputs) if column.probability]
    choices = [probabilities, *[probabilities[1:]] * (len(probabilities) == 2)]
    fitting = (choice for choice in choices if choice and known.shape[1:] == (len(choice),))
    return next(fitting, [*range(len(outputs))])


def relative_differences(
    outputs: list[Column], predicted: NDArray[np.floating], known: Float64Array
) -> Float64Array:
    """Returns each difference as a share of its output's size.

    That is the output's own variation, so that a large constant part hides no difference.
    """
    mean, scale = means_and_scales(outputs)
    varying = np.abs(known - known.mean(axis=0)).max(axis=0)
    size = np.maximum(varying, np.abs(known).max(axis=0) / 20)
    discrete = np.array([column.is_discrete for column in outputs])
    largest = np.abs((known - mean) / scale)[:, ~discrete].max(initial=0)
    size = np.where(discrete, 0, np.maximum(size, min(largest, 1) * scale / 20)).clip(1e-30)
    return np.asarray(np.nan_to_num(np.abs(predicted - known) / size, nan=np.inf))


def _as_numbers(path: Path, values: NDArray[Any], columns: list[Column]) -> Float64Array:
    """Converts [..., columns]. A category is its index among numbers, and its label among text."""
    numbers = np.empty(values.shape)
    for i, column in enumerate(columns):
        cells = values[..., i]
        try:
            is_text = column.labels and values.dtype.kind in "US"
            numbers[..., i] = np.vectorize(column.index_of, "d")(cells) if is_text else cells
        except ValueError as error:
            raise SensorserveError(f"In {path}, {column.name} is no number: {error}") from None
        codes = np.nan_to_num(numbers[..., i]) if column.optional else numbers[..., i]
        if column.labels and (odd := ~np.isin(codes, range(len(column.labels)))).any():
            wanted = "a label" if is_text else "the index of a label"
            value = cells[odd][0].item()
            raise SensorserveError(f"In {path}, {value!r} is not {wanted} of {column.name}.")
    return numbers


def read_known_outputs(path: Path) -> tuple[NDArray[Any], NDArray[Any]]:
    """Returns the inputs and the outputs in an .npz file, as they were saved."""
    try:
        with zipfile.ZipFile(path) as archive:
            if sum(entry.file_size for entry in archive.infolist()) > MAX_BYTES:
                raise ValueError(f"it holds over {MAX_BYTES:,} bytes")
        with np.load(path, allow_pickle=False) as arrays:
            keys = next((pair for pair in _KEYS if set(pair) <= set(arrays)), None)
            if keys is None:
                raise ValueError(f"its arrays are {list(arrays)[:8]}")
            readings, known = (np.atleast_1d(arrays[key]) for key in keys)
        if not {readings.dtype.kind, known.dtype.kind} <= set("biufUS"):
            raise ValueError("its arrays must hold real numbers or text")
    except OSError as error:
        raise SensorserveError(f"{path} cannot be read: {error.strerror or error}") from error
    except Exception as error:  # A damaged archive can raise anything.
        raise SensorserveError(
            f"{path} cannot be used: {error}. Write it with numpy.savez(path, inputs=x, outputs=y)."
        ) from error
    return readings, known
