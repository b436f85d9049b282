"""Compares a compiled network with float64, on the hardware that will serve it."""

from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from sensorserve.errors import SensorserveError
from sensorserve.model.regressor import SensorRegressor, linear_layers

# Between them these reach the few-row kernels, full and partial tiles, and threads.
_BATCH_SIZES = (1, 2, 3, 7, 17, 83, 1301)
# Enough for the tallest CUDA tile on any GPU. It repeats rows, to spare the float64 work.
_LARGE_BATCH = 8501
_TOLERANCE = 1e-4


class WrongAnswerError(SensorserveError):
    """The compiled model does not compute what its weights say."""


def verify(
    network: SensorRegressor, run: Callable[[NDArray[np.float32]], NDArray[np.float32]]
) -> float:
    """Returns the largest error, as a share of the largest output. Doubles as the warm-up."""
    check_finite(network)
    x = _sample(network)
    expected = _plain(network, x.double()).numpy()
    size = np.abs(expected).max() or 1.0
    # Weights that cancel each other cost any float32 code digits; that is no fault of the kernel.
    rounding = np.abs(_plain(network, x).numpy() - expected).max() / size
    allowed, worst = max(_TOLERANCE, 10 * rounding), 0.0
    for rows in (*_BATCH_SIZES, _LARGE_BATCH):
        chosen = np.arange(rows) % len(x)
        error = float(np.abs(run(x.numpy()[chosen]) - expected[chosen]).max() / size)
        if not error <= allowed:
            raise WrongAnswerError(
                f"at batch size {rows} the compiled model differs from float64 by {error:.2g} "
                f"of its largest output, and at most {allowed:.2g} is allowed"
            )
        worst = max(worst, error)
    return worst


def check_finite(network: SensorRegressor) -> None:
    if not _plain(network, _sample(network)).isfinite().all():
        raise OverflowError("its outputs overflow float32")


def _sample(network: SensorRegressor) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    return 2 * torch.randn(max(_BATCH_SIZES), network.input.in_features, generator=generator)


@torch.no_grad()
def _plain(network: SensorRegressor, x: Tensor) -> Tensor:
    """Stock PyTorch on the CPU, in the dtype of x. It shares no code with the kernels."""
    for i, layer in enumerate(linear_layers(network)):
        x = network.activation(x) if i else x
        x = x @ layer.weight.to(x).t() + layer.bias.to(x)
    return x
