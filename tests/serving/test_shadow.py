"""A shadow is scored by name, and drops what it has no room for."""

import asyncio
from dataclasses import replace as with_fields

import numpy as np
import pytest
import torch
from msgspec.structs import replace

import sensorserve
from sensorserve.inference.cost import Cost
from sensorserve.inference.pipeline import predict
from sensorserve.inference.request import InferenceRequest
from sensorserve.inference.windows import Fleet
from sensorserve.model.format.file import Model, read_model
from sensorserve.registry.folder import add_version
from sensorserve.registry.open import open_model
from sensorserve.serving.metrics import Metrics
from sensorserve.serving.shadow import Disagreement, ShadowScorer, judge_errors, shadow_totals
from tests.support.typed import save_mill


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
    assert found["y"] == Disagreement(mean=4, mean_absolute=8, rms=80**0.5, largest=12)


def test_rows_short_of_its_history_are_skipped(tmp_path, live):
    candidate, rows = (
        summing(tmp_path, "ab", [1.0, 0, 0, 0], window=2),
        np.array([[1.0, 0], [4, 0]]),
    )
    requests = [InferenceRequest(rows), InferenceRequest(rows[1:], history=rows[:1])]
    counts, found = shadowed(live, candidate, requests)
    assert (counts["scored"], counts["skipped"], found["y"].mean) == (2, 1, -3)


def test_rows_in_which_only_the_shadow_finds_a_stop_are_skipped(tmp_path, live):
    stored = read_model(tmp_path / "m/1.safetensors")
    add_version(tmp_path, "m", Model(stored.network, replace(stored.card, running_when=["b > 0"])))
    rows = np.array([[1.0, 1], [2, 0], [3, -1]])
    counts, _ = shadowed(live, open_model(tmp_path, "m", 2), [InferenceRequest(rows)])
    assert counts == {"scored": 1, "dropped": 0, "skipped": 2, "failed": 0}


@pytest.mark.parametrize(("requests", "rows"), [(2000, 1), (3, 60_000)])
def test_what_does_not_fit_is_dropped(tmp_path, live, requests, rows):
    offered = [InferenceRequest(np.ones((rows, 2)))] * requests
    counts, _ = shadowed(live, summing(tmp_path, "ab", [1.0, 1]), offered)
    assert 0 < counts["scored"] < counts["dropped"] == requests * rows - counts["scored"]


def test_a_heavy_shadow_takes_a_slice_and_rests_alone(tmp_path, live):
    """A turn of the heavy one seems to take a minute, so it then rests for over an hour."""
    other, light = (summing(tmp_path, "ab", [1.0, 1]) for _ in range(2))
    heavy, metrics = with_fields(light, cost=Cost(4e-3, 4e-3, 0, 4e-3)), Metrics()

    class Scorer(ShadowScorer):
        def _score(self, live, shadow, buffer):
            return super()._score(live, shadow, buffer) + 60 * (shadow is heavy)

    scorer, request = Scorer(metrics.shadow), InferenceRequest(np.ones((100, 2)))
    scorer.shadows = {live: heavy, other: light}

    def scored(model):
        return shadow_totals(metrics.counted(), model, light)[0]["scored"]

    async def serve():
        task = asyncio.create_task(scorer.run())
        for rounds in (1, 2, 3):
            for model in scorer.shadows:
                scorer.offer(model, [request], [predict(model, request)])
            while scored(other) < 100 * rounds:
                await asyncio.sleep(0.01)
        task.cancel()

    asyncio.run(asyncio.wait_for(serve(), 60))
    assert scored(live) == 3


def fleet_request(series):
    request = InferenceRequest(series[0][1])
    request.set_fleet(Fleet.of(series))
    return request


@pytest.fixture(scope="module")
def latest_and_previous(tmp_path_factory, device):
    """A live version that gives the latest `a`, and a shadow that gives the one before."""
    folder = tmp_path_factory.mktemp("fleet")
    return summing(folder, "ab", [1.0, 0]), summing(folder, "ba", [0, 1.0, 0, 0], window=2)


