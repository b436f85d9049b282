"""Turns a fitted ensemble, or its library's file, into a model that a file can hold."""

import dataclasses
import importlib
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from msgspec.structs import replace

from sensorserve.compiler.frontend.export import ignore_warnings
from sensorserve.convert.example import (
    described,
    limit_above_sentinel,
    scaled_example,
    scaler_names,
    with_scaler,
)
from sensorserve.convert.from_module import Interface, publish_saved
from sensorserve.convert.trees.columns import Example, input_columns, output_columns
from sensorserve.convert.trees.oracle import checked_network
from sensorserve.convert.trees.probes import probe_rows, thresholds_by_input
from sensorserve.convert.trees.source import Source, treelite
from sensorserve.convert.trees.to_graph import graph_of
from sensorserve.errors import SensorserveError
from sensorserve.inference.loading.verify import WrongAnswerError
from sensorserve.model.card import Column, ModelCard, means_and_scales
from sensorserve.model.format.file import Model
from sensorserve.registry.folder import check_writable

_LIBRARIES = "lightgbm", "xgboost", "sklearn"  # The first two have estimators of the last.
_LIBRARY_ERRORS = "LightGBMError", "TreeliteError"  # XGBoost's is a ValueError.
_LOG_PREFIX = re.compile(r"\[[\d:]+\] \S+:\d+: ")
_EXAMPLE_ROWS, _STORED_EXAMPLE_ROWS = 1024, 16


def library_of(fitted: object) -> str | None:
    """Returns the name of the package that a model is of, if it is one that has trees."""
    packages = {kind.__module__.partition(".")[0] for kind in type(fitted).__mro__}
    return next((library for library in _LIBRARIES if library in packages), None)


def save_trees(
    fitted: Any,
    example: Any,
    name: str,
    models: Path,
    interface: Interface,
    stage: bool,
    *,
    requires_nan: bool,
) -> Path:
    """Checks the ensemble, writes it as the model's next version, and returns its path.

    Without `interface.fill_missing`, the trees get NaN if their library takes it.
    """
    check_writable(models, name)
    with _refusing("The model"):
        fitted, own_scaler = _unwrapped(fitted)
        source = _reader(library_of(fitted) or "").read_fitted(fitted)
        if own_scaler is not None:
            if interface.scaler is not None:
                raise ValueError("its pipeline has a scaler, so leave out `scaler`")
            interface = dataclasses.replace(interface, scaler=own_scaler)
            source = dataclasses.replace(source, names=scaler_names(own_scaler))
        if requires_nan and not source.takes_nan:
            raise ValueError(f"a {type(fitted).__name__} takes no NaN, so leave out fill_missing")
        rows = Example(example, source, interface.inputs)
        if interface.scaler is not None and rows.is_float32:
            raise ValueError(
                "its example is float32, but the service scales in float64, and a last bit can "
                "decide a split. Train on float64 readings, or with no scaler: trees need none"
            )
        inputs = input_columns(source, interface.inputs, rows)
        readings = rows.readings(source, inputs)
        if own_scaler is not None:
            readings = np.asarray(own_scaler.transform(readings))
        model = _model(source, inputs, interface, readings)
    return publish_saved(model, name, models, interface, stage)


def read_trees(
    path: Path, library: str, interface: Interface, scaled: Callable[[list[Column]], list[Column]]
) -> Model:
    """Returns the model in a library's file. `scaled` gives the inputs their means and scales."""
    interface = dataclasses.replace(interface, fill_missing=False)
    with _refusing(str(path)):
        source = _reader(library).read_file(path)
        return _model(source, scaled(input_columns(source, interface.inputs, None)), interface)


def _unwrapped(fitted: Any) -> tuple[Any, Any]:
    """Returns a pipeline's trees, and its scaler or None. Any other model is returned as it is."""
    if library_of(fitted) != "sklearn":
        return fitted, None
    steps = _reader("sklearn").steps_of(fitted)
    if library_of(steps[-1]) is None:
        raise ValueError(f"its pipeline ends in a {type(steps[-1]).__name__}, which is not read")
    return steps[-1], steps[0] if steps[1:] else None


def _reader(library: str) -> Any:
    treelite()
    try:
        importlib.import_module(library)
        return importlib.import_module(f"{__package__}.from_{library}")
    except ImportError:
        package = "'scikit-learn>=1.6'" if library == "sklearn" else library
        raise SensorserveError(
            "The trees are checked against their own library's answers, so reading them needs "
            f"it: pip install {package}. Serving them does not."
        ) from None


