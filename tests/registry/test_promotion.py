"""The release record, and what a loader makes of it."""

import random
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from msgspec.structs import replace

import sensorserve
from sensorserve.errors import NotFoundError, SensorserveError
from sensorserve.inference.backends.device import using_threads
from sensorserve.inference.loading import prepare
from sensorserve.model.format.file import Model
from sensorserve.registry.catalog import Catalog
from sensorserve.registry.folder import add_version
from sensorserve.registry.open import open_model, open_to_measure
from sensorserve.registry.promotion import promote, publish, roll_back, set_shadow
from sensorserve.registry.release_record import RECORD, read_release
from sensorserve.serving import startup
from sensorserve.settings import Settings
from tests.support.models import small_model
from tests.support.needs import ROOT
from tests.support.server import Server, run

pytestmark = pytest.mark.usefixtures("device", "each_regressor_traced_once")


class Follower:
    """Follows a folder as a worker does."""

    def __init__(self, folder):
        deployed = startup.deploy(Settings(models=folder, device="cpu"))
        self.watcher, self.catalog = deployed.watcher, deployed.catalog

    def look(self, *wanted, name="kiln"):
        self.watcher.refresh(self.catalog.pinned, wanted)
        self.catalog = Catalog(
            self.watcher.models, None, self.watcher.problems, self.catalog.pinned
        )
        return self.catalog.find(name).version

    @property
    def problems(self):
        return " ".join(self.catalog.problems)


def add(folder, count=1, stage=False, **shape):
    return [publish(folder, "kiln", small_model(**shape), stage=stage)[0] for _ in range(count)]


def test_the_frozen_record_opens_whole(tmp_path):
    add(tmp_path, 4)
    shutil.copy(ROOT / "tests/fixtures/release-format-1.json", tmp_path / "kiln" / RECORD)
    kiln = Follower(tmp_path).catalog.versions["kiln"]
    assert (kiln.live.version, kiln.shadow.version, len(kiln.release.log)) == ("3", "4", 6)
    after = roll_back(tmp_path, "kiln")
    assert (after.live, after.shadow, after.log[:6]) == (1, 4, kiln.release.log)


def test_any_run_of_commands_serves_what_a_simple_stack_would(tmp_path):
    choose, stack, count, recorded = random.Random(3), [1], 1, False
    add(tmp_path)
    follower = Follower(tmp_path)
    for _ in range(25):
        action = choose.choice(["add", "add", "promote", "rollback", "rollback", "stage"])
        if action in ("add", "stage"):
            add(tmp_path, stage=action == "stage")
            count, recorded = count + 1, recorded or action == "stage"
            stack += [count] * (not recorded)
        elif action == "promote":
            promote(tmp_path, "kiln", version := choose.randint(1, count), force=False)
            stack, recorded = stack + [version] * (version != stack[-1]), True
        elif len(stack) > 1:
            roll_back(tmp_path, "kiln")
            stack, recorded = stack[:-1], True
        else:
            with pytest.raises(SensorserveError, match="no earlier live version"):
                roll_back(tmp_path, "kiln")
        assert (follower.look(), follower.problems) == (str(stack[-1]), "")
    assert stack[-1] != count
    assert open_model(tmp_path, "kiln", None).version == str(stack[-1])
    assert sensorserve.load("kiln", tmp_path).version == str(stack[-1])


def test_a_number_is_never_used_twice(tmp_path):
    for path in add(tmp_path, 2):
        path.unlink()
    with ThreadPoolExecutor(4) as pool:
        paths = pool.map(add_version, [tmp_path] * 8, ["kiln"] * 8, [small_model()] * 8)
    assert sorted(int(path.stem) for path in paths) == [*range(3, 11)]
    copied = shutil.copy(tmp_path / "kiln/3.safetensors", tmp_path / "kiln/20.safetensors")
    promote(tmp_path, "kiln", 20, force=False)
    copied.unlink()
    assert add(tmp_path)[0].stem == "21"


