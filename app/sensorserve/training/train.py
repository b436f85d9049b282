"""Chooses the regularisation on the latest rows, then refits on all of them."""

import logging
from collections.abc import Callable, Mapping, Sequence

import numpy as np
import polars as pl
import torch
from numpy.typing import NDArray

from sensorserve.errors import SensorserveError
from sensorserve.model import SensorRegressor
from sensorserve.model.card import Accuracy, Column, Errors, ModelCard, scaling
from sensorserve.model.file import Model
from sensorserve.training.fit import ACTIVATION, STEPS, fit

log = logging.getLogger(__name__)

MIN_ROWS = 20
_VALIDATION_SHARE = 0.2
_NOISE_LEVELS = (0.0, 0.1, 0.2, 0.4)
TOTAL_STEPS = STEPS * (len(_NOISE_LEVELS) + 1)


def train(
    table: pl.DataFrame,
    targets: Sequence[str],
    *,
    units: Mapping[str, str],
    description: str,
    seed: int,
    on_step: Callable[[], None],
) -> Model:
    """Every column that is not a target is an input. The rows are in time order."""
    table, inputs = _usable(table, targets, units)

    def fit_to(
        rows: pl.DataFrame, noise: float
    ) -> tuple[SensorRegressor, list[Column], list[Column]]:
        ins, outs = _describe(rows, inputs, units), _describe(rows, targets, units)
        network = fit(
            _scaled(rows, ins), _scaled(rows, outs), noise=noise, seed=seed, on_step=on_step
        )
        return network, ins, outs

    held_out = round(len(table) * _VALIDATION_SHARE)
    earlier, latest = table.head(-held_out), table.tail(held_out)
    trials = []
    for noise in _NOISE_LEVELS:
        network, ins, outs = fit_to(earlier, noise)
        misses = (network(_scaled(latest, ins)) - _scaled(latest, outs)).double().numpy()
        trials.append((np.abs(misses).mean(), noise, misses * scaling(outs)[1]))
    _, noise, residuals = min(trials, key=lambda trial: trial[0])
    log.info("Input noise of %g standard deviations validates best", noise)

    accuracy = Accuracy(
        f"Fitted to the first {len(earlier):,} rows, and measured on the last {held_out:,}, "
        "which also chose the regularisation. The served network was then refitted to all rows.",
        held_out,
        {name: _errors(column) for name, column in zip(targets, residuals.T, strict=True)},
    )
    network, ins, outs = fit_to(table, noise)
    card = ModelCard(
        activation=ACTIVATION, inputs=ins, outputs=outs, description=description, accuracy=accuracy
    )
    return Model(network, card)


def _usable(
    table: pl.DataFrame, targets: Sequence[str], units: Mapping[str, str]
) -> tuple[pl.DataFrame, list[str]]:
    """The complete rows, and the names of the inputs."""
    for name in (*targets, *units):
        if name not in table.columns:
            raise SensorserveError(f"There is no column {name!r} among {table.columns[:30]}.")
    inputs = [name for name in table.columns if name not in targets]
    if not inputs:
        raise SensorserveError("Every column is a target, which leaves no input.")
    complete = table.drop_nulls()
    if len(complete) < MIN_ROWS:
        raise SensorserveError(
            f"Training needs at least {MIN_ROWS} rows with no empty cell, and there are "
            f"{len(complete)}. Use --input to leave sparse columns out."
        )
    if len(complete) < len(table):
        log.warning("Left out %d rows that have an empty cell", len(table) - len(complete))
    return complete, inputs


def _describe(table: pl.DataFrame, names: Sequence[str], units: Mapping[str, str]) -> list[Column]:
    columns = []
    for name in names:
        values = table.get_column(name).to_numpy()
        low, high = float(values.min()), float(values.max())
        if max(-low, high) > float(np.finfo(np.float32).max):
            raise SensorserveError(f"The column {name!r} holds a value too large for float32.")
        mean = min(max(float(values.mean()), low), high)
        scale = float(values.std()) if high > low else 1.0
        columns.append(
            Column(name=name, unit=units.get(name), mean=mean, scale=scale, min=low, max=high)
        )
    return columns


def _scaled(table: pl.DataFrame, columns: list[Column]) -> torch.Tensor:
    mean, scale = scaling(columns)
    values = np.column_stack([table.get_column(column.name).to_numpy() for column in columns])
    return torch.from_numpy((values - mean) / scale).float()


def _errors(residuals: NDArray[np.float64]) -> Errors:
    return Errors(
        mae=float(np.abs(residuals).mean()),
        rmse=float(np.sqrt(np.square(residuals).mean())),
        bias=float(residuals.mean()),
    )
