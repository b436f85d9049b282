"""The store, on SQLite and on a real PostgreSQL server."""

import itertools
import shutil
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import replace
from datetime import UTC, datetime, timedelta

import pytest

from sensorserve.errors import SensorserveError
from sensorserve.feedback.observation import ConflictError, Observation, Selection, StoreError
from sensorserve.feedback.store import Store
from tests.support.needs import ROOT
from tests.support.postgres import Postgres

TIME = datetime(2025, 3, 4, 5, 6, 7, 890123, tzinfo=UTC)
FIRST = Observation(
    "lab'; --/é", "unit-2", TIME, {"a": 0.1, "b": None}, {"y": 61.2, "z": -1e-9}, {"a": "°C"}
)


@pytest.fixture(params=["sqlite", "postgresql"])
def stores(request, tmp_path):
    """Four connections to one empty database."""
    with ExitStack() as stack:
        url = f"sqlite:///{tmp_path}/labs.db"
        url = stack.enter_context(Postgres()).url if request.param == "postgresql" else url
        yield [stack.enter_context(closing(Store(url))) for _ in range(4)]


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


def test_schema_1_opens_whole_and_a_newer_one_is_refused(tmp_path):
    """The fixture is frozen."""
    path = shutil.copy(ROOT / "tests/fixtures/labs-schema-1.db", tmp_path)
    with closing(Store(f"sqlite:///{path}")) as store:
        assert store.latest("turbine", "unit-2", ["y"], 9)["y"] == [FIRST]
        assert store.add("turbine", replace(FIRST, id="next"), 1) is None
        with closing(sqlite3.connect(path)) as database, database:
            database.execute("UPDATE sensorserve_state SET schema_version = 99")
        with pytest.raises(StoreError, match=r"version 99.*Upgrade"):
            store.withdraw("turbine", FIRST.id)
        assert len(store.latest("turbine", "unit-2", ["y"], 9)["y"]) == 2


def test_an_unknown_kind_of_database_is_refused():
    with pytest.raises(SensorserveError, match="must be a path"):
        Store("mysql://root@127.0.0.1/labs")