@contextmanager
def _refusing(subject: str) -> Iterator[None]:
    try:
        with ignore_warnings():
            yield
    except Exception as error:
        refusals = ValueError, NotImplementedError, OverflowError, WrongAnswerError
        if not isinstance(error, refusals) and type(error).__name__ not in _LIBRARY_ERRORS:
            raise
        reason = _LOG_PREFIX.sub("", str(error).strip().partition("\n")[0])[:700].rstrip(". ")
        raise SensorserveError(f"{subject} cannot be served: {reason}.") from error


def _model(
    source: Source, inputs: list[Column], interface: Interface, example: Any = None
) -> Model:
    if interface.scaler is not None:
        inputs = _with_exact_scaler(inputs, interface.scaler)
    card = ModelCard(
        inputs=inputs,
        outputs=output_columns(source, interface.outputs),
        period=interface.seconds,
        missing_values=interface.shared_sentinels,
        fill_missing=interface.fill_missing or not source.takes_nan,
        float64_inputs=source.ensemble.dtype == np.float64,
        verified=True,
    )
    card = interface.with_own_sentinels(card)
    if not card.fill_missing:
        card = replace(card, inputs=[replace(c, optional=c.is_discrete) for c in card.inputs])
    if source.missing:  # Zero is an ordinary reading too, and so gets no flag.
        card = replace(card, inputs=[_with_sentinel(c, source.missing) for c in card.inputs])
    rows = probe_rows(source, card.inputs, with_nan=not card.fill_missing)
    rows = np.random.default_rng(0).permutation(rows)
    if example is None:
        card = replace(card, inputs=_described_by_trees(source, card.inputs))
    else:
        given = scaled_example(torch.from_numpy(example), card.inputs, card.missing_values)
        card = replace(card, inputs=described(card.inputs, given))
        real = given[~(given.isnan().any(1) & card.fill_missing)][:_EXAMPLE_ROWS].numpy()
        parts = real[:_STORED_EXAMPLE_ROWS], rows, real[_STORED_EXAMPLE_ROWS:]
        rows = np.concatenate(parts, dtype=rows.dtype)
    return Model(checked_network(source, graph_of(source), card, rows), card)


def _with_sentinel(column: Column, sentinel: float) -> Column:
    if column.labels or (column.mean, column.scale) != (0, 1):
        return column
    return replace(column, missing_values=sorted({*column.missing_values, sentinel}))


def _with_exact_scaler(inputs: list[Column], scaler: Any) -> list[Column]:
    """Returns the scaled inputs. A last bit can decide a split, so it must be the scaler's."""
    scaled = with_scaler(inputs, scaler)
    if isinstance(scaler, tuple | list):
        return scaled
    readings = np.random.default_rng(0).normal(size=(256, scaler.n_features_in_))
    mean = scaler.inverse_transform(np.zeros_like(readings))[0]
    scale = getattr(scaler, "scale_", None)
    scale = np.ones_like(mean) if scale is None else np.asarray(scale, float)
    readings = mean + scale * readings
    if not np.array_equal(scaler.transform(readings.copy()), (readings - mean) / scale):
        raise ValueError(
            f"its {type(scaler).__name__} does not round as (reading - mean) / scale does, and a "
            "last bit can decide a split. Use a StandardScaler, or none: trees need no scaling"
        )
    if names := scaler_names(scaler):
        return with_scaler(inputs, tuple(dict(zip(names, v, strict=True)) for v in (mean, scale)))
    return with_scaler(inputs, (mean, scale))


def _described_by_trees(source: Source, inputs: list[Column]) -> list[Column]:
    """Returns the inputs with their median thresholds as typical, and the library's ranges."""
    (mean, scale), columns = means_and_scales(inputs), []
    for i, (column, limits) in enumerate(
        zip(inputs, thresholds_by_input(source.ensemble), strict=True)
    ):
        if column.labels:
            columns.append(replace(column, typical=0.0))
            continue
        bounds = source.ranges.get(i)
        middle = np.sort(limits)[len(limits) // 2] if len(limits) else np.mean(bounds or 0)
        column = replace(column, typical=float(middle * scale[i] + mean[i]))
        if bounds:
            low, high = (np.array(bounds) * scale[i] + mean[i]).tolist()
            column = replace(column, min=low, max=high)
        elif len(limits):  # XGBoost's file does not say whether -999 stood for a missing reading.
            column = replace(column, min=limit_above_sentinel(limits.min() * scale[i] + mean[i]))
        columns.append(column)
    return columns