def test_promote_refuses_a_version_that_fails_its_check(tmp_path, monkeypatch):
    add(tmp_path, 2)[1].write_bytes(b"half a copy")
    add(tmp_path, stage=True)
    before = (tmp_path / "kiln" / RECORD).read_bytes()
    assert read_release(tmp_path, "kiln").live == 1
    right = prepare.CpuRunner.__call__
    monkeypatch.setattr(prepare.CpuRunner, "__call__", lambda self, x: right(self, x) + 1)
    for version, words in (2, "not a whole"), (3, "differs from float64"), (4, "no version 4"):
        with pytest.raises(SensorserveError, match=words):
            promote(tmp_path, "kiln", version, force=True)
    assert (tmp_path / "kiln" / RECORD).read_bytes() == before


def test_a_rollback_checks_on_one_thread(tmp_path, monkeypatch):
    add(tmp_path, 2)
    threads, verify = [], prepare.verify
    monkeypatch.setattr(
        prepare, "verify", lambda *args: threads.append(torch.get_num_threads()) or verify(*args)
    )
    with using_threads(2):
        assert roll_back(tmp_path, "kiln").live == 1
        assert (set(threads), torch.get_num_threads()) == ({1}, 2)


def in_unit(unit):
    model = small_model()
    return Model(
        model.network, replace(model.card, outputs=[replace(model.card.outputs[0], unit=unit)])
    )


@pytest.mark.parametrize(
    ("second", "words", "can_shadow"),
    [
        (small_model(inputs="ba"), "its inputs are b, a, not a, b", True),
        (small_model(inputs="abc"), "its inputs are a, b, c", False),
        (small_model(outputs="z"), "its outputs are z", False),
        (in_unit("ppm"), "its y is in ppm, not mg/m³", False),
    ],
    ids=["order", "input", "output", "unit"],
)
def test_other_columns_need_force_and_then_nothing_older_stands_in(
    tmp_path, second, words, can_shadow
):
    add_version(tmp_path, "kiln", in_unit("mg/m³"))
    path, follower = publish(tmp_path, "kiln", second, stage=True)[0], Follower(tmp_path)
    if can_shadow:
        assert set_shadow(tmp_path, "kiln", 2).shadow == 2
    else:
        with pytest.raises(SensorserveError, match="cannot shadow"):
            set_shadow(tmp_path, "kiln", 2)
    with pytest.raises(SensorserveError, match=f"{words}.*--force"):
        promote(tmp_path, "kiln", 2, force=False)
    assert promote(tmp_path, "kiln", 2, force=True).shadow is None
    assert follower.look() == "2"
    path.unlink()
    with pytest.raises(NotFoundError, match="no live version"):
        follower.look()
    assert roll_back(tmp_path, "kiln").live == 1
    assert follower.look() == "1"


def test_a_unit_cannot_change_by_way_of_a_version_without_one(tmp_path):
    add_version(tmp_path, "kiln", in_unit("°C"))
    follower = Follower(tmp_path)
    for unit in None, "°F":
        add_version(tmp_path, "kiln", in_unit(unit))
        assert follower.look() == Follower(tmp_path).look() == "2"
    with pytest.raises(SensorserveError, match="its y is in °F, not °C"):
        promote(tmp_path, "kiln", 3, force=False)
    promote(tmp_path, "kiln", 3, force=True)
    assert follower.look() == "3"
    (tmp_path / "kiln" / RECORD).unlink()
    assert follower.look() == "3"
    assert "after a restart version 2 would" in follower.problems


def test_promote_needs_force_for_a_lost_sentinel(tmp_path):
    model = small_model()
    add_version(tmp_path, "kiln", Model(model.network, replace(model.card, missing_values=[-999])))
    add(tmp_path, stage=True)
    with pytest.raises(SensorserveError, match=r"takes -999 for a real value.*--force"):
        promote(tmp_path, "kiln", 2, force=False)
    assert promote(tmp_path, "kiln", 2, force=True).fallbacks == [2, 1]


