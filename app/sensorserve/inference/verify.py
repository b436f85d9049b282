"""Checks a model's compiled code against plain code, on the hardware that will serve it."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from sensorserve.common.arrays import Float32Array, Float64Array, Indices
from sensorserve.errors import SensorserveError
from sensorserve.inference.predictor import Predictor, Runner
from sensorserve.inference.result import InferenceResult
from sensorserve.inference.scaling import Scaling
from sensorserve.model.format.network import Network

# Between them these reach the few-row kernels, full and partial tiles, and threads.
_BATCH_SIZES = (1, 2, 3, 7, 17, 83, 1301)
# With these, they reach each CUDA tile on an H100. They repeat rows, to spare the float64 work.
_LARGE_BATCHES = (601, 2203, 4301, 8501)
_MOST_VALUES = 1 << 16  # In a batch of windows, each of which is many rows to the kernels.
_TOLERANCE = 1e-4


class WrongAnswerError(SensorserveError):
    """The compiled model does not compute what its weights say."""


def verify(network: Network, run: Runner) -> float:
    """Checks a runner against float64 and the stored outputs. It also warms the runner up.

    Returns the largest error as a share of the outputs' size, or raises WrongAnswerError.
    """
    x = network.inputs
    plain, expected = network.run_reference(x).numpy(), network.run_in_float64(x).numpy()
    if not np.isfinite(plain).all():
        raise OverflowError("its outputs overflow float32")
    # Each output may be in units of any size.
    size = np.maximum(np.abs(expected).max(axis=0), min(np.abs(expected).max() or 1.0, 1.0))

    def distance(actual: Float32Array, wanted: NDArray[np.floating]) -> float:
        if actual.shape != wanted.shape:
            return np.inf
        return float((np.abs(actual - wanted) / size).max())

    # Weights that cancel each other cost any float32 code digits; that is no fault of the kernel.
    allowed = max(_TOLERANCE, 10 * distance(plain, expected))

    def check(inputs: Float32Array, wanted: NDArray[np.floating], what: str) -> float:
        error = distance(run(inputs), wanted)
        if not error <= allowed:
            raise WrongAnswerError(
                f"{what} by {error:.2g} of its largest output, and at most {allowed:.2g} is allowed"
            )
        return error

    worst = 0.0
    for rows in _batches(x):
        what = f"at batch size {len(rows)} the compiled model differs from float64"
        worst = max(worst, check(x.numpy()[rows], expected[rows], what))
    what = "the compiled model differs from the original module"
    return max(worst, check(x.numpy(), network.outputs.numpy(), what))


def _batches(x: Tensor) -> list[Indices]:
    """Returns which samples make up each batch."""
    sizes = *_BATCH_SIZES, *_LARGE_BATCHES
    most = max(17, _MOST_VALUES // x[0].numel()) if x.dim() == 3 else max(sizes)
    return [np.arange(rows) % len(x) for rows in sorted({min(rows, most) for rows in sizes})]


def have_same_bits(network: Network, one: Runner, other: Runner) -> bool:
    """Returns whether two runners of row programs agree exactly, in batches of every size."""
    samples = network.inputs
    noise = torch.randn(samples.shape, generator=torch.Generator().manual_seed(1))
    x = torch.stack([samples, noise / 100, noise * 30], 1).flatten(0, 1)
    expected = one(x.numpy())
    return all(_bits(other(x.numpy()[rows])) == _bits(expected[rows]) for rows in _batches(x))


def _bits(values: Float32Array) -> bytes:
    """Devices differ in what a NaN holds, which no answer shows."""
    return np.where(np.isnan(values), np.float32("nan"), values).tobytes()


def _edge_readings(plain: Scaling) -> Float64Array:
    """Returns ordinary readings, and ones on each side of every bound."""
    generator, (mean, scale, *bounds) = np.random.default_rng(0), plain.inputs
    edges = [np.nextafter(bound, side) for bound in bounds for side in (-np.inf, bound, np.inf)]
    edges += [np.full_like(mean, value) for value in (np.nan, *plain.sentinels[:8])]
    with np.errstate(over="ignore"):
        readings = mean + scale * generator.uniform(-1, 1, (2 * len(edges), len(mean)))
    readings[:, plain.discrete] = plain.centres[plain.discrete]  # Or else every row is bad.
    for row, edge in enumerate(edges):  # Once as a whole row, and once as a single reading.
        column = row % len(mean)
        readings[2 * row], readings[2 * row + 1, column] = edge, edge[column]
    return np.asarray(readings)


def verify_scaling(native: Scaling, plain: Scaling) -> None:
    """Raises WrongAnswerError unless the native scaling gives NumPy's bits."""
    readings, generator = _edge_readings(plain), np.random.default_rng(0)
    outputs = generator.standard_normal((len(readings), plain.outputs.shape[1]), np.float32)
    outputs[1, -1], outputs[3, 0] = np.inf, np.nan

    def results(scaling: Scaling) -> list[bytes]:
        prepared = scaling.preprocess(readings)
        predictions = scaling.postprocess(outputs, prepared).predictions
        return [array.tobytes() for array in (*prepared, predictions) if array is not None]

    if results(native) != results(plain):
        raise WrongAnswerError("the compiled range checks and scaling differ from NumPy's")


def verify_fused_call(predictor: Predictor) -> None:
    """Raises WrongAnswerError unless the fused call gives the bits of the separate steps."""
    generator, (mean, scale, low, high, *_) = np.random.default_rng(0), predictor.scaling.inputs
    with np.errstate(over="ignore"):
        noise = generator.uniform(-2, 2, (max(_BATCH_SIZES), len(mean)))
        ordinary = (mean + scale * noise).clip(low, high)

    def content(result: InferenceResult) -> tuple[bytes, bytes, bytes]:
        flags = result.input_flags
        seen = flags.tobytes() if flags is not None and flags.any() else b""
        return _bits(result.predictions), result.quality.tobytes(), seen

    for readings in (*(ordinary[:n] for n in _BATCH_SIZES), _edge_readings(predictor.scaling)):
        if content(predictor(readings)) != content(predictor.predict_unfused(readings)):
            raise WrongAnswerError(
                f"at batch size {len(readings)} the fused call differs from the separate steps"
            )
