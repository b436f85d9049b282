"""When a worker's journal writes and when it must not. The store is real, and the replay is not."""

import asyncio
from contextlib import closing
from types import SimpleNamespace

import pytest
import sqlalchemy as sql

from sensorserve.feedback.correction.drift import Alarm
from sensorserve.feedback.observation import NO_CONTROLS
from sensorserve.feedback.storage.journal import JournalStore
from sensorserve.feedback.storage.observations import ObservationStore
from sensorserve.serving.lab.journal import Journal
from sensorserve.settings import Settings


class Version:
    name, version = "m", "1"


class Worker:
    """Stands in for the lab service. Its `states` are `replayed` once it has polled."""

    def __init__(self, store, alarmed):
        self.model, self.problem, self.failures, self.is_replayed = Version(), None, {}, True
        self.store, self.states = lambda: store, states_with_alarms(alarmed)
        self.replayed = self.states
        versions = SimpleNamespace(described=self.model, live=self.model, loaded={}, cards={})
        catalog = SimpleNamespace(versions={"m": versions}, live={"m": self.model})
        self.journal = Journal(self, lambda: catalog, Settings())

    def has_replayed(self, _):
        return self.is_replayed

    def assets(self, _):
        return self.states

    async def replayed_revision(self, _):
        self.states = self.replayed
        return self.store().revision()

    def catch_up(self):
        asyncio.run(self.journal.catch_up())
        return JournalStore(self.store()).alarmed_assets("m")


def states_with_alarms(assets):
    empty = {"drift": {}, "refusals": {}, "oldest": {}, "controls": NO_CONTROLS}
    state = SimpleNamespace(alarms_at=lambda _: [Alarm("bias", "y", "It drifts.")], **empty)
    return dict.fromkeys(assets, state)


@pytest.fixture
def store(tmp_path):
    with closing(ObservationStore(f"sqlite:///{tmp_path}/labs.db")) as store:
        assert Worker(store, "ab").catch_up() == {"a", "b"}
        yield store


@pytest.mark.parametrize("cause", ["not replayed", "no database", "a failed replay", "behind"])
def test_a_worker_that_lacks_the_state_clears_no_alarm(store, cause):
    worker = Worker(store, "b")
    worker.is_replayed = cause != "not replayed"
    worker.problem = "It is locked." if cause == "no database" else None
    worker.failures = {(worker.model, "a"): "It failed."} if cause == "a failed replay" else {}
    worker.replayed = states_with_alarms("ab" if cause == "behind" else "b")
    assert worker.catch_up() == {"a", "b"}


def test_a_restart_clears_what_has_ended_and_then_leaves_the_database_alone(store):
    worker, statements = Worker(store, "b"), []
    assert worker.catch_up() == {"b"}
    assert len(JournalStore(store).alarms("m", "b")) == 1
    sql.event.listen(store._engine, "before_cursor_execute", lambda *a: statements.append(a[2]))
    asyncio.run(worker.journal.catch_up())
    assert statements == []
