"""The file's mistakes, the forms of a reading, and the limits on what waits."""

import asyncio
import math
import time
from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from sensorserve.client import UnavailableError
from sensorserve.stream import outbox
from sensorserve.stream.assembler import Assembler
from sensorserve.stream.mqtt import parse_reading
from sensorserve.stream.plant import PlantError, check_model, read_plant
from sensorserve.stream.run import Stream
from sensorserve.stream.tags import Reading, Tags
from tests.support.models import small_model
from tests.support.needs import ROOT
from tests.support.observations import RECORD

FILE = """url = "http://127.0.0.1:8000"
model = "m"
every = "10s"
[mqtt]
url = "mqtt://127.0.0.1"
[assets.u]
inputs = { a = "u/a", b = "u/b" }
outputs = { y = "u/y" }
measured = { y = "u/lab" }
running_when = "a > 5"
steady = ["b"]
"""
MISTAKES = {
    "not TOML": ('"m"', "m", "line 2"),
    "a misspelt key": ("every", "evry", "nearest is 'every'"),
    "a bare number": ('"10s"', "10", "not a length of time"),
    "no period": ('every = "10s"', "", "give `every`"),
    "a key under a table": ("[mqtt]", '[mqtt]\nevery = "1s"', "above the first table"),
    "a password": ("[mqtt]", '[mqtt]\npassword = "x"', "from the environment"),
    "a password in the url": ("mqtt://", "mqtt://me:secret@", "from the environment"),
    "another scheme": ("mqtt://", "tcp://", "must be like mqtt://"),
    "both protocols": ("[mqtt]", '[opcua]\nurl = "opc.tcp://x"\n[mqtt]', "either an"),
    "a misspelt input": ("{ a =", '{ A = "u/c", a =', "nearest is 'a'"),
    "a missing input": (', b = "u/b" }', ' }\ntags = { b = "u/b" }', "lacks 'b'"),
    "one topic for two inputs": ("u/b", "u/a", "for both a and b"),
    "an unknown output": ("outputs = { y", "outputs = { Y", "nearest is 'y'"),
    "an output over a sensor": ("u/y", "u/b", r"and so is \[assets.u\] inputs.b"),
    "an output as a lab value": ("u/y", "u/lab", "and so is"),
    "a wildcard": ("u/a", "+/a", "one topic"),
    "an unknown tag in the condition": ("a > 5", "c > 5", "running_when has 'c'"),
    "half a condition": ("a > 5", "a >", "running_when: The condition 'a >' has the end"),
    "text in the condition": ("a > 5", "a == 'on'", "takes text for a number"),
    "a topic that is a number": ('"u/a"', "5", "Expected `str`"),
    "no certificate file": ("[mqtt]", '[mqtt]\nca = "ca.pem"', "there is no file"),
}


def plant(folder, text=FILE):
    (folder / "plant.toml").write_text(text, "utf-8")
    found = read_plant(folder / "plant.toml")
    Stream(found)
    check_model(found, small_model().card)
    return found


@pytest.mark.parametrize(("old", "new", "words"), MISTAKES.values(), ids=MISTAKES)
def test_a_mistake_is_named(tmp_path, old, new, words):
    with pytest.raises(PlantError, match=words) as caught:
        plant(tmp_path, FILE.replace(old, new, 1))
    assert "secret@" not in str(caught.value)


def test_a_file_from_notepad_and_the_manuals_are_read(tmp_path):
    assert plant(tmp_path, "\ufeff" + FILE.replace("\n", "\r\n")) == plant(tmp_path)
    manual = (ROOT / "docs/streaming.md").read_text().split("```toml\n")[1].partition("```")[0]
    (tmp_path / "manual.toml").write_text(manual)
    for path in (tmp_path / "manual.toml", ROOT / "examples/plant.toml"):
        assert len(next(iter(read_plant(path).assets.values())).inputs) >= 5


