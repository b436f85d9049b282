"""A request that is answered in slices gets the bits of one that is answered whole."""

import weakref
from dataclasses import fields
from dataclasses import replace as replace_fields

import numpy as np
import pytest
import torch
from msgspec.structs import replace

import sensorserve
from sensorserve import extension
from sensorserve.inference import pipeline, slices
from sensorserve.inference.cost import Cost
from sensorserve.inference.loading.prepare import compile_model
from sensorserve.inference.request import InferenceRequest
from sensorserve.inference.result import DRIFT, FROZEN, InferenceResult
from sensorserve.inference.slices import SlicedRequest
from sensorserve.inference.windows import Fleet
from sensorserve.model.card import Margins, SensorLimits
from sensorserve.model.format.file import Model, read_model
from sensorserve.registry.open import open_model
from tests.support.recipe import averaging, reactor
from tests.support.sequence_models import MODELS
from tests.support.typed import save_pump


class Offset(pipeline.NoCorrection):
    def __init__(self, offset):
        super().__init__()
        self.correct = lambda readings, raw: raw + np.float32(offset)

    def doubt(self, *, checked):
        return DRIFT


CORRECTIONS = {"corrected": Offset(2), "default": Offset(-1)}


def corrections(asset):
    return CORRECTIONS.get(asset, pipeline.NO_CORRECTION)


@pytest.fixture(scope="module")
def models(tmp_path_factory, device):
    pump = read_model(save_pump(tmp_path_factory.mktemp("slices")))
    limits = SensorLimits([2, 3, None, None, 2], [2.0, 2.0, None, None, 2.0], [None] * 5)
    checked = replace(pump.card, sensors=limits, margins=Margins([1.0] * 3, [[2.0] * 3] * 5))
    stored = {
        "averaged": (averaged := reactor()),
        "flat": averaging(averaged, 0, 60),
        "windows": Model(pump.network, replace(checked, running_when=["flow > -1"])),
    }
    return {name: compile_model("m", 1, m, extension.load("cpu")) for name, m in stored.items()}


def faulty_rows(card, count, random):
    """Has frozen sensors, spikes, gaps and stops, so that answers depend on earlier rows."""
    mean, scale = np.array([(column.mean, column.scale) for column in card.inputs]).T
    rows = mean + scale * random.normal(size=(count, len(mean)))
    for column in rows.T:
        column[:] = np.repeat(column, random.choice([1, 1, 1, 7], count))[:count]
    rows += scale * (random.random(rows.shape) < 0.03) * random.choice([-9, 9], rows.shape)
    for i, column in enumerate(card.inputs):
        if column.is_discrete:
            rows[:, i] = random.integers(3, size=count)
    rows[random.random(rows.shape) < 0.02] = np.nan
    return rows


def random_request(card, seed):
    random = np.random.default_rng(seed)
    lengths = random.integers([0, 1], [20, 30], (random.choice([1, 1, 9]), 2))
    lengths[0, 1] += 60
    history, readings = (faulty_rows(card, count, random) for count in lengths.sum(axis=0))
    intervals, checks, explain, has_history = (random.random(4) < [0.6, 0.7, 0.2, 0.6]).tolist()
    request = InferenceRequest(readings, intervals, check_sensors=checks, explain=explain)
    request.asset = random.choice([None, "corrected", "plain"])
    if len(lengths) > 1:
        request.set_fleet(Fleet(history, readings, lengths))
        if not explain:
            request.assets = [*random.choice([None, "corrected", *"abcdef"], len(lengths))]
    elif has_history:
        request.history = history
    return request


def in_steps(model, request, corrections=corrections):
    back = model.card.rows_back(checked=request.check_sensors)
    sliced, steps = SlicedRequest(model, request, corrections, threads=1, rows_back=back), []
    while sliced.result is None:
        steps.append([len(part.readings) for part, _ in sliced.step()])
    return sliced.result, steps


@pytest.fixture
def shortest_slices(monkeypatch):
    """Then a slice is the model's `least_rows`."""
    monkeypatch.setattr(slices, "SLICE_SECONDS", 0)
    monkeypatch.setattr(slices, "_LONGEST_SECONDS", 0)
    monkeypatch.setattr(slices, "_LEAST_TIMES_HISTORY", 0)
    return lambda model, rows: replace_fields(model, cost=Cost(1e-12, 1e-12, 0, 1e-12, rows))


