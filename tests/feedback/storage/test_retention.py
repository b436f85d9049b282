"""What outlives the prediction log's retention, and what the log's statements cost."""

import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import replace
from datetime import UTC, datetime, timedelta

import pytest
import sqlalchemy as sql
from msgspec.structs import replace as replace_fields

from sensorserve.evaluation.served import report_served
from sensorserve.feedback.journal import Findings, Refusal, VersionFacts
from sensorserve.feedback.observation import Selection, Source
from sensorserve.feedback.storage import tables
from sensorserve.feedback.storage.journal import JournalStore
from sensorserve.feedback.storage.observations import ObservationStore
from sensorserve.feedback.storage.predictions import PredictionStore
from tests.support.observations import FIRST, RECORD

START = datetime(2025, 1, 1, tzinfo=UTC)


@pytest.fixture
def store(url):
    with closing(ObservationStore(url)) as store:
        yield store


def minute(number):
    return START + timedelta(minutes=number)


def records(minutes, **fields):
    return [replace_fields(RECORD, time=minute(i), predictions={"y": i}, **fields) for i in minutes]


def add(store, new, *, expire=False):
    return PredictionStore(store).add("m", new, 9, days=-1 if expire else 90)


def observe(store, time, **fields):
    sample = replace(FIRST, id=str(time), time=minute(time), measured={"y": 0}, **fields)
    store.add("m", sample, 9)


def report(store, start=None, end=100):
    selection = Selection("m", "unit-2", start and minute(start), minute(end))
    return report_served(store, selection, UTC).assets["unit-2"]


def test_only_the_records_that_match_a_lab_value_are_kept(store):
    observe(store, 1.5)  # Before its record arrives.
    add(store, records(range(30)) + records(range(30), asset="other"))
    observe(store, 5)
    observe(store, 20.5, source=Source(600, 0, None, gave_readings=False))
    observe(store, 25)
    store.withdraw("m", "25")
    add(store, records([30]), expire=True)
    store.restore("m", "25", None, 9)
    observe(store, 6.5)  # Its record has gone, and the one before must not stand in.
    y = report(store).outputs["y"]
    assert ([pair.predicted for pair in y.pairs], y.lab_values) == ([1, 5, 10, 25], 5)
    assert y.unscored[0].reason == "Its record had expired when it arrived."
    kept = PredictionStore(store).page(Selection("m"), None, 99)
    assert [record.predictions["y"] for record in kept] == [25, 20, 15, 10, 5, 1]  # By each delay.


def test_the_lab_delay_is_that_of_the_version_which_published(store):
    facts = {"1": VersionFacts(600, 300, {}), "2": VersionFacts(0, 0, {})}
    JournalStore(store).add_versions("m", facts)
    observe(store, 15)  # Both arrived late, while the other version was live.
    observe(store, 45, source=Source(600, 300, None))
    add(store, records(range(30)) + records(range(30, 60), version="2"), expire=True)
    found = report(store)
    assert [pair.predicted for pair in found.outputs["y"].pairs] == [5, 45]
    periods = [(v.version, v.start, v.end, v.lab_delay) for v in found.versions]
    assert periods == [("1", START, minute(30), 600), ("2", minute(30), minute(60), 0)]


def test_a_later_version_changes_no_verdict_of_an_earlier_period(store):
    journal, far, other = JournalStore(store), Refusal(True, "far"), Refusal(False, "other")
    journal.add_versions("m", {"1": VersionFacts(0, 0, {}), "2": VersionFacts(600, 0, {})})
    observe(store, 1)
    observe(store, 12, source=Source(600, 0, None))  # Neither version predicted its sample.
    add(store, records(range(10)) + records(range(10, 20), version="2"))
    journal.update("m", "unit-2", Findings("1", {}, {"y": {"1": far}}), 9)
    journal.update("m", "unit-2", Findings("2", {}, {"y": {"1": other}}), 9)
    first, both = report(store, end=10).outputs["y"], report(store).outputs["y"]
    assert ([v.version for v in first.refused], first.set_aside) == (["1"], [])
    assert [v.version for v in both.refused + both.set_aside] == ["1", "2"]
    assert both.unscored[0].reason.endswith("had another lab delay.")


