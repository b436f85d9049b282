"""The forms of a reading over MQTT."""

import json
import math
import re
import time
from datetime import datetime
from zoneinfo import ZoneInfo

import pytest

from sensorserve.model.card import Column
from sensorserve.stream.json_paths import Document, JsonPaths
from sensorserve.stream.mqtt.payloads import Topic, parse_reading
from sensorserve.stream.plant import read_plant
from tests.support.needs import ROOT


@pytest.mark.parametrize(
    ("payload", "value", "when"),
    [
        (b" +1.5\r\n", 1.5, None),
        (b"true", 1, None),
        (b"OFF", 0, None),
        (b'{"value": 2, "timestamp": "1767225600000"}', 2, 1767225600),
        (b"NaN", math.nan, None),
        (b'{"value": 2, "time": "2026-01-01T01:00:00+01:00", "quality": "Good"}', 2, 1767225600),
        (b'{"value": 2, "time": 1767225600000, "quality": 192, "unit": "bar"}', 2, 1767225600),
        (b'{"value": 2, "quality": 0}', math.nan, None),
        (b'{"value": 2, "quality": false}', math.nan, None),
        (b'{"value": 2, "quality": "uncertain"}', math.nan, None),
        (b'{"value": null}', math.nan, None),
        (b'{"value": "2.5"}', 2.5, None),
        *((payload, math.nan, None) for payload in (b"", b"1,5", b"open", b"[1]", b"1e999")),
    ],
)
def test_the_forms_of_a_reading(payload, value, when):
    assert parse_reading(payload, retained=False)[:2] == pytest.approx((value, when), nan_ok=True)


@pytest.mark.parametrize(
    "payload",
    [
        b"\xff",
        b'{"value": [1]}',
        b'{"v": 1}',
        b'{"value": 1, "Timestamp": 5}',
        b'{"value": 1, "status": 0}',
        b"1" * 5000,
    ],
    ids=["not text", "list", "no value", "timestamp", "status", "long"],
)
def test_any_other_is_refused(payload):
    with pytest.raises(ValueError, match=r"neither text|a list|`value`|`time`|`quality`|limit"):
        parse_reading(payload, retained=False)


@pytest.mark.parametrize(
    ("payload", "label"),
    [
        (b"007", "007"),
        (b"7.0", "7"),
        (b"1", "1"),
        (b'{"value": 7}', "7"),
        (b'{"value": true}', "true"),
        (b'{"value": "007", "quality": "bad"}', None),
        (b"null", None),
        (b"x" * 300, None),
    ],
    ids=["text first", "then its number", "no index", "number", "truth", "bad", "null", "long"],
)
def test_a_category_is_read_as_text(payload, label):
    column = Column(name="a", mean=0, scale=1, type="category", labels=["007", "7", "true"])
    value = parse_reading(payload, retained=False).as_value_of(column)
    assert value == label if label else math.isnan(value)


def read(message, value, time=None, quality=None, zone=None, is_lab=False):
    """Returns (value, time) for each reading of one tag, or else why it is bad."""
    topic = Topic(zone and ZoneInfo(zone), has_lab_values=is_lab)
    topic.add("tag", JsonPaths(value, time, quality))
    payload = message if isinstance(message, bytes) else json.dumps(message).encode()
    return [
        r if isinstance(r, str) else (None if math.isnan(r.value) else r.value, r.time)
        for _, r in topic.read(payload, is_replayed=False)
    ]


def kepware(*rows):
    values = [{"id": id, "v": v, "q": q, "t": (T + after) * 1000} for id, v, q, after in rows]
    return {"timestamp": (T + 9) * 1000, "values": values}


T, O2 = 1767225600, "values[?id=='O2']"
ONE = kepware(("Load", 80, True, 0), ("O2", 3, True, 1))
TWO = kepware(("O2", 3, True, 1), ("Load", 80, True, 0), ("O2", 4, True, 2))
PATHS = {
    "Kepware": (ONE, [f"{O2}.v", f"{O2}.t", f"{O2}.q"], [(3, T + 1)]),
    "its t and q need no paths": (kepware(("O2", 0, False, 1)), [f"{O2}.v"], [(None, T + 1)]),
    "the message's time": (ONE, [f"{O2}.v | [0]", "timestamp"], [(3, T + 9)]),
    "an unchanged tag": (kepware(("Load", 80, True, 0)), [f"{O2}.v", "timestamp"], []),
    "several readings": (TWO, [f"{O2}.v"], [(3, T + 1), (4, T + 2)]),
    "several, despite [0]": (TWO, [f"{O2}.v | [0]"], [(3, T + 1), (4, T + 2)]),
    "several, with the key last": (TWO, [f"{O2} | [0].v"], [(3, T + 1), (4, T + 2)]),
    "a null is the last": (
        kepware(("O2", 3, True, 1), ("O2", None, True, 2)),
        [f"{O2}.v | [-1]"],
        [(None, T + 2)],
    ),
    "a list at the top": (
        [{"tag": "a", "value": 1, "timestamp": T}],
        ["[?tag=='a'].value"],
        [(1, T)],
    ),
    "a null": ({"a": {"b": None}}, ["a.b"], [(None, None)]),
    "NaN": (b'{"a": NaN}', ["a"], [(None, None)]),
    "a zero": ({"a": 0}, ["a"], [(0, None)]),
    "another key": ({"a": None}, ["b"], []),
    "a null quality": ({"a": 1, "ok": None}, ["a", None, "ok"], [(None, None)]),
    "a test for null": ({"a": 1, "error": None}, ["a", None, "error == `null`"], [(1, None)]),
    "a null is false": ([{"a": 1, "on": None}, {"a": 2, "on": True}], ["[?on].a"], [(2, None)]),
    "a comparison": ({"mode": "idle"}, ["mode == 'run'"], [(0, None)]),
    "a comparison of nothing": ({"a": 1}, ["mode == 'run'"], []),
    "a comparison of null": ({"mode": None}, ["mode == 'run'"], [(None, None)]),
    "a sum of nothing": (ONE, ["sum(values[?id=='CO'].v)"], []),
}


