"""The store, on SQLite and on a real PostgreSQL server."""

import itertools
import sqlite3
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import replace
from datetime import timedelta

import pytest
from msgspec.structs import replace as replace_fields

from sensorserve.errors import SensorserveError
from sensorserve.feedback.observation import ConflictError, Controls, Selection, Source
from sensorserve.feedback.storage.journal import JournalStore
from sensorserve.feedback.storage.location import StoreError
from sensorserve.feedback.storage.observations import ObservationStore
from sensorserve.feedback.storage.predictions import PredictionStore
from tests.support.observations import FIRST, RECORD, TIME


@pytest.fixture
def stores(url):
    """Four connections to one empty database."""
    with ExitStack() as stack:
        yield [stack.enter_context(closing(ObservationStore(url))) for _ in range(4)]


def test_a_round_trip_paging_and_withdrawal(stores):
    store, other, *_ = stores
    assert store.add("m", FIRST, 2) is None
    assert other.add("m", replace(FIRST, asset="x"), 2) == FIRST
    assert other.changes(0) == (1, [("m", "unit-2")])
    for i in range(5):
        store.add(
            "m", replace(FIRST, id=str(i), time=TIME - timedelta(i // 2), measured={"z": i}), 2
        )
    assert other.latest("m", "unit-2", ["y"], 1) == {"y": [FIRST]}
    assert other.latest("another", "unit-2", ["y"], 1) == {"y": []}
    start = other.page(Selection("m"), None, 3, oldest_first=True)
    rest = other.page(Selection("m", "unit-2"), start[-1][0], 9, oldest_first=True)
    assert [each.id for _, each in start + rest] == ["4", "2", "3", FIRST.id, "0", "1"]
    period = Selection("m", start=TIME - timedelta(1), end=TIME)
    assert [each.id for _, each in other.page(period, None, 9, oldest_first=False)] == ["3", "2"]
    newest = other.latest("m", "unit-2", ["y", "z"], 2)
    assert {k: [each.id for each in v] for k, v in newest.items()} == {
        "y": [FIRST.id],
        "z": ["1", "0"],
    }

    store.add("m", replace(FIRST, id="b", asset="b"), 2)
    with pytest.raises(ConflictError, match="limit of 2 assets"):
        store.add("m", replace(FIRST, id="c", asset="c"), 2)
    revision = other.changes(0)[0]
    assert (store.withdraw("m", "b").asset, store.withdraw("m", "b")) == ("b", None)
    assert other.changes(revision) == (revision + 1, [("m", "b")])
    assert store.add("m", replace(FIRST, id="c", asset="c"), 2) is None


def test_writers_that_start_together_store_each_id_once(stores):
    def write(store):
        return [i for i in range(15) if store.add("m", replace(FIRST, id=str(i)), 1) is None]

    with ThreadPoolExecutor(4) as pool:
        assert sorted(itertools.chain(*pool.map(write, stores))) == [*range(15)]
    assert stores[0].changes(0)[0] == 15


def test_the_switch_to_wal_waits_for_a_lock_on_a_new_file(tmp_path):
    path = tmp_path / "labs.db"
    with (
        closing(sqlite3.connect(path, check_same_thread=False)) as other,
        closing(ObservationStore(f"sqlite:///{path}")) as store,
    ):
        other.execute("BEGIN IMMEDIATE")
        (release := threading.Timer(0.3, other.rollback)).start()
        try:
            with store.connect() as connection:
                assert connection.exec_driver_sql("PRAGMA journal_mode").scalar() == "wal"
        finally:
            release.join()


def test_controls_withdrawals_and_the_prediction_log(stores):
    store, other, *_ = stores
    store.add("m", FIRST, 1)
    store.control("m", "unit-2", lambda old, revision: Controls({"y": 1}, TIME, revision), 1)
    store.add("m", replace(FIRST, id="later"), 1)
    assert other.controls("m", "unit-2") == Controls({"y": 1}, TIME, 2)
    assert other.latest("m", "unit-2", ["y"], 9, until=2) == {"y": [FIRST]}
    store.withdraw("m", FIRST.id, "why")
    ((_, kept),) = other.page(Selection("m", withdrawn=True), None, 9, oldest_first=True)
    assert (kept, kept.withdrawn.reason) == (FIRST, "why")

    records, ours = (
        PredictionStore(other),
        [replace_fields(RECORD, time=TIME + timedelta(minutes=i)) for i in (0, 1, 5)],
    )
    assert [PredictionStore(store).add("m", ours, 1, days=1) for _ in "12"] == [3, 0]
    whole = Selection("m", "unit-2", end=TIME + timedelta(minutes=9))
    assert records.page(whole, None, 9) == ours[::-1]
    assert records.latest(Selection("m")) == records.thinned(whole, None, 3600, 9) == ours[2:]
    assert records.during("m", "unit-2", TIME + timedelta(seconds=70), 90) == ours[1::-1]
    with pytest.raises(ConflictError, match="limit of 1 recorded assets"):
        records.add("m", [another := replace_fields(RECORD, asset="b")], 1, days=1)
    records.add("another model", [RECORD], 1, days=1e-9)  # The others expire.
    assert records.add("m", [another], 1, days=1) == 1
    assert records.page(Selection("m"), None, 9) == [RECORD, another]  # One matches a lab value.


def test_a_late_record_leaves_no_hole_but_a_missing_one_does(stores):
    log, times = PredictionStore(stores[0]), [TIME + timedelta(seconds=s) for s in (0, 90, 181)]
    log.add("m", [replace_fields(RECORD, time=time) for time in times], 1, days=1)
    whole = Selection("m", "unit-2", TIME, times[-1] + timedelta(seconds=10))
    assert [s.totals["uncertain"] / 1e6 for s in log.stretches(whole)] == [90 + 60, 10]


def test_a_restored_value_is_whole_and_leaves_a_trail(stores):
    store, other, *_ = stores
    source, measured = Source(60, 0, "b froze"), {"y": 1.5, "state": "calm"}
    store.add("m", replace(FIRST, history='{"a":[1]}', source=source, measured=measured), 1)
    ((_, stored),) = before = store.page(Selection("m"), None, 9, oldest_first=True)
    withdrawal = store.withdraw("m", FIRST.id, "why").withdrawn
    store.add("m", replace(FIRST, id="other", asset="other"), 1)
    with pytest.raises(ConflictError, match="limit of 1 assets"):
        store.restore("m", FIRST.id, None, 1)
    store.withdraw("m", "other")
    assert store.restore("m", FIRST.id, TIME, 1) is None
    assert store.restore("m", FIRST.id, withdrawal.time, 1) == stored
    ((_, restored),) = after = other.page(Selection("m"), None, 9, oldest_first=True)
    assert (after, restored.received) == (before, stored.received)
    assert other.changes(4) == (5, [("m", "unit-2")])
    (trail,) = JournalStore(other).changes("m", "unit-2")
    assert (trail.id, trail.measured, trail.withdrawal) == (FIRST.id, measured, withdrawal)


def test_an_unknown_kind_of_database_is_refused():
    with pytest.raises(SensorserveError, match="must be a path"):
        ObservationStore("mysql://root@127.0.0.1/labs")


def test_a_file_that_vanishes_before_it_is_opened_is_not_made_anew(tmp_path):
    store = ObservationStore(f"sqlite:///{tmp_path}/labs.db", existed=True)
    with pytest.raises(StoreError, match="was deleted"):
        store.add("m", FIRST, 2)
    assert not list(tmp_path.iterdir())
