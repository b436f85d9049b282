"""Saved models that between them have every kind of input, of output and of plan step."""

from typing import NamedTuple

import numpy as np
import torch

import sensorserve
from sensorserve.model.format.file import read_model
from sensorserve.registry.folder import add_version
from tests.support import typed
from tests.support.modules import as_if_trained
from tests.support.needs import ROOT
from tests.support.sequence_models import MODELS

ROWS = 333
# With the steps that each is there for. Convolutions are LINEAR, and pooling is REDUCE.
STEPS = {"GRU": "SCAN", "CNN": "REDUCE", "Encoder": "ATTENTION", "Embedded": "GATHER"}
# Frozen files, since the machine has neither library. The first compares its readings in float64.
TREES = "lightgbm", "xgboost"
NAMES = [*map(str.lower, STEPS), "pump", "mill", *TREES]


class Known(NamedTuple):
    """Rows or independent windows, and the right answers. A category is its label's index."""

    readings: np.ndarray
    answers: np.ndarray


def save_all(folder):
    """Saves each model into the folder, and returns what is known of it, by name."""
    known = {}
    for name in STEPS:
        torch.manual_seed(0)
        make, shape = MODELS[name]
        module, x = as_if_trained(make()), torch.randn(ROWS, *shape)
        if name == "Embedded":
            x[:, 0] = torch.arange(ROWS) % 20
        sensorserve.save(module, x[:8], name.lower(), folder)
        answers = module.double()(x.double()).detach()
        known[name.lower()] = Known(x.double().numpy(), answers.numpy())
    typed.save_pump(folder)
    known["pump"] = Known(windows := typed.pump_windows(ROWS), typed.pump_answers(windows))
    typed.save_mill(folder)
    load, kind = np.arange(ROWS) / 32 + 0.01, np.arange(ROWS) % len(typed.KINDS)
    wear = load + 10 * kind
    known["mill"] = Known(np.column_stack([load, kind]), np.column_stack([wear, wear > 15]))
    for name in TREES:
        model = read_model(ROOT / f"tests/fixtures/model-format-3-{name}.safetensors")
        add_version(folder, name, model)
        readings, answers = model.network.inputs.double(), model.network.outputs.double()
        complete = np.resize(np.flatnonzero(readings.isfinite().all(1)), ROWS)
        known[name] = Known(readings[complete].numpy(), answers[complete].numpy())
    return known
