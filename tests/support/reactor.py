"""A simulated reactor with faults to plant in it, and `train` up to the point where it fits."""

import shlex
from unittest import mock

import numpy as np
import pandas as pd
import pytest

from sensorserve.errors import SensorserveError
from sensorserve.training.data import dataset
from tests.support.commands import command

NOISE_ERROR = 0.08  # The mean absolute error of a perfect model.


def purity(frame, random):
    exact = 50 + 0.2 * (frame.Feed - 100) + 0.5 * (frame.Temp - 200) + 4 * (frame.Ratio - 2)
    return exact + random.normal(0, 0.1, len(frame))


def reactor(rows=2000, seed=0):
    """Press follows Feed, and Ratio is a set point."""
    random, t = np.random.default_rng(seed), np.arange(rows)
    feed = 100 + 10 * np.sin(t / 97) + 5 * np.sin(t / 23) + random.normal(0, 0.3, rows)
    columns = {
        "Feed": feed,
        "Temp": 200 + 4 * np.sin(t / 61 + 1) + 2 * np.sin(t / 13) + random.normal(0, 0.1, rows),
        "Press": 5 + 0.05 * (feed - 100) + random.normal(0, 0.02, rows),
        "Ratio": np.repeat(random.choice([1, 1.5, 2, 2.5, 3], rows // 100 + 1), 100)[:rows],
    }
    frame = pd.DataFrame(
        columns, pd.date_range("2026-11-02", periods=rows, freq="min", name="Time")
    )
    return frame.assign(Purity=purity(frame, random)).round(3)


def planted(frame, rows, **values):
    """Returns a copy in which these rows have these values."""
    frame = frame.copy()
    for name, value in values.items():
        frame.iloc[rows, frame.columns.get_loc(name)] = value
    return frame


def stopped(frame, first=800, end=1000, **values):
    usual = {"Feed": 0, "Temp": 60, "Purity": frame.Purity.iloc[first - 1]}
    return planted(frame, slice(first, end), **usual | values)


def saved(frame, path, layout="wide"):
    if layout == "long":
        frame.melt(ignore_index=False, var_name="Tag", value_name="Value").to_csv(path)
    else:
        frame.to_csv(path, index=layout == "wide")
    return path


class _ReadyError(Exception):
    """Ends `train` once it has its rows."""


def rows_to_fit(words):
    """Returns the dataset that `train` would fit, or raises its refusal."""
    make = dataset.make_dataset

    def intercepted(*args, **options):
        raise _ReadyError(make(*args, **options))

    with mock.patch.object(dataset, "make_dataset", intercepted), pytest.raises(_ReadyError) as end:
        command(f"train --name m {words}")
    return end.value.args[0]


def refusal(words, subcommand="train --name m --time-budget 1"):
    """Returns the refusal's message, and its line of flags as printed."""
    with pytest.raises(SensorserveError, match="would spoil the model") as raised:
        command(f"{subcommand} {words}")
    lines = raised.value.with_hint().splitlines()
    assert shlex.split(lines[-3])[0].startswith("--")
    return str(raised.value), lines[-3].strip()


def linear_error(data):
    """Returns the mean absolute error of least squares on the complete rows. Faults inflate it."""
    x = np.column_stack([data.network_inputs[data.target_rows], np.ones(len(data.truth))])
    x, y = (part[~np.isnan(x).any(axis=1)] for part in (x, data.truth[:, 0]))
    return np.abs(y - x @ np.linalg.lstsq(x, y)[0]).mean()
