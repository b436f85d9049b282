"""Checks a model's compiled code against plain code, on the hardware that will serve it."""

from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from sensorserve.errors import SensorserveError
from sensorserve.model.predictor import Predictor
from sensorserve.model.regressor import SensorRegressor, linear_layers
from sensorserve.model.scaling import Scaling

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
    expected = _run_reference(network, x.double()).numpy()
    size = np.abs(expected).max() or 1.0
    # Weights that cancel each other cost any float32 code digits; that is no fault of the kernel.
    rounding = np.abs(_run_reference(network, x).numpy() - expected).max() / size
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


def verify_scaling(native: Scaling, plain: Scaling) -> None:
    """Requires the same bits from both, on ordinary readings and on each side of every bound."""
    generator, (mean, scale, *bounds) = np.random.default_rng(0), plain.inputs
    edges = [np.nextafter(bound, side) for bound in bounds for side in (-np.inf, bound, np.inf)]
    edges += [np.full_like(mean, value) for value in (np.nan, *plain.sentinels[:8])]
    with np.errstate(over="ignore"):
        readings = mean + scale * generator.uniform(-1, 1, (2 * len(edges), len(mean)))
    for row, edge in enumerate(edges):  # Once as a whole row, and once as a single reading.
        column = row % len(mean)
        readings[2 * row], readings[2 * row + 1, column] = edge, edge[column]
    outputs = generator.standard_normal((len(readings), plain.outputs.shape[1]), np.float32)
    outputs[1, -1], outputs[3, 0] = np.inf, np.nan

    def results(scaling: Scaling) -> list[bytes]:
        prepared = scaling.preprocess(readings)
        predictions = scaling.postprocess(outputs, prepared).predictions
        return [array.tobytes() for array in (*prepared, predictions) if array is not None]

    if results(native) != results(plain):
        raise WrongAnswerError("the compiled range checks and scaling differ from NumPy's")


def verify_in_one_call(predictor: Predictor) -> None:
    """Requires the same bits from the steps in one call as from the steps one at a time."""
    generator, (mean, scale, low, high, *_) = np.random.default_rng(0), predictor.scaling.inputs
    for rows in _BATCH_SIZES:
        with np.errstate(over="ignore"):
            readings = (mean + scale * generator.uniform(-2, 2, (rows, len(mean)))).clip(low, high)
        results = predictor(readings), predictor.step_by_step(readings)
        if len({result.predictions.tobytes() for result in results}) > 1:
            raise WrongAnswerError(f"at batch size {rows} the fused steps differ from the single")


def check_finite(network: SensorRegressor) -> None:
    if not _run_reference(network, _sample(network)).isfinite().all():
        raise OverflowError("its outputs overflow float32")


def _sample(network: SensorRegressor) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    return 2 * torch.randn(max(_BATCH_SIZES), network.input.in_features, generator=generator)


@torch.no_grad()
def _run_reference(network: SensorRegressor, x: Tensor) -> Tensor:
    """Runs the network in stock PyTorch, in the dtype of x. It shares no code with the kernels."""
    for i, layer in enumerate(linear_layers(network)):
        x = network.activation(x) if i else x
        x = x @ layer.weight.to(x).t() + layer.bias.to(x)
    return x
