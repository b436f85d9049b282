"""What waits in the spool reaches a real service."""

import asyncio
import time
from contextlib import closing
from datetime import UTC, datetime

import msgspec
import numpy as np
import pytest
from msgspec.structs import replace

from sensorserve.feedback.prediction_record import Record
from sensorserve.registry.folder import add_version
from sensorserve.stream.outbox import Outbox
from sensorserve.stream.plant import Asset, Plant, PlantError
from sensorserve.stream.service_client import ServiceClient
from sensorserve.stream.spool import backlog
from sensorserve.stream.spool.backlog import Backlog
from sensorserve.stream.spool.file import Spool, SpoolError
from sensorserve.stream.tags.lab_tags import LabTags
from sensorserve.stream.tags.reading import Reading
from tests.support.plant import free_port
from tests.support.server import eventually
from tests.support.unit import INPUTS, USUAL, record, simulate, trained


@pytest.fixture
def start(tmp_path):
    """Starts an outbox on the test's spool, in place of the last one."""
    started = []

    def start(url, *assets, model="unit", path=str(tmp_path / "spool")):
        while started:
            started.pop().close()
        tables = {name: Asset({}, measured={"y": name}) for name in assets}
        started.append(Started(Plant(url=url, model=model, assets=tables), Spool(path)))
        return started[0]

    yield start
    started.pop().close()


class Started:
    def __init__(self, plant, spool):
        self._service, self.spool, self._runner = ServiceClient(plant), spool, asyncio.Runner()
        self.outbox, self.run = Outbox(self._service, spool), self._runner.run
        self._tags = LabTags(plant, spool, self.outbox.add_lab_value)

    def hear(self, asset, value, when):
        self._tags.update(asset, Reading(value, when, has_sample_time=when is not None))

    def flush(self):
        """Returns how many records and lab values still wait."""
        self.run(self.outbox.flush())
        return Backlog(self.spool).counts()

    def close(self):
        with self._runner, closing(self.spool):
            self.run(self._service.close())


def served(asset, when, **changes):
    return msgspec.convert(record(asset, datetime.fromtimestamp(when, UTC)) | changes, Record)


def stored(server, asset):
    return server.get("/models/unit/observations", params={"asset": asset}).json()["observations"]


def test_values_sampled_while_the_service_was_down_are_applied_after_a_restart(server, start):
    stream, now = start(f"http://127.0.0.1:{free_port()}", "down"), time.time() // 1
    for when in (now - 900, now - 700):
        unanswered = served("down", when, version=None, quality="bad", predictions={})
        stream.outbox.add_records([unanswered])
        stream.hear("down", 70.1, when + 1)
    assert stream.flush() == (2, 2)
    assert start(server.url, "down").flush() == (0, 0)
    usual = dict(zip(INPUTS, USUAL, strict=True))
    found = [
        (lab["measured"], lab["features"], lab["not_applied"]) for lab in stored(server, "down")
    ]
    assert found == [({"y": 70.1}, usual, {})] * 2


def test_a_value_with_no_record_is_stored_once_and_not_applied(server, start, caplog):
    when = time.time() - 3600
    for path in (None, None):  # The second spool does not know that it was sent.
        stream = start(server.url, "gap", path=path)
        stream.hear("gap", 70.2, when)
        assert stream.flush() == (0, 0)
    (lab,) = stored(server, "gap")
    assert (lab["features"], [*lab["not_applied"]]) == (dict.fromkeys(INPUTS), ["y"])
    (line,) = caplog.messages
    assert "is stored, but not applied. No prediction is recorded at its time" in line


def test_a_value_waits_for_the_record_of_its_time(server, start):
    stream, now = start(server.url, "early"), time.time()
    stream.outbox.add_records([served("early", now - 59)])
    stream.hear("early", 70.3, now + 2)
    assert stream.flush() == (0, 1)
    stream.outbox.add_records([served("early", now + 1, features=dict.fromkeys(INPUTS, 51))])
    assert stream.flush() == (0, 0)
    assert stored(server, "early")[0]["features"]["load"] == 51


