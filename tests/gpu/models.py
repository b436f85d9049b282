"""Saved models that between them have every kind of input, of output and of plan step."""

from typing import NamedTuple

import numpy as np
import torch

import sensorserve
from tests.support import typed
from tests.support.modules import as_if_trained
from tests.support.sequence_models import MODELS

ROWS = 333
# With the steps that each is there for. Convolutions are LINEAR, and pooling is REDUCE.
STEPS = {"GRU": "SCAN", "CNN": "REDUCE", "Encoder": "ATTENTION", "Embedded": "GATHER"}
NAMES = [*map(str.lower, STEPS), "pump", "mill"]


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
    return known
