"""A shadow is scored by name, and drops what it has no room for."""

import asyncio

import numpy as np
import pytest
import torch

import sensorserve
from sensorserve.inference.pipeline import predict
from sensorserve.inference.request import InferenceRequest
from sensorserve.registry.open import open_model
from sensorserve.serving.metrics import Metrics
from sensorserve.serving.shadow import ShadowScorer, shadow_totals


def summing(folder, inputs, weights, window=1):
    module = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(len(weights), 1, bias=False))
    module[1].weight.data[:] = torch.tensor(weights)
    example = torch.randn(8, window, len(inputs)).squeeze(1)
    path = sensorserve.save(module, example, "m", folder, [*inputs], ["y"])
    return open_model(folder, "m", int(path.stem))


def shadowed(live, candidate, requests):
    metrics = Metrics()
    shadowing = ShadowScorer(metrics.shadow)
    shadowing.shadows = {live: candidate}
    shadowing.offer(live, requests, [predict(live, each) for each in requests])

    async def score():
        task = asyncio.create_task(shadowing.run())
        while not any(shadow_totals(metrics.counted(), live, candidate)[0].values()):
            await asyncio.sleep(0.01)
        task.cancel()

    asyncio.run(asyncio.wait_for(score(), 60))
    return shadow_totals(metrics.counted(), live, candidate)


@pytest.fixture
def live(tmp_path, device):
    return summing(tmp_path, "ab", [1.0, 0])


def test_inputs_are_matched_by_name_and_a_failure_is_counted(tmp_path, live):
    rows = np.array([[1.0, 3], [5, -1], [np.nan, np.nan], [1, 1e38]])
    counts, found = shadowed(live, summing(tmp_path, "ba", [4.0, 1]), [InferenceRequest(rows)])
    assert counts == {"scored": 2, "dropped": 0, "skipped": 1, "failed": 1}
    assert vars(found["y"]) == {"mean": 4, "mean_absolute": 8, "rms": 80**0.5, "largest": 12}


def test_rows_short_of_its_history_are_skipped(tmp_path, live):
    candidate, rows = (
        summing(tmp_path, "ab", [1.0, 0, 0, 0], window=2),
        np.array([[1.0, 0], [4, 0]]),
    )
    requests = [InferenceRequest(rows), InferenceRequest(rows[1:], history=rows[:1])]
    counts, found = shadowed(live, candidate, requests)
    assert (counts["scored"], counts["skipped"], found["y"].mean) == (2, 1, -3)


@pytest.mark.parametrize(("requests", "rows"), [(2000, 1), (3, 60_000)])
def test_what_does_not_fit_is_dropped(tmp_path, live, requests, rows):
    offered = [InferenceRequest(np.ones((rows, 2)))] * requests
    counts, _ = shadowed(live, summing(tmp_path, "ab", [1.0, 1]), offered)
    assert 0 < counts["scored"] < counts["dropped"] == requests * rows - counts["scored"]
