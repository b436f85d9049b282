"""A model with a recipe, a day of its readings, and its answers worked out row by row."""

from datetime import datetime

import numpy as np
import torch
from msgspec.structs import replace

from sensorserve.convert.from_module import Interface, as_matrix_module, verified_model
from sensorserve.convert.module_graph import graph_of
from sensorserve.model.card import Column, Margins, SensorLimits, averaged_window
from sensorserve.model.format.file import Model

INPUTS, WINDOW, START = ["Feed", "Temp", "hour"], 6, datetime(2026, 1, 5, 6)
_COLUMNS = [
    Column(name="Feed", mean=100, scale=20, min=60, max=140),
    Column(name="Temp", mean=0, scale=10, min=-40, max=40, missing_values=[-999, 7]),
    Column(name="hour", mean=12, scale=6, min=0, max=23, instant=True),
]
NETWORK = torch.nn.Sequential(torch.nn.Linear(3, 8), torch.nn.Tanh(), torch.nn.Linear(8, 1))
_generator = torch.Generator().manual_seed(0)
for _weight in NETWORK.parameters():
    _weight.data = torch.randn(_weight.shape, generator=_generator) / 2


def reactor():
    """It averages six rows of a minute, runs while Feed > 50, and its lab is 4 minutes late."""
    example = torch.randn(9, 3, generator=torch.Generator().manual_seed(1))
    wrapped, card, rows = as_matrix_module(NETWORK, example, None, Interface())
    model = verified_model(graph_of(wrapped, rows), wrapped, card, rows)
    card = replace(
        model.card,
        inputs=_COLUMNS,
        outputs=[Column(name="Purity", mean=0, scale=1, missing_values=[-1])],
        margins=Margins([0.5], [[1.0]] * 3),
        sensors=SensorLimits([4, 4, None], [3.0, 3.0, None], [None] * 3),
        running_when=["Feed > 50"],
        lab_delay=240,
        time_zone="Europe/Berlin",
    )
    return averaging(Model(model.network, card), 360, 60)


def averaging(model, average, period, **changes):
    window = averaged_window(average, period)
    card = replace(model.card, average=average, period=period, window=window, **changes)
    return Model(model.network, card)


def readings(rows=60):
    """There is a stop, a run of sentinels, a missing Feed, and a reading of a sentinel's size."""
    import pandas as pd  # Not at the top: a GPU host uses the models without it.

    random = np.random.default_rng(0)
    frame = pd.DataFrame({"time": pd.date_range(START, periods=rows, freq="min")})
    frame["Feed"] = random.uniform(80, 120, rows).round(2)
    frame["Temp"] = random.uniform(-6, 6, rows).round(2)
    frame["hour"] = np.arange(rows) // 4 % 24.0
    frame.loc[14:21, "Feed"] = 0
    frame.loc[32:36, "Temp"] = -999, 7, np.nan, -999, -999
    frame.loc[46, "Feed"] = np.nan
    frame.loc[52, "Feed"] = 55  # Out of range as a reading, but not as a mean.
    return frame


def purity(means):
    scaled = (np.array(means, float) - [100, 0, 12]) / [20, 10, 6]
    first, first_bias, second, second_bias = (
        w.detach().double().numpy() for w in NETWORK.parameters()
    )
    return float((np.tanh(scaled @ first.T + first_bias) @ second.T + second_bias)[0])


def expected(frame):
    """Returns each row's means, prediction, quality and flags."""
    import pandas as pd

    rows, answers, start = frame[INPUTS].replace({"Temp": {-999: np.nan, 7: np.nan}}), [], 0
    for i, row in rows.iterrows():
        if row["Feed"] <= 50:
            answers.append((None, np.nan, "bad", "Feed: not_running"))
            start = i + 1
            continue
        window = rows.loc[max(start, i + 1 - WINDOW) : i]
        used = window[window["Feed"] > 50] if row["Feed"] > 50 else window
        means = [used["Feed"].mean(), used["Temp"].mean(), row["hour"]]
        lacking = row.isna() | (2 * used.count() < len(window))
        flags = [f"{name}: missing" for name in INPUTS if lacking[name]]
        flags += ["short_history"] * (len(window) < WINDOW)
        answers.append((means, purity(means), "uncertain" if flags else "good", "; ".join(flags)))
    return pd.DataFrame(answers, columns=["means", "Purity", "quality", "flags"])