@pytest.mark.parametrize(("message", "paths", "readings"), PATHS.values(), ids=PATHS)
def test_paths_find_a_tags_readings(message, paths, readings):
    assert read(message, *paths) == readings


BAD = {
    "no time": (ONE, [f"{O2}.v", "ts"], "`time` path finds nothing"),
    "no quality": (ONE, [f"{O2}.v", None, f"{O2}.ok"], "`quality` path finds nothing"),
    "a null time": ({"a": 1, "t": None}, ["a", "t"], "null or out of range"),
    "a time in words": ({"a": 1, "t": "noon"}, ["a", "t"], "neither ISO 8601"),
    "other tags' times": (TWO, [f"{O2}.v", "values[].t"], "unequal length"),
    "the first of several": (TWO, [f"{O2}.v | [0]", "timestamp"], "several values"),
    "a place in a changing list": (ONE, ["values[0].v"], "by its id"),
    "every tag's values": (TWO, ["values[].v", "values[].t"], "by its id"),
    "a loose filter": (ONE, ["values[?contains(id, 'o') || contains(id, 'O')].v"], "several ids"),
    "a vector": ({"a": [1, 2]}, ["a"], "finds a list"),
    "an object": ({"a": {"b": 1}}, ["a"], "or an object"),
    "a function of text": ({"a": "x"}, ["abs(a)"], "does not fit"),
    "no JSON": (b"{", ["a"], "not JSON"),
    "too deep": (b"[" * 100_000, ["a"], "not JSON"),
    "too long": (b" " * 2**22 + b'{"a": 1}', ["a"], "4 MiB"),
}


@pytest.mark.parametrize(("message", "paths", "words"), BAD.values(), ids=BAD)
def test_a_message_that_does_not_fit_the_paths_is_bad(message, paths, words):
    (problem,) = read(message, *paths)
    assert words in problem


def test_the_work_for_a_list_grows_with_its_length_and_not_with_the_tags(monkeypatch):
    topic, visits, visit = Topic(None, has_lab_values=False), [], Document.visit
    for n in range(500):
        topic.add(str(n), JsonPaths(f"values[?id=='{n}'].v", None, None))
    monkeypatch.setattr(Document, "visit", lambda *given: visits.append(1) or visit(*given))
    for count in (1, 500):
        payload = json.dumps(kepware(*((str(n), n, True, 0) for n in range(count)))).encode()
        found = {address: r.value for address, r in topic.read(payload, is_replayed=False)}
        assert (found, len(visits) < 50 * count) == ({str(n): n for n in range(count)}, True)


@pytest.mark.parametrize(
    ("now", "is_lab", "expected"),
    [("00:31", False, "00:30"), ("01:31", False, "01:30"), ("00:50", True, "00:30")],
    ids=["the first time", "the second time", "a lab value before the second"],
)
def test_autumns_repeated_hour(monkeypatch, now, is_lab, expected):
    def seconds(clock):
        return datetime.fromisoformat(f"2026-10-25T{clock}Z").timestamp()

    message = {"a": 1, "t": "2026-10-25T02:30:00"}
    monkeypatch.setattr(time, "time", lambda: seconds(now))
    assert read(message, "a", "t", None, "Europe/Berlin", is_lab) == [(1, seconds(expected))]
    monkeypatch.setattr(time, "time", lambda: seconds("05:00"))
    assert "showed twice" in read(message, "a", "t", None, "Europe/Berlin", True)[0]


def test_without_a_zone_a_time_is_utc_and_keeps_its_text():
    payload = b'{"value": 1, "time": "2026-01-01T00:00:00"}'
    assert parse_reading(payload, retained=False)[1::4] == (T, "2026-01-01T00:00:00")
    zoned = parse_reading(payload, retained=False, zone=ZoneInfo("Europe/Berlin"))
    assert zoned[1::4] == (T - 3600, None)


def test_the_manuals_messages_are_read_by_its_files(tmp_path):
    page = (ROOT / "docs/mqtt.md").read_text()
    found = []
    for message, tags in re.findall(r"```json\n([^`]*)```\s*```toml\n(.*?)```", page, re.DOTALL):
        head = 'url = "http://127.0.0.1"\nmodel = "m"\nmqtt.url = "mqtt://127.0.0.1"\n'
        (tmp_path / "plant.toml").write_text(head + tags)
        plant = read_plant(tmp_path / "plant.toml")
        for tag in plant.json_tags.values():
            found += read(message.encode(), tag.value, tag.time, tag.quality, plant.time_zone)
    expected = (80.5, T), (3.1, T), (3.2, T + 1), (21.4, T), (55, T), (19.6, T), (1, None)
    assert found == list(expected)
