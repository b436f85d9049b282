"""Models with several tensors, categories and whole numbers, and their right answers."""

import numpy as np
import torch
from torch import nn

import sensorserve
from sensorserve import Category

KINDS, STATES, WINDOW = ["fan", "mill", "=1+1 <é>"], ["calm", "rough"], 4


class Pump(nn.Module):
    """A model over time. Only `vibration` has a window."""

    def __init__(self):
        super().__init__()
        self.kinds, self.mix = nn.Embedding(len(KINDS), 2), nn.Linear(4 + WINDOW, 1)

    def forward(self, numbers, kinds, starts, window):
        x = torch.cat([numbers, self.kinds(kinds[:, 0]), window.flatten(1)], 1)
        return {"wear": self.mix(x), "state": (window[:, -1, 0] > 0).long(), "next": starts + 1}


def pump():
    torch.manual_seed(0)
    return Pump().eval().requires_grad_(False)


def pump_windows(count, seed=1):
    """Returns [count, WINDOW, 5]: flow, head, the index of kind, starts and vibration."""
    random = np.random.default_rng(seed)
    windows = random.normal(size=(count, WINDOW, 5))
    windows[..., 2] = random.integers(len(KINDS), size=(count, WINDOW))
    windows[..., 3] = 20240001 + random.integers(99, size=(count, WINDOW))
    return windows


def _pump_arguments(windows):
    x = torch.from_numpy(windows)
    return x[:, -1, :2].float(), x[:, -1, 2:3].long(), x[:, -1, 3].long(), x[..., 4:].float()


def pump_example():
    return _pump_arguments(pump_windows(8, seed=0))


def pump_answers(windows):
    """Returns the module's own [count, 3]: wear, the index of state, and next."""
    result = pump()(*_pump_arguments(windows))
    return np.column_stack([y.double().numpy() for y in result.values()])


def save_pump(folder, **options):
    return sensorserve.save(
        pump(),
        pump_example(),
        "pump",
        folder,
        inputs=(["flow", "head"], [Category("kind", KINDS)], ["starts"], ["vibration"]),
        outputs={"wear": ["wear"], "state": [Category("state", STATES)], "next": ["next"]},
        **{"period": "1m", "missing": [-999]} | options,
    )


class Mill(nn.Module):
    """A model of one row: wear is load plus 10 times kind's index, and it is rough above 15."""

    def forward(self, numbers, kinds):
        wear = numbers[:, 0] + 10 * kinds[:, 0]
        return wear, torch.stack([15 - wear, wear - 15], 1).argmax(1)


def save_mill(folder, kinds=KINDS, **options):
    return sensorserve.save(
        Mill(),
        (torch.tensor([[1.0], [2], [3]]), torch.tensor([[0], [1], [0]])),
        "mill",
        folder,
        inputs=(["load"], [Category("kind", kinds)]),
        outputs=(["wear"], [Category("state", STATES)]),
        **options,
    )
