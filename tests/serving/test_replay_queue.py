"""Replays run in turns, and end in the state that one unbroken replay gives."""

from contextlib import closing
from dataclasses import replace
from datetime import timedelta

import pytest

from sensorserve.feedback.correction import predictions
from sensorserve.feedback.correction.replay import replay
from sensorserve.feedback.observation import Observation
from sensorserve.feedback.storage.observations import ObservationStore
from sensorserve.inference.loading.prepare import compile_and_check
from sensorserve.serving.lab import replay_queue
from sensorserve.serving.lab.replay_queue import ReplayQueue
from tests.support.models import small_model
from tests.support.observations import TIME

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
