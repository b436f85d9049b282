"""Works out what an example and a scaler say about a module's readings."""

from typing import Any

import numpy as np
import torch
from msgspec.structs import replace
from torch import Tensor

from sensorserve.common.arrays import Float64Array
from sensorserve.compiler.frontend.export import ignore_warnings
from sensorserve.model.card import Column, means_and_scales

_MIN_ROWS = 20  # For limits.
# A limit lies beyond the example by the largest of these: so many of its ranges, so many times its
# largest magnitude, and a constant. Twenty consecutive rows show little of a plant's whole year.
_RANGES, _MAGNITUDES, _LEAST_MARGIN = 20, 5, 10
# Unless the example goes below the first, the usual sentinel -999 is out of range.
_FAR_BELOW_ZERO, _LOWEST = -250, -998


def with_scaler(columns: list[Column], scaler: Any) -> list[Column]:
    """Returns the inputs with the scaler's means and scales. It covers those that are numbers."""
    mean, scale = _mean_and_scale(scaler)
    numbers = [column.name for column in columns if not column.is_discrete]
    fitted = scaler_names(scaler) or []
    if fitted and set(fitted) <= set(numbers):
        numbers = [name for name in numbers if name in fitted]
    if any(name != own and name in fitted for name, own in zip(numbers, fitted, strict=False)):
        raise ValueError(
            f"its scaler was fitted on {fitted[:30]}, and `inputs` has another order. Give both in "
            "the order in which the module takes its columns"
        )
    if isinstance(scaler, tuple | list):  # A single number is for them all.
        mean, scale = (v.repeat(len(numbers)) if v.size == 1 else v for v in (mean, scale))
    if not mean.shape == scale.shape == (len(numbers),):
        raise ValueError(
            f"its scaler has {max(mean.size, scale.size)} columns, but {len(numbers)} of its "
            "inputs are numbers. To scale only some, give (mean, scale) with 0 and 1 for the others"
        )
    if not (np.isfinite(mean).all() and np.isfinite(scale).all() and (scale > 0).all()):
        raise ValueError("its scaler needs finite means, and scales above 0")
    scaling = dict(zip(numbers, zip(mean.tolist(), scale.tolist(), strict=True), strict=True))
    return [replace(c, mean=s[0], scale=s[1]) if (s := scaling.get(c.name)) else c for c in columns]


def scaler_names(scaler: Any) -> list[str] | None:
    """Returns the names of the frame's columns that the scaler was worked out from, if any."""
    if isinstance(scaler, tuple | list):  # Of pandas series, as frame.mean() gives.
        indexes = {tuple(part.keys()) for part in scaler if hasattr(part, "keys")}
        if len(indexes) > 1:
            raise ValueError("its scaler's mean and scale have different columns")
        names = next(iter(indexes), None)
    else:
        names = getattr(scaler, "feature_names_in_", None)
    return (
        [*map(str, names)] if names is not None and all(isinstance(n, str) for n in names) else None
    )


def _mean_and_scale(scaler: Any) -> tuple[Float64Array, Float64Array]:
    if isinstance(scaler, tuple | list) and len(scaler) == 2:
        mean, scale = (
            np.asarray([*v.values()] if isinstance(v, dict) else v, float).ravel() for v in scaler
        )
        return mean, scale
    if not hasattr(scaler, "inverse_transform") or not hasattr(scaler, "n_features_in_"):
        raise ValueError("`scaler` must be a fitted scikit-learn scaler, or a pair (mean, scale)")
    steps = np.array([0, 2.0**20, -50, -3, -1, 0.25, 0.5, 1, 3, 50])
    scaled = np.tile(steps[:, None], scaler.n_features_in_)
    # Rows whose columns differ show a step that mixes them, as PCA does.
    scaled = np.vstack([scaled, np.random.default_rng(0).normal(size=(8, scaled.shape[1]))])
    with ignore_warnings(), np.errstate(all="ignore"):  # Of arrays that have no column names.
        try:
            readings = np.asarray(scaler.inverse_transform(scaled.copy()), float)
            mean, scale = readings[0], (readings[1] - readings[0]) / steps[1]
            again = np.asarray(scaler.transform(mean + scale * scaled), float)
            is_linear = np.allclose(again, scaled, rtol=1e-6, atol=1e-5)
        except ValueError:
            is_linear = False
    if not is_linear:
        raise ValueError(
            f"its {type(scaler).__name__} does more than shift and scale each column. Put that "
            "step inside the module"
        )
    return mean, scale