@pytest.mark.parametrize("count", [6, 30_000], ids=["small", "too large"])
def test_a_fleet_is_scored_series_by_series(latest_and_previous, count):
    random, series = np.random.default_rng(0), []
    for i in range(count):  # Each rises by 1 a row, from a level of its own.
        earlier, answered = i % 4, random.integers(1, 4)
        rows = np.arange(earlier + answered)[:, None] + [random.integers(1000), 0.0]
        series.append((rows[:earlier], rows[earlier:]))
    request = fleet_request(series)
    counts, found = shadowed(*latest_and_previous, [request])
    assert found["y"] == Disagreement(mean=-1, mean_absolute=1, rms=1, largest=1)
    kept = len(request.readings) - counts["dropped"]
    earlier, answered = request.lengths.T
    is_kept = answered.cumsum() - answered >= counts["dropped"]  # From its first row on.
    assert (counts["skipped"], counts["failed"]) == ((is_kept & (earlier == 0)).sum(), 0)
    assert counts["scored"] + counts["skipped"] == kept
    assert counts["dropped"] == 0 if count == 6 else 10_000 < kept < 20_003


def test_a_long_history_is_not_held(latest_and_previous):
    rows = np.arange(60_000.0)[:, None] + [0, 0]
    requests = [InferenceRequest(rows[-1:], history=rows[:-1])] * 3
    counts, found = shadowed(*latest_and_previous, requests)
    assert (counts["scored"], found["y"].mean) == (3, -1)


def test_categories_are_matched_by_their_text(tmp_path, device):
    mill = read_model(save_mill(tmp_path, ["fan", "mill", "pump"]))
    (load, kind), (wear, state) = mill.card.inputs, mill.card.outputs
    inputs = [load, replace(kind, labels=["mill", "fan"])]
    outputs = [wear, replace(state, labels=["rough", "calm"])]  # So its answers are the opposite.
    add_version(
        tmp_path, "mill", Model(mill.network, replace(mill.card, inputs=inputs, outputs=outputs))
    )
    rows = np.array([[8.0, 0], [8, 1], [8, 1], [1, 1], [1, 2], [1, -1], [1, np.nan]])
    counts, found = shadowed(
        *(open_model(tmp_path, "mill", v) for v in (1, 2)), [InferenceRequest(rows)]
    )
    assert counts == {"scored": 4, "dropped": 0, "skipped": 2, "failed": 1}
    assert (found["wear"].mean, found["state"]) == (-5, Disagreement(share_different=0.25))


NOISE = np.random.default_rng(0).normal(size=(2, 40))
LIVE, ALIKE = NOISE[0], NOISE[0] + 0.2 * NOISE[1]
VERDICTS = {  # The corrected errors of the live version and the shadow, and then the raw ones.
    "a correction hides 20": ((LIVE, ALIKE, LIVE, LIVE - 20), "worse"),
    "nine values": ([e[:9] for e in (LIVE, ALIKE, LIVE, LIVE - 20)], "too_early"),
    "20 off on one of two assets": (
        (LIVE, ALIKE, LIVE, LIVE - np.repeat([0, 20], 20)),
        "too_early",
    ),
    "half the error": ((LIVE, LIVE / 2, LIVE, LIVE / 2), "better"),
    "half the corrected error, but 20 off": ((LIVE, LIVE / 2, LIVE, LIVE - 20), "mixed"),
    "noise": ((LIVE, ALIKE, LIVE, ALIKE), "no_clear_difference"),
    "rounding": ((LIVE, LIVE * 1.000001, LIVE, LIVE * 1.000001), "no_clear_difference"),
    "no error at all": (np.zeros((4, 40)), "no_clear_difference"),
}


@pytest.mark.parametrize(("errors", "verdict"), VERDICTS.values(), ids=VERDICTS)
def test_the_verdict_weighs_raw_and_corrected_errors(errors, verdict):
    assert judge_errors(np.column_stack(errors)).verdict == verdict
