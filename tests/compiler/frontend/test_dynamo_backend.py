"""torch.compile(module, backend="sensorserve")."""

import sys

import pytest
import torch
from torch import nn

from sensorserve.compiler.plan_call import PlanCall
from sensorserve.model import SensorRegressor
from tests.support import modules
from tests.support.ops import assert_close
from tests.support.server import run


@pytest.fixture(autouse=True)
def programs(monkeypatch):
    """Has an entry for each call of a row program."""
    torch.compiler.reset()
    torch.manual_seed(0)
    calls, original = [], PlanCall.__call__
    monkeypatch.setattr(PlanCall, "__call__", lambda *a: calls.append(a[0]) or original(*a))
    return calls


MODULES = {
    "residual": (lambda: modules.Residual(4, 8), (4,), 1),
    "classifier": (modules.classifier, (6,), 1),
    "regressor": (SensorRegressor, (4,), 1),
    "convolution": (modules.Convolution, (9, 8), None),
}


@pytest.mark.parametrize("name", MODULES)
@torch.no_grad()
def test_inference_runs_in_row_programs(name, device, programs):
    make, row, count = MODULES[name]
    module = modules.as_if_trained(make()).to(device)
    fused = torch.compile(module, backend="sensorserve", fullgraph=True)
    for rows in (3, 7, 20):
        x = torch.randn(rows, *row, device=device)
        programs.clear()
        assert_close(fused(x), module(x), 1e-5)
        assert len(programs) == count if count else programs


@torch.no_grad()
def test_two_sizes_may_vary():
    module = modules.Function(lambda x, a: a(a(x).relu()).mean(1), nn.Linear(4, 4))
    fused = torch.compile(module, backend="sensorserve", dynamic=True)
    for x in (torch.randn(3, 5, 4), torch.randn(6, 2, 4)):
        assert_close(fused(x), module(x), 1e-6)


@torch.no_grad()
def test_a_view_of_the_input_can_be_a_result(programs):
    module = modules.Function(lambda x, a: (a(x), x.view(len(x), -1)[:, 3:]), nn.Linear(4, 4))
    torch._dynamo.mark_dynamic(x := torch.randn(5, 3, 4), 0)
    torch.testing.assert_close(torch.compile(module, backend="sensorserve")(x), module(x))
    assert programs


@torch.no_grad()
def test_weights_are_packed_once_and_any_change_to_them_is_seen(programs):
    module, x = modules.as_if_trained(modules.classifier()), torch.randn(3, 6)
    fused = torch.compile(module, backend="sensorserve")
    fused(x), fused(x)
    assert programs[0] is programs[1]
    for change in (
        lambda: module[1].weight.mul_(2),
        lambda: module[5].bias.data[0].add_(1),
        lambda: module[2].running_mean.numpy().fill(3),
        lambda: module.load_state_dict(modules.classifier().state_dict(), assign=True),
    ):
        change()
        assert_close(fused(x), module(x), 1e-6)


def test_a_graph_that_needs_gradients_stays_correct(programs):
    module, x = modules.Gated(4, 8), torch.randn(5, 4, requires_grad=True)

    def derivatives(function):
        (slope,) = torch.autograd.grad(function(x).sum(), x, create_graph=True)
        return slope, *torch.autograd.grad(slope.square().sum(), module.first.weight)

    found = derivatives(torch.compile(module, backend="sensorserve"))
    torch.testing.assert_close(found, derivatives(module))
    assert not programs


@torch.no_grad()
def test_effects_and_randomness_are_kept():
    norm, x = nn.BatchNorm1d(4), torch.randn(64, 4) + 5
    fused = torch.compile(nn.Sequential(norm, nn.Dropout(), nn.Linear(4, 4)), backend="sensorserve")
    assert not torch.equal(fused(x), fused(x))
    assert norm.num_batches_tracked == 2
    assert_close(norm.running_mean, 0.19 * x.mean(0), 1e-5)


def test_the_name_needs_no_import():
    run(
        sys.executable, "-c", "import torch; assert 'sensorserve' in torch.compiler.list_backends()"
    )


@torch.no_grad()
def test_a_group_norm_after_a_convolution():
    module, x = nn.Sequential(nn.Conv1d(3, 8, 3), nn.GroupNorm(2, 8)).eval(), torch.randn(5, 3, 10)
    assert_close(torch.compile(module, backend="sensorserve")(x), module(x), 1e-5)
