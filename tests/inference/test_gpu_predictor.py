"""A batch through the GPU in one native call: on a real one if there is one, else emulated."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from msgspec.structs import replace

from sensorserve import extension, save
from sensorserve.extension.bindings import device_code
from sensorserve.extension.bindings.device_code import DevicePlan
from sensorserve.inference.backends.runners import CudaRunner
from sensorserve.inference.loading.autotune import Autotuner
from sensorserve.inference.loading.prepare import compile_model
from sensorserve.inference.predictor import GpuPredictor
from sensorserve.inference.result import NOT_RUNNING
from sensorserve.model.format.file import Model, read_model
from tests.emulator import TINY
from tests.support.models import small_model
from tests.support.recipe import averaging
from tests.support.sequence_models import Recurrent


@pytest.fixture
def stored():
    model = small_model("abcdefghi", "yz")
    return Model(model.network, replace(model.card, missing_values=[-999]))


@pytest.fixture
def predictors(gpu_kernels, stored):
    on_gpu, on_cpu = (
        compile_model("m", 1, stored, k) for k in (gpu_kernels, extension.load("cpu"))
    )
    assert isinstance(on_gpu.predictor, GpuPredictor)
    return on_gpu.predictor, on_cpu.predictor


def readings(rows, spoilt, seed=0):
    generator = np.random.default_rng(seed)
    values = generator.uniform(0, 20, (rows, 9))
    faults = generator.choice([np.nan, -999, 25, -1e30, 1e300], values.shape)
    return np.where(generator.random(values.shape) < spoilt, faults, values)


def content(result):
    return [a if a is None else a.tobytes() for a in (result.quality, result.input_flags)], (
        np.nan_to_num(result.predictions, nan=7).tobytes()
    )


@pytest.mark.parametrize("spoilt", [0, 0.05, 0.9])
@pytest.mark.parametrize("rows", [0, 1, 77, 2731, 4099])
def test_it_answers_as_the_cpu_does(predictors, rows, spoilt):
    on_gpu, on_cpu = predictors
    batch = np.asfortranarray(readings(rows, spoilt))
    assert content(on_gpu(batch)) == content(on_cpu(batch))


def test_more_parts_than_the_lanes_hold_at_once(emulator, stored):
    with emulator.on(TINY).as_device(lane_bytes=4096):
        kernels = extension.Extension("cuda", "built", "", emulator.path)
        on_cpu = compile_model("m", 1, stored, extension.load("cpu")).predictor
        batch = readings(301, 0.02)
        assert content(compile_model("m", 1, stored, kernels).predictor(batch)) == content(
            on_cpu(batch)
        )


@pytest.mark.parametrize(("rows", "parts"), [(1000, 1), (3000, 2), (8192, 6)])
def test_copies_overlap_below_the_merge_limit(emulator, stored, rows, parts):
    with emulator.on(TINY).as_device():
        kernels = extension.Extension("cuda", "built", "", emulator.path)
        predictor = compile_model("m", 1, stored, kernels).predictor
        before = np.array([emulator.launches, emulator.overlaps])
        predictor(readings(rows, 0))
    assert ([emulator.launches, emulator.overlaps] - before).tolist() == [3 * parts, parts - 1]


def test_a_batch_of_another_width_is_refused(predictors):
    with pytest.raises(ValueError, match=r"shape \(rows, 9\)"):
        predictors[0](np.zeros((4, 8)))


def test_it_passes_the_start_up_check_with_the_bits_of_the_cpu(gpu_kernels, stored):
    report = (
        Autotuner()
        .run(compile_model("m", 1, stored, gpu_kernels), stored, gpu_kernels, starting=True)
        .report
    )
    assert {name: path.problem for name, path in report.paths.items()} == {
        "cuda": None,
        "cpu": None,
    }
    assert report.same_bits is True


@pytest.fixture(scope="module")
def long_gru(tmp_path_factory):
    """Its code is too long for a launch's parameters, and its slots for 64 KiB of shared memory."""
    torch.manual_seed(0)
    module, folder = Recurrent(torch.nn.GRU, 9, 8, 1), tmp_path_factory.mktemp("gru")
    return read_model(save(module, torch.randn(3, 520, 9), name="gru", models=folder))


def test_windows_take_one_native_call_and_one_launch(request, device, gpu_kernels, long_gru):
    on_gpu, on_cpu = (
        compile_model("m", 1, long_gru, k) for k in (gpu_kernels, extension.load("cpu"))
    )
    series = readings(522, 0.001) / 10
    expected = content(on_cpu.predictor(series[-3:], series[:-3]))
    assert content(on_gpu.predictor(series[-3:], series[:-3])) == expected
    assert isinstance(on_gpu.predictor.run.__self__, DevicePlan)
    if device == "cpu":
        emulator = request.getfixturevalue("emulator")
        before = emulator.launches
        on_gpu.predictor(series[-1:], series[:-1])
        assert emulator.launches - before == 1


def test_a_window_too_large_for_a_lane_is_sent_by_torch(monkeypatch, gpu_kernels, long_gru):
    monkeypatch.setattr(device_code, "_LANE_BYTES", 4096)
    assert isinstance(compile_model("m", 1, long_gru, gpu_kernels).predictor.run, CudaRunner)


@pytest.mark.gpu
def test_threads_share_the_lanes(predictors):
    on_gpu, on_cpu = predictors
    batches = [readings(1 + 1999 * seed % 40000, 0.001, seed) for seed in range(64)]
    with ThreadPoolExecutor(8) as pool:
        found = list(pool.map(on_gpu, batches))
    assert list(map(content, found)) == [content(on_cpu(batch)) for batch in batches]


@pytest.mark.parametrize("average", [0, 300])
@pytest.mark.parametrize("condition", ["a > -1", "a > 3"], ids=["implied", "not implied"])
def test_it_applies_the_recipe_as_the_cpu_does(gpu_kernels, stored, average, condition):
    inputs = [replace(column, missing_values=[5]) for column in stored.card.inputs[:2]]
    inputs += stored.card.inputs[2:]
    stored = averaging(stored, average, 60, inputs=inputs, running_when=[condition])
    on_gpu, on_cpu = (
        compile_model("m", 1, stored, k) for k in (gpu_kernels, extension.load("cpu"))
    )
    assert isinstance(on_gpu.predictor, GpuPredictor)
    batch = readings(77, 0.02).round()
    batch[[20, 50], 0] = -2
    result = on_gpu.predictor(batch)
    assert content(result) == content(on_cpu.predictor(batch))
    assert result.input_flags[20, 0] == NOT_RUNNING
