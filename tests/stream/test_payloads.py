"""The forms of a reading over MQTT."""

import math

import pytest

from sensorserve.model.card import Column
from sensorserve.stream.payloads import parse_reading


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