def test_expiry_changes_no_time_in_any_quality(store):
    stopped = {"quality": "bad", "running": False}
    new = records(range(40), quality="good") + records(range(40, 43)) + records([43], **stopped)
    new += records([44, 45], reason="No connection.") + records(range(60, 80), quality="good")
    observe(store, 41)
    add(store, new)
    periods = (None, 100), (10.5, 70.25), (45, 50)
    before = [report(store, *period).seconds for period in periods]
    assert [*before[0].values()] == [3600, 180, 120, 60, 2040]
    for _ in range(2):  # A record that is sent again after it has expired counts once.
        add(store, new, expire=True)
        assert [report(store, *period).seconds for period in periods] == before
    add(store, records(range(80, 90), quality="good"))
    assert [(part.reason, part.start, part.end) for part in report(store, -5).missing] == [
        ("before_first_record", minute(-5), START),
        ("expired", START, minute(46)),
        ("no_records", minute(46), minute(60)),
        ("expired", minute(60), minute(80)),
        ("no_records", minute(90), minute(100)),
    ]


def test_records_that_expire_one_by_one_leave_one_row(store):
    for i in range(21):
        add(store, records([i]), expire=True)
    with store.connect() as connection:
        assert len(connection.execute(tables.stretches.select()).all()) == 1
    assert report(store, end=21).seconds["uncertain"] == 21 * 60


def test_writers_that_expire_at_once_count_each_record_once(store):
    add(store, records(range(2500)))
    with ThreadPoolExecutor(3) as pool:
        assert (
            sum(pool.map(lambda i: add(store, records([i]), expire=True), range(2500, 2506))) == 6
        )
    assert report(store, end=2506).seconds["uncertain"] == 2506 * 60


@contextmanager
def counted_work(store):
    """Yields a list that gets SQLite's steps, or the rows that PostgreSQL's queries visit."""
    work, counting = [], set()

    def count(connection, cursor, statement, parameters, context, many):
        if connection.dialect.name == "sqlite":
            cursor.connection.set_progress_handler(lambda: work.append(1), 1)
            counting.add(cursor.connection)
        elif statement.startswith("SELECT") and "sensorserve_predictions" in statement:
            plan = cursor.connection.execute(f"EXPLAIN ANALYZE {statement}", parameters).fetchall()
            work.extend(map(int, re.findall(r"(?:Filter: |actual \S+ rows=)(\d+)", str(plan))))

    sql.event.listen(store._engine, "before_cursor_execute", count)
    yield work
    sql.event.remove(store._engine, "before_cursor_execute", count)
    for connection in counting:
        connection.set_progress_handler(None, 1)


def analyze(store):
    with store.connect() as connection:
        if connection.dialect.name == "postgresql":  # It does so by itself, after a minute.
            connection.exec_driver_sql("ANALYZE")


def test_an_end_adds_nothing_to_the_cost_of_a_listing(store):
    add(store, records(range(2000)))
    analyze(store)
    log, costs, listings = PredictionStore(store), [], []
    for end in (None, minute(2000)):
        selection = Selection("m", "unit-2", end=end)
        with counted_work(store) as work:
            thinned = log.thinned(selection, None, 6000, 99)
            position = round(minute(5).timestamp() * 1e6), "unit-2"
            listings.append((len(thinned), len(log.page(selection, position, 9))))
        costs.append(sum(work))
    assert (listings, 0 < costs[1] <= costs[0] < 2000) == ([(21, 5)] * 2, True)
    last = log.thinned(Selection("m", "unit-2", end=minute(150)), None, 6000, 1)
    assert last == records([149])


def test_kept_records_add_nothing_to_the_cost_of_a_write(store):
    costs = []
    for first in (0, 2000):
        add(store, records(range(first, first + 1000 + first // 2)))
        with store.connect() as connection:
            connection.execute(tables.predictions.update().values(stored=tables.KEPT))
        analyze(store)
        with counted_work(store) as work:
            add(store, records([9000 + first]), expire=True)
        costs.append(sum(work))
    assert 0 < costs[1] <= costs[0] + 10 < 1000


def test_no_statement_needs_a_sqlite_after_3_34(tmp_path):
    statements, newer = (
        [],
        r"RETURNING|DROP COLUMN|MATERIALIZED|STRICT|(RIGHT|FULL) .*JOIN|->|json_",
    )
    with closing(ObservationStore(f"sqlite:///{tmp_path}/old.db")) as store:
        engine = store._engine
        sql.event.listen(engine, "before_cursor_execute", lambda *a: statements.append(a[2]))
        with engine.connect():  # What SQLAlchemy finds out by itself from an older version.
            engine.dialect.insert_returning = engine.dialect.update_returning = False
        observe(store, 1)
        assert [add(store, records([0, 1]), expire=expire) for expire in (False, True)] == [2, 0]
        findings = Findings("1", {("bias", "y"): "why"}, {"y": {"1": Refusal(True, "why")}})
        JournalStore(store).update("m", "unit-2", findings, 9)
        assert report(store).outputs["y"].refused
    assert [statement for statement in statements if re.search(newer, statement)] == []
