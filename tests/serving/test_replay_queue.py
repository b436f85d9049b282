"""Replays run in turns, and end in the state that one unbroken replay gives."""

from contextlib import closing
from dataclasses import replace
from datetime import timedelta

import pytest

from sensorserve.feedback.correction import predictions
from sensorserve.feedback.correction.replay import replay
from sensorserve.feedback.observation import Observation, pack_history
from sensorserve.feedback.storage.observations import ObservationStore
from sensorserve.inference.loading.prepare import compile_and_check
from sensorserve.serving.lab import replay_queue
from sensorserve.serving.lab.replay_queue import ReplayQueue
from tests.support.models import small_model
from tests.support.observations import TIME
from tests.support.recipe import INPUTS, averaging, reactor

pytestmark = pytest.mark.usefixtures("device")


def test_versions_take_turns_and_a_change_in_mid_replay_is_not_lost(tmp_path, monkeypatch):
    heavy = compile_and_check("heavy", 1, small_model())
    light, queue, batches = replace(heavy, name="light"), ReplayQueue(), []

    def add(name, i):
        features, measured = {"a": 10 + i % 3, "b": 9.0}, {"y": 103.0 + i % 2}
        store.add(
            name, Observation(str(i), "u", TIME + timedelta(hours=i), features, measured, {}), 9
        )

    def counted(predictor, samples, real=predictions.predict_samples):
        batches.append(len(samples))
        return real(predictor, samples)

    monkeypatch.setattr(replay_queue, "_TURN_SECONDS", 0)  # One sample fills a turn.
    monkeypatch.setattr(predictions, "predict_samples", counted)
    with closing(ObservationStore(f"sqlite:///{tmp_path / 'lab.db'}")) as store:
        store.prepare()
        for i in range(20):
            add("heavy", i)
        add("light", 0)
        for _ in range(4):
            queue.catch_up(store, [heavy, light])
        assert queue.progress.unfinished == {heavy}
        assert queue.states[light]["u"].correct
        add("heavy", 20)
        while queue.progress.assets_left:
            queue.catch_up(store, [heavy, light])
        assert batches == [1] * 22
        unbroken = replay(heavy.predictor, store.latest("heavy", "u", ("y",), 500))
    found = queue.states[heavy]["u"]
    assert (found.drift, found.residuals) == (unbroken.drift, unbroken.residuals)
    assert len(found.residuals["y"]) == 21


@pytest.fixture
def store(tmp_path, monkeypatch):
    """It has six samples of one asset, each with a history, and one sample fills a turn."""
    monkeypatch.setattr(replay_queue, "_TURN_SECONDS", 0)
    with closing(ObservationStore(f"sqlite:///{tmp_path / 'lab.db'}")) as store:
        store.prepare()
        history = pack_history(INPUTS, [[118.0 + i / 9, 4 + i / 9, 1.0] for i in range(5)])
        for i in range(6):
            features, when = {"Feed": 120.0 + i, "Temp": 5.0, "hour": 1.0}, TIME + timedelta(i)
            store.add(
                "m", Observation(str(i), "u", when, features, {"Purity": 0.1}, {}, history), 9
            )
        yield store


@pytest.fixture(scope="module")
def averaged():
    return compile_and_check("m", 1, averaging(reactor(), 360, 60, lab_delay=0))


def test_a_sample_that_is_withdrawn_and_restored_in_mid_replay_keeps_its_history(store, averaged):
    queue, unbroken = ReplayQueue(), ReplayQueue()
    queue.catch_up(store, [averaged])
    store.withdraw("m", "1")
    queue.catch_up(store, [averaged])
    store.restore("m", "1", None, 9)
    for each in queue, unbroken:
        each.catch_up(store, [averaged])
        while each.progress.assets_left:
            each.catch_up(store, [averaged])
    found, wanted = (each.states[averaged]["u"] for each in (queue, unbroken))
    assert (found.residuals, found.set_aside) == (wanted.residuals, wanted.set_aside)
    assert len(found.residuals["Purity"]) == 6


def test_a_version_is_unfinished_until_it_has_what_changed_during_its_replay(store, averaged):
    queue = ReplayQueue()
    queue.catch_up(store, [averaged])
    store.withdraw("m", "0")
    while queue.progress.unfinished:
        queue.catch_up(store, [averaged])
    assert len(queue.states[averaged]["u"].residuals["Purity"]) == 5
