"""The spool's file: its format, its owner, its limit and its failures."""

import os
import shutil
import sqlite3
from contextlib import closing
from datetime import timedelta
from pathlib import Path
from types import SimpleNamespace

import msgspec
import pytest
from msgspec.structs import replace

from sensorserve.feedback.prediction_record import Record
from sensorserve.stream.spool import backlog
from sensorserve.stream.spool.backlog import Backlog, LabValue
from sensorserve.stream.spool.file import Spool, SpoolError
from sensorserve.stream.spool.setup import check_spool, open_spool, spool_path
from sensorserve.stream.tags.lab_tags import LabTags
from sensorserve.stream.tags.reading import Reading
from tests.support.commands import command
from tests.support.needs import ROOT
from tests.support.observations import RECORD, TIME

FIXTURE = ROOT / "tests/fixtures/spool-format-1.db"
LAB = LabValue("u", "y", 54.1, TIME.timestamp(), TIME.timestamp() + 3600, may_be_repeat=True)


@pytest.fixture
def path(small_plant):
    return Path(small_plant.spool)


def test_format_1_opens_whole(small_plant, path):
    shutil.copy(FIXTURE, path)
    with closing(open_spool(path, small_plant)) as spool:
        (record,), labs = Backlog(spool).oldest_records(10**6), [*Backlog(spool).lab_values()]
        assert (msgspec.json.decode(record.json, type=Record), labs) == (RECORD, [LAB])
        tags = LabTags(small_plant, spool, labs.append)
        for value in (54.1, 55):
            tags.update("u/lab", Reading(value, LAB.time, True, True))
        assert [lab.value for lab in labs] == [54.1, 55]


def run_sql(path, script):
    with closing(sqlite3.connect(path)) as db:
        db.executescript(script)


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda path: run_sql(path, "PRAGMA user_version = 2"), "has format 2.*Upgrade"),
        (lambda path: run_sql(path, "PRAGMA application_id = 0"), "a database, but not a spool"),
        (lambda path: path.write_text("url = 'x'\n" * 99), "damaged.*Move it"),
        (lambda path: os.truncate(path, 5000), "damaged.*Move it"),
    ],
    ids=["newer", "another database", "text", "cut short"],
)
def test_a_file_that_cannot_be_read_is_refused_and_left_alone(small_plant, path, spoil, words):
    path.write_bytes(FIXTURE.read_bytes())
    spoil(path)
    before = path.read_bytes()
    for use in (check_spool, open_spool):
        with pytest.raises(SpoolError, match=words):
            use(path, small_plant)
    assert path.read_bytes() == before


def test_two_streams_cannot_share_a_spool_but_a_check_may_run(small_plant, path):
    open_spool(path, small_plant).close()
    with closing(open_spool(path, small_plant)):
        with pytest.raises(SpoolError, match="in use by another stream"):
            open_spool(path, small_plant)
        check_spool(path, small_plant)


@pytest.mark.parametrize("change", [{"model": "other"}, {"url": "http://127.0.0.1:8001"}], ids=str)
def test_what_waits_goes_to_no_other_model_or_service_unless_adopted(small_plant, path, change):
    other = replace(small_plant, **change)
    open_spool(path, other).close()
    with closing(open_spool(path, small_plant)) as spool:  # It is empty, so anyone may have it.
        Backlog(spool).add_lab_value(LAB)
    for use in (check_spool, open_spool):
        with pytest.raises(SpoolError, match=r"for m at http://127.0.0.1:8000, not .*adopt-spool"):
            use(path, other)
    open_spool(path, replace(small_plant, url="http://me:hunter2@127.0.0.1:8000/")).close()
    assert b"hunter2" not in path.read_bytes()
    open_spool(path, other, adopt=True).close()
    with closing(open_spool(path, other)) as spool:
        assert [*Backlog(spool).lab_values()] == [LAB]


def test_the_default_spool_leaves_a_read_only_folder(small_plant, path, tmp_path, monkeypatch):
    plant_file, chosen = tmp_path / "plant.toml", replace(small_plant, spool=f"{tmp_path}/chosen")
    assert spool_path(plant_file, small_plant) == path
    (state := tmp_path / "state").mkdir()
    monkeypatch.setenv("XDG_STATE_HOME", str(state))
    with monkeypatch.context() as patch:  # Permissions would not stop root.
        patch.setattr(os, "access", lambda place, _: place != tmp_path)
        moved = spool_path(plant_file, small_plant)
        check_spool(moved, small_plant)
        assert [*state.iterdir()] == []
        open_spool(moved, small_plant).close()
        with pytest.raises(SpoolError, match=r"read-only for this user.*set `spool`"):
            open_spool(spool_path(plant_file, chosen), chosen)
    assert (moved.parent, spool_path(plant_file, small_plant)) == (state / "sensorserve", moved)


def test_check_says_that_the_spool_could_not_be_written(small_plant, tmp_path):
    plant_file = tmp_path / "plant.toml"
    plant_file.write_text(f'spool = "plant.toml/a.spool"\n{plant_file.read_text()}')
    with pytest.raises(SpoolError, match=r"cannot be written: .*plant.toml is not a folder"):
        command(f"stream {plant_file} --check")


def fill(queue, seconds):
    """Adds a record a second for the assets u and v, and returns how many were dropped."""
    times = (TIME + timedelta(seconds=second) for second in seconds)
    ticks = ([replace(RECORD, asset=asset, time=time) for asset in "uv"] for time in times)
    return sum(queue.add_records(records, (60, 70)) for records in ticks)


def test_past_the_limit_the_oldest_records_go_but_none_that_a_lab_value_needs(path, monkeypatch):
    monkeypatch.setattr(backlog, "MAX_BYTES", 500_000)
    with closing(Spool(str(path))) as spool:
        (queue := Backlog(spool)).add_lab_value(lab := LAB._replace(time=LAB.time + 100.5))
        dropped = fill(queue, range(2000))
        kept = [msgspec.json.decode(r.json, type=Record) for r in queue.oldest_records(10**9)]
        assert ([*queue.lab_values()], dropped + len(kept)) == ([lab], 4000)
    kept = [(record.asset, (record.time - TIME).total_seconds()) for record in kept]
    assert kept[:10] == [("u", second) for second in range(31, 41)]
    assert kept[10:] == [(a, second) for second in range(int(kept[10][1]), 2000) for a in "uv"]
    assert 300_000 < path.stat().st_size <= 500_000


def test_the_spool_leaves_room_on_a_small_disk(path, monkeypatch):
    def disk_usage(_):
        return SimpleNamespace(free=64 * 2**20 + 500_000 - path.stat().st_size)

    monkeypatch.setattr(backlog, "_TINY_BYTES", 0)
    monkeypatch.setattr(shutil, "disk_usage", disk_usage)
    with closing(Spool(str(path))) as spool:
        assert fill(Backlog(spool), range(1500)) > 0
    assert 300_000 < path.stat().st_size <= 500_000