def scaled_example(matrix: Tensor, columns: list[Column], missing: list[float]) -> Tensor:
    """Returns the example as the module takes it, with NaN for each sentinel.

    It should be so already. But one that is plainly in engineering units is scaled here.
    """
    (mean, scale), given = means_and_scales(columns), matrix.numpy()
    scaled = [i for i, column in enumerate(columns) if (column.mean, column.scale) != (0, 1)]
    rescaled = (given - mean) / scale
    if scaled and _oddness(rescaled[..., scaled]) + 1 < _oddness(given[..., scaled]):
        given = rescaled
    readings, gaps = given * scale + mean, np.zeros(given.shape, bool)
    for i, column in enumerate(columns):
        for sentinel in (*missing, *column.missing_values):
            gaps[..., i] |= np.abs(readings[..., i] - sentinel) <= 1e-6 * (
                abs(sentinel) + abs(mean[i])
            )
    gaps[..., [column.type == "category" for column in columns]] = False
    return torch.from_numpy(np.where(gaps, np.nan, given))


def _oddness(values: Float64Array) -> float:
    """Returns how unlike scaled values these are: 0 for a median of 0 and a spread of 1."""
    with ignore_warnings():  # Of a column that is all NaN.
        low, median, high = np.nanpercentile(values.reshape(-1, values.shape[-1]), [16, 50, 84], 0)
    spread = np.where(high > low, (high - low) / 2, 1)
    return float(np.nan_to_num(np.log1p(np.abs(median)) + np.abs(np.log(spread))).mean())


def described(columns: list[Column], example: Tensor) -> list[Column]:
    """Returns the inputs with their typical readings and, if there are enough rows, wide limits."""
    rows = example.flatten(0, -2).numpy()
    has_limits = len(np.unique(np.nan_to_num(rows[:4096]), axis=0)) >= _MIN_ROWS
    pairs = zip(columns, rows.T, strict=True)
    return [_described(column, values[~np.isnan(values)], has_limits) for column, values in pairs]


def limit_above_sentinel(low: float) -> float | None:
    """Returns a lower limit that excludes -999, unless readings as low as this one may reach it."""
    return _LOWEST if low > _FAR_BELOW_ZERO else None


def _described(column: Column, scaled: Float64Array, has_limits: bool) -> Column:
    values = np.sort(scaled) * column.scale + column.mean
    if not len(values):
        return replace(column, typical=column.mean)
    low, high = float(values[0]), float(values[-1])
    if column.labels is not None:
        if low < 0 or high >= len(column.labels) or (values % 1).any():
            raise ValueError(
                f"{column.name!r} has {len(column.labels)} labels, so its example must hold their "
                f"indices, from 0 to {len(column.labels) - 1}. It has {low:g} to {high:g}"
            )
        return replace(column, typical=float(np.bincount(values.astype(int)).argmax()))
    column = replace(column, typical=float(values[(len(values) - 1) // 2]))
    if not has_limits:
        return column
    lowest = limit_above_sentinel(low)
    if column.is_discrete or low == high:  # The example says nothing of how far it may go.
        return replace(column, min=lowest)
    margin = max(_RANGES * (high - low), _MAGNITUDES * max(-low, high), _LEAST_MARGIN)
    return replace(column, min=max(low - margin, lowest or -np.inf), max=high + margin)
