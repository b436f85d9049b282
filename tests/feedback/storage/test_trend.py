"""Buckets of the prediction log, on both databases."""

from contextlib import ExitStack, closing
from dataclasses import replace
from datetime import UTC, datetime, timedelta

import msgspec
import pytest

from sensorserve.feedback.observation import Selection
from sensorserve.feedback.prediction_record import Record
from sensorserve.feedback.storage import trend
from sensorserve.feedback.storage.database import Database
from sensorserve.feedback.storage.predictions import PredictionStore
from sensorserve.feedback.trend import OutputRange
from tests.support.postgres import Postgres

START, HOUR, ALL = datetime(2026, 1, 1, tzinfo=UTC), 3600, Selection("m", "a")
ODD = 'a "name",\nwith $.marks'
NO_VALUE = {"predictions": {"y": None}, "lower": {}, "upper": {}, "quality": "bad"}
CHANGES = {  # By minute. The hours 10 and 11, and the minute 800, are missing.
    70: {"predictions": {"y": 160.5}, "upper": {"y": 170.0}, "quality": "uncertain"},
    130: NO_VALUE,
    190: {"predictions": {"y": "text", ODD: 2**53 - 1}},
    **dict.fromkeys(range(300, 390), NO_VALUE | {"running": False}),
}
MINUTES = [m for m in range(2400) if m // 60 not in (10, 11) and m != 800]


def at(minute):
    return START + timedelta(minutes=minute)


@pytest.fixture(scope="module", params=["sqlite", "postgresql"])
def database(request, tmp_path_factory):
    with ExitStack() as stack:
        url = f"sqlite:///{tmp_path_factory.mktemp('trend')}/labs.db"
        url = stack.enter_context(Postgres()).url if request.param == "postgresql" else url
        database = stack.enter_context(closing(Database(url)))
        usual = {"period": 60, "features": {}, "quality": "good", "version": "1"}
        usual |= {"predictions": {"y": 70.0}, "lower": {"y": 68.0}, "upper": {"y": 72.0}}
        records = [Record(asset="a", time=at(m), **usual | CHANGES.get(m, {})) for m in MINUTES]
        other = msgspec.structs.replace(records[0], asset="b", predictions={"y": -1.0})
        PredictionStore(database).add("m", [*records, other], 9, 90)
        yield database


def pages(database, seconds, limit, selection=ALL):
    while (page := trend.read_trend(database, selection, seconds, limit)).next:
        yield page.buckets
        selection = replace(selection, end=page.next)
    yield page.buckets


def test_a_bucket_keeps_its_extremes_worst_quality_stops_and_gaps(database):
    (buckets,) = pages(database, HOUR, 10_000)
    hours = {(b.start - START) // timedelta(hours=1): b for b in buckets}
    assert [*hours] == [h for h in reversed(range(40)) if h not in (10, 11)]
    assert sum(bucket.records for bucket in buckets) == len(MINUTES)
    assert (hours[0].first, hours[0].last) == (at(0), at(59))
    assert hours[0].outputs == hours[2].outputs == {"y": OutputRange(70, 70, 68, 72)}
    assert hours[1].outputs == {"y": OutputRange(70, 160.5, 68, 170)}
    assert hours[3].outputs["y"] == OutputRange(70, 70, 68, 72, ["text"])
    assert hours[3].outputs[ODD] == OutputRange(2**53 - 1, 2**53 - 1)
    assert hours[5].outputs == {}
    unusual = {
        h: (b.quality, b.stopped) for h, b in hours.items() if b.quality != "good" or b.stopped
    }
    assert unusual == {1: ("uncertain", 0), 2: ("bad", 0), 5: (None, 60), 6: ("good", 30)}
    assert [hour for hour, bucket in hours.items() if bucket.gap] == [13, 12]


@pytest.mark.parametrize("limit", [60, 100, 1000, 1001])
def test_pages_add_up_to_the_whole(database, limit):
    (whole,), parts = pages(database, HOUR, 10_000), [*pages(database, HOUR, limit)]
    assert max(sum(bucket.records for bucket in page) for page in parts) <= limit
    assert [bucket for page in parts for bucket in page] == whole


def test_a_bucket_with_more_records_than_the_limit_comes_in_parts(database):
    parts = [bucket for page in pages(database, 1e8, 1000) for bucket in page]
    assert [part.records for part in parts] == [1000, 1000, len(MINUTES) - 2000]


def test_a_page_also_ends_at_the_limits_on_buckets_and_time(database, monkeypatch):
    assert [*map(len, pages(database, 60, 10_000))] == [2000, len(MINUTES) - 2000]
    monkeypatch.setattr(trend, "MAX_SECONDS", 0)
    assert [*map(len, pages(database, 60, 10_000))] == [1000, 1000, len(MINUTES) - 2000]


def test_a_period_knows_of_the_gap_before_it(database):
    for start, has_gap in (720, True), (730, False):
        ((bucket,),) = pages(database, HOUR, 100, Selection("m", "a", at(start), at(740)))
        assert (bucket.records, bucket.gap) == (740 - start, has_gap)
    assert [*pages(database, HOUR, 100, Selection("m", "a", at(610), at(700)))] == [[]]