def failed(**shape):
    model = small_model(**shape)
    return Model(model.network, replace(model.card, failed_checks=["It is poor."]))


def test_a_failed_version_is_passed_over_and_the_next_sound_one_goes_live(tmp_path):
    add(tmp_path)
    follower = Follower(tmp_path)
    assert publish(tmp_path, "kiln", failed(), stage=False)[1]
    assert follower.look() == Follower(tmp_path).look() == "1"
    assert (sensorserve.load("kiln", tmp_path).version, follower.problems) == ("1", "")
    assert follower.catalog.find("kiln", "2").version == "2"
    add(tmp_path)
    assert follower.look() == "3"
    assert roll_back(tmp_path, "kiln").live == 1
    promote(tmp_path, "kiln", 2, force=False)
    assert follower.look() == "2"


@pytest.mark.full
def test_the_service_says_why_a_version_failed(tmp_path):
    add(tmp_path / "models")
    publish(tmp_path / "models", "kiln", failed(), stage=False)
    with Server(tmp_path) as server:
        info = server.get("/models/kiln").json()
    assert (info["version"], info["failed"]) == ("1", {"2": ["It is poor."]})


def test_a_failed_first_version_serves_only_by_number_and_binds_no_later_one(tmp_path):
    publish(tmp_path, "kiln", failed(inputs="xyz"), stage=False)
    follower = Follower(tmp_path)
    for attempt in (follower.look, lambda: sensorserve.load("kiln", tmp_path)):
        with pytest.raises(SensorserveError, match=r"no live version.*It is poor.*promote kiln 1"):
            attempt()
    assert open_to_measure(tmp_path, "kiln", None).version == "1"
    add(tmp_path)
    assert follower.look() == open_to_measure(tmp_path, "kiln", None).version == "2"


def test_a_missing_promoted_version_gives_way_to_the_last_and_never_to_a_candidate(tmp_path):
    paths = add(tmp_path, 2) + add(tmp_path, stage=True)
    paths[1].unlink()
    follower = Follower(tmp_path)
    assert follower.look() == "1"
    assert "version 2 is promoted, but is missing or unusable, so version 1" in follower.problems


@pytest.mark.parametrize(
    "content", [b"", b'{"promoted": [', b'{"format": 2, "promoted": []}', b"\xff"]
)
def test_a_damaged_record_changes_nothing(tmp_path, content):
    add(tmp_path), add(tmp_path, stage=True)
    follower = Follower(tmp_path)
    (tmp_path / "kiln" / RECORD).write_bytes(content)
    assert (follower.look(), follower.look()) == ("1", "1")
    assert "is not a release record" in follower.problems
    for attempt in (Follower, add, lambda folder: promote(folder, "kiln", 2, force=True)):
        with pytest.raises(SensorserveError, match="is not a release record"):
            attempt(tmp_path)
    assert (tmp_path / "kiln" / RECORD).read_bytes() == content


def test_a_lost_folder_keeps_its_record(tmp_path):
    add(folder := tmp_path / "models"), add(folder, stage=True)
    follower = Follower(folder)
    folder.rename(tmp_path / "away")
    assert (follower.look(), follower.look()) == ("1", "1")
    (tmp_path / "away").rename(folder)
    assert (follower.look(), follower.problems) == ("1", "")


def test_staging_a_first_version_puts_nothing_in_service(tmp_path):
    add(tmp_path, stage=True)
    follower = Follower(tmp_path)
    assert follower.catalog.find("kiln", "1").version == "1"
    for attempt in (follower.look, lambda: sensorserve.load("kiln", tmp_path)):
        with pytest.raises(SensorserveError, match="no live version"):
            attempt()
    promote(tmp_path, "kiln", 1, force=False)
    assert follower.look() == "1"


