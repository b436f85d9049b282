"""Released databases open whole, on SQLite and PostgreSQL, whoever else is starting or dying."""

import fcntl
import json
import shutil
import signal
import sqlite3
import subprocess
import tempfile
from contextlib import ExitStack, closing
from dataclasses import replace
from datetime import UTC, timedelta
from pathlib import Path

import pytest
import sqlalchemy as sql
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from msgspec.structs import replace as replace_fields

from sensorserve.evaluation.served import report_served
from sensorserve.feedback.observation import Controls, Selection, Source
from sensorserve.feedback.storage import tables
from sensorserve.feedback.storage.database import make_engine
from sensorserve.feedback.storage.location import StoreError
from sensorserve.feedback.storage.observations import ObservationStore
from sensorserve.feedback.storage.predictions import PredictionStore
from tests.support import forked
from tests.support.needs import ROOT
from tests.support.observations import FIRST, RECORD, TIME
from tests.support.server import eventually

FIXTURES = ROOT / "tests/fixtures"  # They are frozen.
# It migrates, or with "stall" stops between dropping the old index and making the new one.
STARTER = """
import fcntl, sys, time
from alembic import op
from sensorserve.feedback.storage.observations import ObservationStore
if "stall" in sys.argv:
    op.create_index = lambda *_: (print("stalled", flush=True), time.sleep(600))
print("imported", flush=True)
fcntl.flock(open("gate"), fcntl.LOCK_SH)
ObservationStore(sys.argv[1]).prepare()
"""


@pytest.fixture
def restore(url):
    """Returns a function that gives the URL of a database with a fixture's contents, or none."""

    def fill(version):
        if version and url.startswith("sqlite"):
            shutil.copy(FIXTURES / f"labs-schema-{version}.db", url.removeprefix("sqlite:///"))
        elif version:
            with connected(url) as connection:
                script = (FIXTURES / f"labs-schema-{version}.sql").read_text()
                connection.connection.execute(script)
        return url

    return fill


def connected(url):
    return sql.create_engine(make_engine(url).url, poolclass=sql.NullPool).begin()


def assert_current(url, observations):
    with closing(ObservationStore(url)) as store:
        assert store.latest("turbine", "unit-2", ["y"], 9)["y"] == observations
        assert (
            store.add("turbine", later := replace(FIRST, id="next", history='{"a":[1]}'), 1) is None
        )
        assert store.withdraw("turbine", "next") == later
    with connected(url) as connection:
        options = {"version_table": "sensorserve_migrations"}
        context = MigrationContext.configure(connection, opts=options)
        assert compare_metadata(context, tables.metadata) == []
        assert context.get_current_revision() == str(tables.SCHEMA_VERSION)


@pytest.fixture
def start_together(tmp_path):
    """Returns a function that starts some migrations at one moment, and returns their processes."""

    def start(url, count, *flags):
        folder, command = Path(tempfile.mkdtemp(dir=tmp_path)), forked.script(STARTER)
        (log := folder / "log").touch()
        with (folder / "gate").open("w") as gate:
            fcntl.flock(gate, fcntl.LOCK_EX)
            processes = []
            for _ in range(count):
                processes.append(forked.start((*command, url, *flags), None, folder, log, log))
                stack.callback(processes[-1].wait)
                stack.callback(processes[-1].kill)
            eventually(lambda: log.read_text().count("imported") == count)
        logs.append(log)
        if "stall" in flags:
            eventually(lambda: "stalled" in log.read_text())
        return processes

    logs = []
    with ExitStack() as stack:
        yield start
    print(*(log.read_text() for log in logs))


@pytest.mark.parametrize("version", range(1, tables.SCHEMA_VERSION + 1), ids="schema {}".format)
def test_every_released_schema_opens_whole(restore, version):
    assert_current(restore(version), [FIRST])


def test_schema_4_keeps_its_record_controls_and_withdrawals(restore):
    with closing(ObservationStore(restore(4))) as store:
        assert PredictionStore(store).page(Selection("turbine"), None, 9) == [RECORD]
        assert store.controls("turbine", "unit-2") == Controls({"y": 5}, TIME, 4, TIME, 3600, 60)
        ((_, kept),) = store.page(Selection("turbine", withdrawn=True), None, 9, oldest_first=True)
        assert kept == replace(FIRST, id="gone", source=Source(60, 600, "b was flagged missing"))
        assert kept.withdrawn.reason == "wrong bottle"


