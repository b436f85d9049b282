"""Checks a model's compiled code against plain code, on the hardware that will serve it."""

from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any

import numpy as np
import torch
from msgspec import structs
from numpy.typing import NDArray
from torch import Tensor

from sensorserve.common.arrays import Float32Array, Float64Array, Indices
from sensorserve.common.load_turns import pause
from sensorserve.diagnostics.plugin_calls import check_plugin_calls
from sensorserve.errors import ModelError, SensorserveError
from sensorserve.inference.correction import CorrectionSurface, fastest_corrector, plain_corrector
from sensorserve.inference.fused import sentinel_rows
from sensorserve.inference.predictor import Predictor, Runner
from sensorserve.inference.result import InferenceResult
from sensorserve.inference.scaling import Scaling
from sensorserve.inference.windows import Fleet, Series
from sensorserve.model.format.network import Network
from sensorserve.model.format.parts import PART_VALUES, in_parts, split
from sensorserve.ops.opinfo.info import Sample
from sensorserve.ops.plugin_reference import PluginError, UserOpHook

# Between them these reach the few-row kernels, full and partial tiles, and threads.
_BATCH_SIZES = (1, 2, 3, 7, 17, 83, 1301)
# With these, they reach each CUDA tile on an H100. They repeat rows, to spare the float64 work.
_LARGE_BATCHES = (601, 2203, 4301, 8501)
_MOST_VALUES = 1 << 16  # In a batch of windows, each of which is many rows to the kernels.
_TOLERANCE = 1e-4
_MAX_PLUGIN_TOLERANCE = 0.1
_DRAWS = 64  # Of rounding noise, for a row that may be a near tie.


class WrongAnswerError(SensorserveError):
    """The compiled model does not compute what its weights say."""


def verify(network: Network, run: Runner) -> float:
    """Checks a runner against float64 and the stored outputs. It also warms the runner up.

    Returns the largest error as a share of the outputs' size, or raises WrongAnswerError. A fault
    of a plug-in's op says nothing about other models, so that raises PluginError.
    """
    x, batches = network.inputs, _batches(network.inputs)
    if network.plugin_calls:
        most = network.part_rows
        samples = chain(split(x, most), (x[rows[:most]] for rows in batches))
        device = _plugin_device(run, x)
        # Real readings also rest at zero and at round numbers, and leave the example's range.
        made_up = x * 0, x.round(), torch.where(x == x.round(), x, x * 16)
        probes = (part for rows in made_up for part in split(rows, most))
        check_plugin_calls(network.reference, network.plugin_calls, samples, device, probes)
    oracle, worst = _Oracle(network), 0.0
    for rows in batches:
        pause()
        what = f"at batch size {len(rows)} the compiled model differs from float64"
        worst = max(worst, oracle.check(run(x.numpy()[rows]), rows, what))
    if network.plugin_calls:
        _check_beside_extremes(run, x.numpy(), oracle)
    what = "the compiled model differs from the original module"
    stored = network.outputs.double().numpy()
    answers = np.concatenate([run(part.numpy()) for part in split(x, network.part_rows)])
    return max(worst, oracle.check(answers, np.arange(len(x)), what, stored))


