"""A simulated unit with three twin sensors and a lone one, and models trained on it."""

import functools
from datetime import UTC, datetime, timedelta

import numpy as np
import torch
from msgspec.structs import replace

from sensorserve import extension
from sensorserve.feedback.observation import Observation
from sensorserve.model.format.file import Model
from sensorserve.registry.folder import add_version
from sensorserve.tables.reshape.concat import combine
from sensorserve.tables.table import number_table
from sensorserve.training.data.dataset import make_dataset
from sensorserve.training.options import TrainingOptions
from sensorserve.training.train import train

INPUTS, USUAL = ["load", "fuel", "power", "air"], [50.0, 25.0, 150.0, 15.0]
START = datetime(2025, 1, 1, tzinfo=UTC)
PERIOD = 0.25  # Of the model `lagged`, in seconds.


def simulate(count, seed=0):
    """Returns consecutive readings, and the true [y, z]. z is near 101,340."""
    random = np.random.default_rng(seed)
    slow = [np.convolve(random.normal(size=count + 24), np.ones(25) / 5, "valid") for _ in "ab"]
    (load, air), noise = np.clip(slow, -2.5, 2.5), random.normal(size=(6, count))
    twins = [load + 0.04 * each for each in noise[:3]]
    readings = np.column_stack([*twins, air + 0.04 * noise[3]]) * [10, 5, 30, 4] + USUAL
    truth = np.column_stack([70 + 8 * load + 3 * air + noise[4], 101_340 + 5 * air + noise[5]])
    return readings.round(3), truth


def observations(readings, truth, every=10):
    """Returns a lab value of y for one row in `every`. The rows are an hour apart."""
    return [
        Observation(
            *(str(i), "a", START + timedelta(hours=i)),
            *(dict(zip(INPUTS, readings[i].tolist(), strict=True)), {"y": truth[i, 0]}, {}),
            number=i,
        )
        for i in range(0, len(readings), every)
    ]


@functools.cache
def trained(lags=0):
    table = number_table(dict(zip([*INPUTS, "y", "z"], np.hstack(simulate(3000)).T, strict=True)))
    data = make_dataset(combine([table]), ["y", "z"], [], lagged=bool(lags))
    fixed = {"hidden_features": 8, "noise": 0, "weight_decay": 0.01, "steps": 30}
    options = TrainingOptions(kernels=extension.load("cpu"), fixed=fixed, seconds=600, lags=lags)
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    model = train(data, options).model
    torch.set_num_threads(threads)
    card = replace(model.card, period=PERIOD if lags else None, missing_values=[-999])
    return Model(model.network, card)


def write_models(folder):
    add_version(folder / "models", "unit", trained())
    add_version(folder / "models", "lagged", trained(3))
    return folder


def record(asset, time, readings=USUAL, y=70):
    """The JSON of a good prediction, one of those that come every minute."""
    return {
        "asset": asset,
        "time": time.isoformat(),
        "period": 60,
        "version": "1",
        "features": dict(zip(INPUTS, readings, strict=True)),
        "predictions": {"y": y, "z": 101_340},
        "lower": {"y": y - 2, "z": 101_338.4},
        "upper": {"y": y + 2, "z": 101_341.6},
        "quality": "good",
    }