def test_a_refused_value_is_logged_in_full_and_holds_up_no_other(server, start, caplog):
    stream = start(server.url, "mixed")
    for value, when in (-999, 1e9), (70.4, 4e9), (70.5, 1e9 + 1):
        stream.hear("mixed", value, when)
    assert stream.flush() == (0, 0)
    assert [lab["measured"] for lab in stored(server, "mixed")] == [{"y": 70.5}]
    assert "y = -999.0 of mixed at 2001-09-09T01:46:40+00:00 is not stored" in caplog.text
    assert "y = 70.4 of mixed at 2096-10-02T07:06:40+00:00 is not stored. It came" in caplog.text


def test_a_new_spool_does_not_store_a_held_value_again(server, start):
    for _ in ("before the upgrade", "after it"):
        stream = start(server.url, "kept", path=None)
        stream.outbox.add_records([served("kept", time.time())])
        stream.hear("kept", 70.6, None)
        assert stream.flush() == (0, 0)
    assert len(stored(server, "kept")) == 1


def test_a_refused_record_or_asset_takes_no_other_with_it(server, start, caplog):
    assets, now = [f"unit-{i}" for i in range(9)], time.time()
    add_version(server.folder / "models", "crowded", trained())
    eventually(lambda: server.get("/models/crowded").is_success)
    others = [record(str(i), datetime.fromtimestamp(now - 600, UTC)) for i in range(1000 - 8)]
    server.post("/models/crowded/predictions", json={"records": others}).raise_for_status()
    stream = start(server.url, *assets, model="crowded", path=None)
    with pytest.raises(PlantError, match=r"no room to record unit-8\. .*SENSORSERVE_MAX_ASSETS"):
        stream.run(stream.outbox.check())
    stream = start(server.url, *assets, model="crowded")
    stream.run(stream.outbox.check())
    for when in (now - 60, now):
        records = [served(asset, when) for asset in assets]
        stream.outbox.add_records([replace(records[2], time=datetime(1800, 1, 1, tzinfo=UTC))])
        stream.outbox.add_records(records)
        assert stream.flush() == (0, 0)
    found = server.get("/models/crowded/predictions?limit=17").json()["records"]
    assert sorted(each["asset"] for each in found) == sorted([*assets[:8] * 2, "991"])
    assert [line.split(". ")[0] for line in caplog.messages] == [
        "The service has no room to record unit-8",
        "Records of unit-2 are refused",
        "Records of unit-8 are refused",
    ]
    stream = start(server.url, "new", *assets[:8], model="crowded", path=None)
    with pytest.raises(PlantError, match=r"no room to record new\. "):
        stream.run(stream.outbox.check())


def test_a_lab_values_record_outlasts_a_full_spool(server, start, monkeypatch, caplog):
    monkeypatch.setattr(backlog, "MAX_BYTES", 400_000)
    stream, first = start(server.url, "full"), time.time() // 1 - 60 * 2001
    stream.run(stream.outbox.check())
    stream.hear("full", 70.7, first + 6001)
    for minute, row in enumerate((simulate(2000)[0] / 10 + 0.9 * np.array(USUAL)).tolist()):
        features = dict(zip(INPUTS, row, strict=True))
        stream.outbox.add_records([served("full", first + 60 * minute, features=features)])
    assert stream.flush() == (0, 0)
    assert caplog.messages == ["The spool is at its limit, so its oldest records are dropped."]
    assert stored(server, "full")[0]["not_applied"] == {}


def test_a_full_disk_ends_the_stream_with_the_cause(server, start, caplog):
    stream = start(server.url, "disk")
    with stream.spool.transaction() as db:
        db.execute("PRAGMA max_page_count = 1")  # SQLite then fails as it does on a full disk.
    with pytest.raises(SpoolError):  # noqa: PT012
        for value in range(1000):
            stream.hear("disk", value, 1e9 + value)
    assert f"y = {value} of disk at 2001-09-09T01:" in caplog.text
    stream.outbox.add_records([served("disk", 1e9)] * 100)
    with pytest.raises(SpoolError, match=r"its disk is full\. Free some space"):
        stream.run(stream.outbox.run())