class _Oracle:
    """Knows the right outputs for a network's samples, and how far rounding may move each.

    A column of whole numbers, such as classes, must be exact unless its row is a near tie.
    """

    def __init__(self, network: Network) -> None:
        self._network, self._ranges = network, dict[int, Float64Array]()
        x, most = network.inputs, network.part_rows
        self._plain = in_parts(network.run_reference, x, most).double().numpy()
        self._expected = in_parts(network.run_in_float64, x, most).numpy()
        if not np.isfinite(self._plain).all():
            raise OverflowError("its outputs overflow float32")
        sizes = np.abs(self._expected).max(axis=0)
        most_whole = 2.0 ** (24 if network.outputs.dtype == torch.float32 else 53)
        self._whole = (self._expected == self._expected.round()).all(axis=0) & (sizes <= most_whole)
        # Each output may be in units of any size.
        floor = min(sizes[~self._whole].max(initial=0) or 1.0, 1.0)
        self._size = np.maximum(sizes, np.where(self._whole & (sizes > 0), 1.0, floor))
        # Weights that cancel cost any float32 code digits; that is no fault of the kernel. A row
        # that is far worse than the rest is on the edge of a step, and excuses no other row.
        errors = np.abs(self._plain - self._expected) / self._size
        rounding = errors[:, ~self._whole].max(axis=1, initial=0)
        usual = rounding[rounding <= max(_TOLERANCE, 100 * np.median(rounding))].max(initial=0)
        if network.plugin_calls and 10 * usual > _MAX_PLUGIN_TOLERANCE:
            raise PluginError(
                f"with its plug-ins' references it differs by {usual:.2g} of its largest output "
                "between float32 and float64, so it cannot be checked"
            )
        by_row = np.maximum(_TOLERANCE, 10 * np.maximum(usual, rounding))[:, None]
        self._allowed = np.where(self._whole, np.minimum(_TOLERANCE, 0.25 / self._size), by_row)

    def check(
        self,
        actual: NDArray[np.floating],
        rows: Indices,
        what: str,
        stored: Float64Array | None = None,
    ) -> float:
        """Returns the largest error against float64 or `stored`, or raises WrongAnswerError."""
        wanted = self._expected[rows] if stored is None else stored
        if actual.shape != wanted.shape:
            raise WrongAnswerError(f"{what}: its shape is {list(actual.shape)}")
        errors, allowed = np.abs(actual - wanted) / self._size, self._allowed[rows]
        for i in np.flatnonzero((errors > allowed)[:, self._whole].any(axis=1)):
            rounded = np.stack([actual[i]] if stored is None else [actual[i], stored[i]])
            outside = np.abs(rounded - rounded.clip(*self._range(rows[i]))).max(axis=0)
            errors[i] = np.minimum(errors[i], outside / self._size)
            if not (errors[i] <= allowed[i]).all():
                break
        wrong = ~(errors <= allowed)
        if wrong.any():
            i, j = np.argwhere(wrong)[0]
            raise WrongAnswerError(
                f"{what}: output {j + 1} is {actual[i, j]:.16g}, and should be {wanted[i, j]:.16g}"
                if self._whole[j]
                else f"{what} by {errors[i, j]:.2g} of its largest output, "
                f"and at most {allowed[i, j]:.2g} is allowed"
            )
        return float(errors.max())

    def _range(self, row: int) -> Float64Array:
        """Returns the least and the most that rounding can make of each of a sample's outputs."""
        if row not in self._ranges:
            copies = self._network.inputs[[row] * _DRAWS]
            draws = self._network.run_with_rounding_noise(copies).numpy()
            seen = np.vstack([draws, self._plain[row]])
            self._ranges[row] = np.stack([np.nanmin(seen, axis=0), np.nanmax(seen, axis=0)])
        return self._ranges[row]


def _check_beside_extremes(run: Runner, x: NDArray[np.floating], oracle: _Oracle) -> None:
    """Finds a kernel that shares a scale between rows. Whole numbers may be indices, and stay."""
    is_number = (x % 1 > 0).reshape(-1, x.shape[-1]).any(axis=0)
    rows = np.arange(len(x))[-5:]
    with np.errstate(over="ignore"):
        high, low = (np.where(is_number, x[-1:] * factor, x[-1:]) for factor in (1e4, -1e4))
    try:
        answers = run(np.concatenate([high, x[rows], low]))[1:-1]
        oracle.check(answers, rows, "beside a row of extreme readings, it differs from float64")
    except WrongAnswerError as error:
        raise PluginError(f"a plug-in's op mixes the rows: {error}") from error
    except ModelError:  # The op refuses such readings, as it will when serving.
        return


def _plugin_device(run: Runner, x: Tensor) -> torch.device:
    """Returns the device on which the runner calls plug-ins' ops."""
    devices: list[torch.device] = []

    def note(op: Any, args: Any, kwargs: Any) -> Any:
        devices.extend(tensor.device for tensor in Sample(*args, **kwargs).tensors())
        return op(*args, **kwargs)

    with UserOpHook(note):
        run(x.numpy())
    return next((device for device in devices if device.type != "cpu"), torch.device("cpu"))


