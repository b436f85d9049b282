"""Fits one network to scaled data."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from sensorserve.model import SensorRegressor

ACTIVATION = "silu"
STEPS = 2500
_BATCH_ROWS = 256


def fit(
    x: Tensor, y: Tensor, *, noise: float, seed: int, on_step: Callable[[], None]
) -> SensorRegressor:
    """`noise` is added to the inputs, in standard deviations. It trades detail for robustness."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        network = SensorRegressor(x.shape[1], 64, y.shape[1], 2, ACTIVATION)
        optimiser = torch.optim.AdamW(network.parameters(), fused=True)
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, max_lr=1e-2, total_steps=STEPS)
        for _ in range(STEPS):
            rows = torch.randint(len(x), (_BATCH_ROWS,))
            batch = x[rows] + noise * torch.randn(_BATCH_ROWS, x.shape[1])
            optimiser.zero_grad()
            functional.smooth_l1_loss(network(batch), y[rows]).backward()
            optimiser.step()
            schedule.step()
            on_step()
    return network.requires_grad_(False)
