from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch._dynamo.utils import counters

from sensorserve.inference.backends.runners import CpuRunner, CudaRunner
from sensorserve.inference.loading.verify import WrongAnswerError, verify
from sensorserve.model import SensorRegressor, compile_for_inference
from sensorserve.model.compile import trace_regressor
from sensorserve.model.format.network import Network
from tests.support.ops import Calls, same_bits


def test_one_compilation_serves_every_batch_size(device):
    model = SensorRegressor(9, 64, 2, 2, "silu").to(device)
    before = counters["stats"]["unique_graphs"]
    run = compile_for_inference(model)
    for rows in (2, 1, 3, 17, 0, 65536):
        x = torch.randn(rows, 9, device=device)
        assert same_bits(run(x), model(x).detach())
    assert counters["stats"]["unique_graphs"] == before + 1


def test_a_call_is_one_packed_op(device):
    run, x = compile_for_inference(SensorRegressor().to(device)), torch.ones(1, 4, device=device)
    with Calls() as calls:
        run(x)
    assert [str(op) for op, _ in calls.seen] == ["sensorserve.plan.default"]


def test_twenty_shapes_in_one_process(device):
    for size in range(1, 21):
        model = SensorRegressor(size, size + 1, 2, 1 + size % 3).to(device)
        x, run = torch.randn(3, size, device=device), compile_for_inference(model)
        assert torch.equal(run(x), model(x))
        assert run.ops == ["row_program"]


@pytest.mark.parametrize("shape", [(3, 5, 2, 20), (1030, 1100, 2, 1)])
def test_models_past_one_calls_limits(device, shape):
    model = SensorRegressor(*shape, "elu").to(device)
    x = torch.randn(5, shape[0], device=device)
    assert torch.equal(compile_for_inference(model)(x), model(x))


def test_it_is_a_snapshot_and_leaves_the_model_alone(device):
    model, x = SensorRegressor().double().to(device), torch.randn(3, 4).double().to(device)
    run, before = compile_for_inference(model), model(x)
    assert model.training
    assert all(p.requires_grad for p in model.parameters())
    torch.nn.init.zeros_(model.output.weight)
    result = run(x.requires_grad_())
    assert torch.equal(result, before)
    assert not result.requires_grad
    assert not result.is_inference()


def test_it_follows_a_subclass():
    class Shifted(SensorRegressor):
        def forward(self, x):
            y = super().forward(x - self.input.bias[:4])
            y.clamp_(min=0.1)
            return y.reshape(x.shape[0], 1, 2)

    model = Shifted()
    run = compile_for_inference(model)
    for rows in (1, 7):
        x = torch.randn(rows, 4)
        assert torch.equal(run(x), model(x))


def test_a_wrong_input_is_named(device):
    run = compile_for_inference(SensorRegressor().to(device))
    with pytest.raises(RuntimeError, match=r"x must have shape \[..., 4\], not \[2, 5\]"):
        run(torch.ones(2, 5, device=device))
    with pytest.raises(RuntimeError, match="dtype of x"):
        run(torch.ones(2, 4, device=device, dtype=torch.float64))


def make_runner(network, device):
    return (CudaRunner if device == "cuda" else CpuRunner)(trace_regressor(network))


def test_the_lanes_serve_threads_and_large_batches(device):
    """On the CPU the streams do nothing, so there it tests only how the parts are dealt out."""
    network = SensorRegressor(9, 16, 2)
    runner = CudaRunner(trace_regressor(network), device)
    x = np.random.default_rng(0).standard_normal((CudaRunner.PART_VALUES // 2, 9), np.float32)
    whole = runner(x)
    np.testing.assert_allclose(whole, network(torch.from_numpy(x)).detach(), atol=1e-5)
    with ThreadPoolExecutor(4) as pool:
        parts = list(pool.map(runner, np.array_split(x, 200)))
    assert np.array_equal(np.concatenate(parts), whole)


@pytest.fixture(scope="module")
def compiled(device):
    """Made before any back end is entered, since Dynamo does not trace under the emulator."""
    network = SensorRegressor(9, 8, 2, 2, "silu")
    return Network.from_regressor(network), make_runner(network, device)


def test_verify_passes_the_real_thing(compiled, backend):
    assert verify(*compiled) < 1e-6


@pytest.mark.parametrize(
    "spoil",
    [
        lambda y: y * 1.001,
        lambda y: y * np.nan,
        lambda y: y[::-1],
        lambda y: y + (len(y) == 1),
        lambda y: y + (len(y) > 8000),
    ],
)
def test_verify_refuses_wrong_answers(spoil):
    network = SensorRegressor()
    runner = make_runner(network, "cpu")
    with pytest.raises(WrongAnswerError, match="differs from float64"):
        verify(Network.from_regressor(network), lambda x: spoil(runner(x)))