def _batches(x: Tensor) -> list[Indices]:
    """Returns which samples make up each batch."""
    sizes = *_BATCH_SIZES, *_LARGE_BATCHES
    most = max(17, (_MOST_VALUES if x.dim() == 3 else PART_VALUES) // x[0].numel())
    return [np.arange(rows) % len(x) for rows in sorted({min(rows, most) for rows in sizes})]


def have_same_bits(network: Network, one: Runner, other: Runner) -> bool:
    """Returns whether two runners of plans agree exactly, in batches of every size."""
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
    """Raises WrongAnswerError unless the fused call gives the bits of the separate steps.

    Those gather each window in NumPy, so this also checks the work that windows share.
    """
    card = structs.replace(predictor.card, running_when=[])  # Or a stop would bypass the call.
    fused = Predictor(card, predictor.run, predictor.scaling, predictor.fused_call)
    separate = Predictor(card, predictor.run, predictor.scaling)
    for series in _trial_series(predictor):
        pause()
        if card.network_window > 1:
            found, wanted = fused.predict_series(series), separate.predict_series(series)
        else:
            ((_, readings),) = series
            found, wanted = predictor.predict_fused(readings), separate.predict_fused(readings)
        if _content(found) != _content(wanted):
            rows = len(wanted.quality)
            raise WrongAnswerError(
                f"at batch size {rows} the fused call differs from the separate steps"
            )


def _trial_series(predictor: Predictor) -> Iterator[Sequence[Series]]:
    """Yields ordinary series of several lengths, and then ones with a reading at some edge."""
    card, scaling, generator = predictor.card, predictor.scaling, np.random.default_rng(0)
    back, (mean, scale, low, high, _, ceiling) = card.network_window - 1, scaling.inputs
    most = max(17, _MOST_VALUES // (back + 1) // len(mean)) if back else max(_BATCH_SIZES)
    sizes = sorted({min(rows, most) for rows in _BATCH_SIZES})
    with np.errstate(over="ignore"):
        rows = (mean + scale * generator.uniform(-2, 2, (back + most, len(mean)))).clip(low, high)
    rows = np.where(scaling.discrete, rows.round(), rows)
    history, readings = rows[:back], rows[back:]
    for size in sizes:
        yield [(history, readings[:size])]
    if back:
        stray = history.copy()  # Its first row is out of range, and in only one window.
        stray[0] = np.where(scaling.discrete, rows[0], np.nextafter(high, ceiling))
        yield Fleet.of([(history[1:], readings[:3]), (None, readings[3:5]), (stray, readings[:2])])
    sentinels = sentinel_rows(card)[:8]
    edges = np.vstack([_edge_readings(scaling), np.where(np.isnan(sentinels), rows[0], sentinels)])
    yield [(history[1:], edges[:most])]
    for edge in edges if predictor.fused_call else ():  # One row that it declines hides the rest.
        yield [(history, edge[None])]


def _content(result: InferenceResult) -> list[bytes]:
    marks = result.quality, result.input_flags, result.short
    seen = [codes.tobytes() if codes is not None and codes.any() else b"" for codes in marks]
    return [_bits(result.predictions), *seen]


def verify_corrector(predictor: Predictor) -> None:
    """Raises WrongAnswerError unless the native correction is NumPy's, to float32's precision."""
    if (card := predictor.card).correction is None:
        return
    random, (mean, scale, *_) = np.random.default_rng(0), predictor.scaling.inputs
    surfaces = [
        CorrectionSurface(
            0.5, 3, random.normal(size=(21, len(settings.columns))) / 4, random.normal(size=21)
        )
        for settings in card.correction
    ]
    readings = mean + scale * random.normal(size=(7, len(mean)))
    raw = np.zeros((7, len(surfaces)), np.float32)
    native, plain = fastest_corrector(predictor, surfaces), plain_corrector(card, surfaces)
    if not np.allclose(native(readings, raw), plain(readings, raw), atol=1e-4):
        raise WrongAnswerError("the compiled correction differs from NumPy's")