@pytest.mark.parametrize("others", [0, 1], ids=["alone", "beside others"])
@pytest.mark.parametrize("stage", [True, False], ids=["staged", "failed"])
def test_the_shipped_model_stays_in_service_until_a_candidate_is_promoted(tmp_path, others, stage):
    follower = Follower(tmp_path)
    add(tmp_path, others)
    model = small_model() if stage else failed()
    assert publish(tmp_path, "turbine", model, stage=stage)[0].stem == "2"

    def served_outputs():
        follower.look(name="turbine")
        return [
            follower.catalog.find().predictor.outputs,
            Follower(tmp_path).catalog.find().predictor.outputs,
            sensorserve.load("turbine", tmp_path).outputs,
            open_to_measure(tmp_path, "turbine", None).predictor.outputs,
        ]

    assert served_outputs() == [["CO", "NOX"]] * 4
    promote(tmp_path, "turbine", 2, force=True)
    assert served_outputs() == [["y"]] * 4


def test_old_versions_are_loaded_only_while_they_are_wanted(tmp_path, caplog):
    add(tmp_path, 30)
    with caplog.at_level("INFO", "sensorserve"):
        follower = Follower(tmp_path)
    assert caplog.text.count("matches float64") == 1
    assert len(follower.catalog.versions["kiln"].cards) == 30
    follower.look(("kiln", "7"))
    assert [model.version for model in follower.catalog] == ["7", "30"]
    add(tmp_path, 2)
    follower.look(), follower.look()
    assert [model.version for model in follower.catalog] == ["32"]


KILLED = """
import os, sys
from pathlib import Path
from sensorserve.registry import promotion
from tests.support.models import small_model
from sensorserve.registry.release_record import read_release
import shutil, torch
torch.set_num_threads(1)
base = Path(sys.argv[1])
promotion.open_model(base / "models", "kiln", 1)
commands = {
    "promote": lambda f: promotion.promote(f, "kiln", 1, force=False),
    "rollback": lambda f: promotion.roll_back(f, "kiln"),
    "stage": lambda f: promotion.publish(f, "kiln", small_model(), stage=True),
}
for name, command in commands.items():
    for step in range(1000):
        folder = shutil.copytree(base / "models", base / f"{name}-{step}")
        if not (child := os.fork()):
            left = [step]
            def die(event, arguments):
                if event in ("open", "os.rename", "os.link", "os.remove"):
                    writes = event != "open" or arguments[2] & (os.O_WRONLY | os.O_RDWR)
                    if writes and str(folder) in str(arguments[0]) and left[0] == 0:
                        os.kill(os.getpid(), 9)
                    left[0] -= bool(writes and str(folder) in str(arguments[0]))
            sys.addaudithook(die)
            command(folder)
            os._exit(0)
        if (status := os.waitpid(child, 0)[1]) != 9:
            assert status == 0
            break
"""


@pytest.mark.full
def test_a_command_that_is_killed_at_any_write_leaves_the_old_record_or_the_new(tmp_path):
    for _ in range(2):
        sensorserve.save(torch.nn.Linear(2, 1), torch.randn(8, 2), "kiln", tmp_path / "models")
    run(sys.executable, "-c", KILLED, tmp_path, cwd=ROOT)
    for name, last in ("promote", "1"), ("rollback", "1"), ("stage", "2"):
        folders = sorted(tmp_path.glob(f"{name}-*"), key=lambda f: int(f.name.split("-")[1]))
        served = [sensorserve.load("kiln", folder).version for folder in folders]
        assert len(served) > 3
        assert served == ["2"] * served.count("2") + ["1"] * served.count("1")
        assert (served[:3], served[-1]) == (["2"] * 3, last)
        assert promote(folders[2], "kiln", 1, force=False).live == 1  # No lock is left behind.