def test_the_sensor_faults_of_schema_4_become_a_list(restore):
    doubt = "a, 1 was flagged inconsistent, b was flagged missing, é was flagged frozen"
    old = json.dumps({"lag": 60, "average": 600, "doubt": doubt, "gave_readings": True})
    with connected(url := restore(4)) as connection:
        connection.execute(tables.observations.update().values(source=old))
        text = sql.func.replace(tables.withdrawals.c.observation, "missing", "spike")
        connection.execute(tables.withdrawals.update().values(observation=text))
    with closing(ObservationStore(url)) as store:
        (kept,) = store.latest("turbine", "unit-2", ["y"], 9)["y"]
        faults = ("a, 1", "inconsistent"), ("é", "frozen")
        assert kept.source == Source(60, 600, "b was flagged missing", faults=faults)
        gone = store.restore("turbine", "gone", None, 9)
        assert gone == replace(
            FIRST, id="gone", source=Source(60, 600, None, faults=(("b", "spike"),))
        )


def test_records_outlive_retention_for_the_lab_values_of_schema_4(restore):
    """Its withdrawn value has a lab delay of a minute, and its other value has none."""
    records = [replace_fields(RECORD, time=TIME + timedelta(minutes=i)) for i in (1, 0, -1, -2)]
    with closing(ObservationStore(restore(4))) as store:
        (log := PredictionStore(store)).add("turbine", records, 9, days=-1)
        assert log.page(Selection("turbine"), None, 9) == records[1:3]
        assert store.restore("turbine", "gone", None, 9).source.lag == 60


def test_schema_5_keeps_its_journal_and_what_outlived_retention(restore):
    with closing(ObservationStore(restore(5))) as store:
        report = report_served(store, Selection("turbine"), UTC).assets["unit-2"]
    y = report.outputs["y"]
    assert (y.unit, y.pairs[0].predicted, y.refused[0].reason) == ("ppm", 60.5, "It is far off.")
    assert (report.seconds["uncertain"], report.missing[0].reason) == (120, "expired")
    assert [change.kind for change in report.changes][:2] == ["withdrawn", "restored"]


def test_a_released_database_holds_labels_and_whole_numbers(restore):
    features, measured = {"kind": "3", "starts": 2**53 - 1}, {"state": "\0é", "y": 2**53 - 1}
    typed = replace(FIRST, id="typed", asset="typed", features=features, measured=measured)
    with closing(ObservationStore(restore(4))) as store:
        store.add("turbine", typed, 9)
        assert store.latest("turbine", "typed", [*measured], 9) == {"state": [typed], "y": [typed]}
        assert store.withdraw("turbine", "typed") == typed


def test_a_report_does_not_migrate_under_an_older_service(restore):
    with (
        closing(ObservationStore(restore(3), migrates=False)) as store,
        pytest.raises(StoreError, match="No service of this release"),
    ):
        store.prepare()


def test_a_report_reads_schema_4_and_leaves_it_to_its_service(restore):
    with closing(ObservationStore(url := restore(4), migrates=False)) as store:
        served = report_served(store, Selection("turbine"), UTC)
    report = served.assets["unit-2"]
    assert (report.outputs["y"].pairs[0].predicted, report.seconds["uncertain"]) == (60.5, 60)
    assert (served.journal_start, report.withdrawn[0].id) == (None, "gone")
    with connected(url) as connection:
        assert connection.execute(tables.state.select()).one().schema_version == 4
        assert not sql.inspect(connection).has_table(tables.alarms.name)


@pytest.mark.parametrize("version", [0, 1], ids=["empty", "schema 1"])
def test_processes_may_start_at_once(restore, start_together, version):
    url = restore(version)
    assert [process.wait() for process in start_together(url, 4)] == [0] * 4
    assert_current(url, [FIRST] * version)


def test_a_killed_migration_leaves_schema_1_and_one_that_waited_finishes(restore, start_together):
    url = restore(1)
    (stalled,) = start_together(url, 1, "stall")
    (waiting,) = start_together(url, 1)
    with pytest.raises(subprocess.TimeoutExpired):
        waiting.wait(tables.WAIT_SECONDS + 1)  # It outwaits the limit on ordinary waits.
    with connected(url) as connection:
        assert connection.execute(tables.state.select()).one().schema_version == 1
    stalled.send_signal(signal.SIGKILL)
    assert waiting.wait() == 0
    assert_current(url, [FIRST])


def test_a_newer_schema_is_refused_and_left_alone(tmp_path):
    path = shutil.copy(FIXTURES / f"labs-schema-{tables.SCHEMA_VERSION}.db", tmp_path)
    with closing(sqlite3.connect(path)) as database, database:
        database.execute("UPDATE sensorserve_state SET schema_version = 99")
    with closing(ObservationStore(f"sqlite:///{path}")) as store:
        with pytest.raises(StoreError, match=r"version 99.*Upgrade"):
            store.withdraw("turbine", FIRST.id)
        assert store.latest("turbine", "unit-2", ["y"], 9)["y"] == [FIRST]
