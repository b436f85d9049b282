"""Checks an imported model against outputs from where it was trained."""

import zipfile
from pathlib import Path

import numpy as np

from sensorserve.common.arrays import Float64Array
from sensorserve.errors import SensorserveError
from sensorserve.inference.predictor import Predictor
from sensorserve.model.card import means_and_scales

MAX_BYTES = 256 * 2**20
_KEYS = ("inputs", "outputs"), ("x", "y"), ("arr_0", "arr_1")
_TOLERANCE = 1e-4
_MIN_ROWS = 8  # Fewer could all miss the side of a clamp or a ReLU that tells two networks apart.


def check_known_outputs(predictor: Predictor, path: Path, hint: str) -> float:
    """Compares the model with the outputs in an .npz file, and refuses it if they differ.

    Returns the largest difference as a share of the outputs' size.
    """
    card, (readings, known) = predictor.card, _read(path)
    row = (len(card.inputs),) if card.window == 1 else (card.window, len(card.inputs))
    known = known[:, None] if known.ndim == 1 else known
    if readings.shape[1:] != row or known.shape != (len(readings), len(card.outputs)):
        raise SensorserveError(
            f"{path} should have inputs of shape {['rows', *row]} and outputs of shape "
            f"{['rows', len(card.outputs)]}, not {list(readings.shape)} and {list(known.shape)}."
        )
    if len(np.unique(readings, axis=0)) < _MIN_ROWS:
        raise SensorserveError(
            f"{path} needs at least {_MIN_ROWS} different rows to prove anything."
        )
    predicted = predictor.predict_windows(readings).predictions
    # Against the outputs' own variation, so that a large constant part hides no difference.
    mean, scale = means_and_scales(card.outputs)
    varying = np.abs(known - known.mean(axis=0)).max(axis=0)
    size = np.maximum(varying, np.abs(known).max(axis=0) / 20)
    size = np.maximum(size, min(np.abs((known - mean) / scale).max(), 1) * scale / 20).clip(1e-30)
    shares = np.nan_to_num(np.abs(predicted - known) / size, nan=np.inf)
    if (worst := float(shares.max())) > _TOLERANCE:
        at, output = np.unravel_index(shares.argmax(), shares.shape)
        raise SensorserveError(
            f"The model does not give the outputs in {path}: for row {at} it gives "
            f"{card.outputs[output].name} = {predicted[at, output]:.7g}, "
            f"not {known[at, output]:.7g}.",
            hint=hint,
        )
    return worst


def _read(path: Path) -> tuple[Float64Array, Float64Array]:
    try:
        with zipfile.ZipFile(path) as archive:
            if sum(entry.file_size for entry in archive.infolist()) > MAX_BYTES:
                raise ValueError(f"it holds over {MAX_BYTES:,} bytes")
        with np.load(path, allow_pickle=False) as arrays:
            keys = next((pair for pair in _KEYS if set(pair) <= set(arrays)), None)
            if keys is None:
                raise ValueError(f"its arrays are {list(arrays)[:8]}")
            readings, known = (
                np.atleast_1d(arrays[key]).astype(float, casting="same_kind") for key in keys
            )
        if not (np.isfinite(readings).all() and np.isfinite(known).all()):
            raise ValueError("it holds NaN or infinity")
    except OSError as error:
        raise SensorserveError(f"{path} cannot be read: {error.strerror or error}") from error
    except Exception as error:  # A damaged archive can raise anything.
        raise SensorserveError(
            f"{path} cannot be used: {error}. Write it with numpy.savez(path, inputs=x, outputs=y)."
        ) from error
    return readings, known