@pytest.mark.parametrize(
    ("payload", "value", "when"),
    [
        (b" +1.5\r\n", 1.5, None),
        (b"true", 1, None),
        (b"NaN", math.nan, None),
        (b'{"value": 2, "time": "2026-01-01T01:00:00+01:00", "quality": "Good"}', 2, 1767225600),
        (b'{"value": 2, "time": 1767225600000, "quality": 192, "unit": "bar"}', 2, 1767225600),
        (b'{"value": 2, "quality": 0}', math.nan, None),
        (b'{"value": 2, "quality": false}', math.nan, None),
        (b'{"value": 2, "quality": "uncertain"}', math.nan, None),
        (b'{"value": null}', math.nan, None),
    ],
)
def test_the_forms_of_a_reading(payload, value, when):
    assert parse_reading(payload, retained=False)[:2] == pytest.approx((value, when), nan_ok=True)


@pytest.mark.parametrize(
    "payload",
    [
        b"",
        b"1,5",
        b"on",
        b"[1]",
        b'{"v": 1}',
        b'{"value": 1, "Timestamp": 5}',
        b'{"value": 1, "status": 0}',
        b"1" * 5000,
    ],
    ids=["empty", "comma", "word", "list", "no value", "timestamp", "status", "long"],
)
def test_any_other_is_refused(payload):
    with pytest.raises(ValueError, match=r"convert|`value`|`time`|`quality`|limit"):
        parse_reading(payload, retained=False)


def test_only_a_reading_of_known_and_recent_age_is_fresh(tmp_path):
    tags, now = Tags(plant(tmp_path), None), time.time()
    for topic in ("u/a", "u/b"):
        tags.take(topic, Reading(1, None, is_replayed=True))
    assert (math.isnan(tags.value("u/a", now - 60)), tags.value("u/b", now + 9e9)) == (True, 1)
    tags.take("u/a", Reading(2, now - 10))
    assert (tags.value("u/a", now - 60), math.isnan(tags.value("u/a", now - 5))) == (2, True)
    tags.take("u/b", Reading(2, now))
    tags.take("u/b", Reading(3, now - 30))  # Its clock was set back.
    assert tags.value("u/b", now) == 3
    tags.take("u/a", Reading(4, now + 3600))
    assert math.isnan(tags.value("u/a", now - 60))
    tags.take("u/a", Reading(5, now + 60))
    since = time.time() + 1e-6
    time.sleep(0.01)
    tags.take("u/a", Reading(5, now + 60))
    assert math.isnan(tags.value("u/a", since))


def test_a_held_result_is_one_lab_value(tmp_path):
    tags = Tags(plant(tmp_path), (labs := []).append)
    for value, is_replayed in [
        (1, True),
        (1, False),
        (2, False),
        (2, False),
        (0, True),
        (2, False),
    ]:
        tags.take("u/lab", Reading(value, None, is_replayed))
    for when in (1000, 1300, 1700, 9000):
        tags.take("u/lab", Reading(3, when, is_event=True))
    assert [(each.value, each.may_be_held) for each in labs] == [(2, True), (3, False), (3, False)]


def test_a_dead_tag_neither_stops_a_unit_nor_keeps_it_stopped(tmp_path):
    tags, states = Tags(own := plant(tmp_path), None), []
    assembler = Assembler(own, tags)
    assembler.sentinels = [-999]
    for value in (math.nan, 9, -999, 1, math.nan):
        tags.take("u/a", Reading(value, None))
        states.append(assembler.rows(0)["u"].running)
    assert states == [None, True, True, False, None]


def test_a_version_in_other_units_is_refused(tmp_path):
    def version(number, unit):
        card = small_model().card
        card = replace(card, outputs=[replace(card.outputs[0], unit=unit)])
        return SimpleNamespace(version=number, card=card)

    with pytest.raises(PlantError, match=r"Version 2 does not fit.*y in ppm, not mg/m³"):
        Stream(plant(tmp_path))._check_change(version(1, "mg/m³"), version(2, "ppm"))


def test_the_outbox_keeps_the_newest_records_through_an_outage(monkeypatch):
    async def record(part):
        if is_down:
            raise UnavailableError("down")
        sent.extend(part)

    monkeypatch.setattr(outbox, "MAX_BYTES", 10_000)
    box, sent = outbox.Outbox(SimpleNamespace(record=record)), []
    for is_down in [True] * 100 + [False]:  # noqa: B007
        box.add_records([RECORD] * 5)
        asyncio.run(box.flush())
    assert 10_000 - len(sent[0]) < sum(map(len, sent)) <= 10_000