@pytest.mark.parametrize("kind", ["averaged", "flat", "windows"])
def test_slices_give_the_whole_answer(models, shortest_slices, kind):
    flags = set()
    for seed in range(24):
        model = shortest_slices(models[kind], (7, 12, 36)[seed % 3])
        found, steps = in_steps(model, random_request(model.card, seed))
        assert len(steps) > 1
        request = random_request(model.card, seed)
        whole = pipeline.run_one(model, request, corrections)
        if request.explain:
            assert sum(pipeline.explain_result(model, request, whole, corrections, lambda: 10**6))
        for name in (field.name for field in fields(InferenceResult)):
            found_part, wanted = getattr(found, name), getattr(whole, name)
            np.testing.assert_array_equal(found_part, wanted, f"{name} of {seed}", strict=True)
        flags |= {*whole.input_flags.ravel()}
    assert FROZEN in flags


def test_abandoned_work_is_freed_without_the_cycle_collector(models, shortest_slices):
    model, request = shortest_slices(models["flat"], 6), InferenceRequest(np.ones((60, 3)))
    sliced = SlicedRequest(model, request, corrections, threads=1, rows_back=0)
    sliced.step()
    sliced.close()
    readings = weakref.ref(request.readings)
    del sliced, request
    assert readings() is None


def test_one_row_is_explained_in_several_slices(models, shortest_slices):
    model = shortest_slices(models["windows"], 4)
    request = InferenceRequest(np.ones((1, 5)), explain=True)
    result, steps = in_steps(model, request)
    assert (steps, result.contributions.shape) == ([[]] * 8 + [[1]], (1, 3, 5))


def test_a_correction_that_changes_meanwhile_puts_no_step_in_the_answer(models, shortest_slices):
    offsets, model = iter(range(1, 999)), shortest_slices(models["flat"], 6)
    request = InferenceRequest(np.tile([100.0, 0, 12], (60, 1)))
    result, steps = in_steps(model, request, lambda _: Offset(next(offsets)))
    assert (len(steps), len(np.unique(result.predictions))) == (10, 1)


def test_slices_follow_the_time_that_they_take(models, monkeypatch):
    """On this clock a row takes 0.1 ms, though the model's cost says 1 ms."""
    model, now, real = (
        replace_fields(models["flat"], cost=Cost(1e-3, 1e-3, 0, 1e-3)),
        [0],
        slices.run_one,
    )

    def run_one(model, part, corrections):
        now[0] += 1e-4 * len(part.readings)
        return real(model, part, corrections)

    monkeypatch.setattr(slices, "run_one", run_one)
    monkeypatch.setattr(slices, "perf_counter", lambda: now[0])
    _, steps = in_steps(model, InferenceRequest(np.ones((1000, 3))))
    assert steps[:3] == [[12, 102], [102], [102]]


def test_a_series_that_shares_work_is_costed_as_such(tmp_path, device):
    make, shape = MODELS["TCN"]
    sensorserve.save(make(), torch.randn(4, *shape), "tcn", tmp_path)
    cost = open_model(tmp_path, "tcn", 1).cost
    assert cost.of_rows(1000, 1) < cost.of_rows(1000, 1000) / 3
    assert cost.series > cost.network / 2


def test_a_history_that_outlasts_a_slice_is_not_worked_through_for_every_few_rows(
    models, monkeypatch
):
    """On this clock the history takes 1 s, and a row 0.1 ms."""
    model = replace_fields(models["averaged"], cost=Cost(1, 1e-4, 1, 1e-4, least_rows=48))
    now, real = [0], slices.run_one

    def run_one(model, part, corrections):
        now[0] += 1 + 1e-4 * len(part.readings)
        assert now[0] < 18  # The whole takes 13 s.
        return real(model, part, corrections)

    monkeypatch.setattr(slices, "run_one", run_one)
    monkeypatch.setattr(slices, "perf_counter", lambda: now[0])
    _, steps = in_steps(model, InferenceRequest(np.full((120_000, 3), 99.0)))
    assert len(steps) > 1


def test_an_average_is_costed_by_the_rows_that_it_is_given(device):
    model = compile_model("m", 1, averaging(reactor(), 86_400, 1), extension.load("cpu"))
    series, fleet = (InferenceRequest(np.ones((60_000, 3))) for _ in range(2))
    fleet.set_fleet(Fleet.of_windows(fleet.readings[:, None]))
    assert model.seconds_for(fleet) == model.seconds_for(series) < 60_000 * model.answer_seconds * 2
