"""Which readings hold, and when a source is alive."""

import math
import time
from contextlib import closing
from itertools import cycle

import pytest

from sensorserve.stream.plant import Asset, OpcUa
from sensorserve.stream.spool.file import Spool
from sensorserve.stream.tags import values as module
from sensorserve.stream.tags.reading import Reading
from tests.support.plant import tags_of


class Clocks:
    """A wall clock that can be set, beside a monotonic one."""

    def __init__(self):
        self.wall, self.seconds = time.time(), 1000.0

    def time(self):
        return self.wall + self.seconds

    def monotonic(self):
        return self.seconds

    def after(self, seconds):
        """Lets time pass, and returns `fresh_since` for a `stale_after` of 60 s."""
        self.seconds += seconds
        return self.seconds - 60


@pytest.fixture
def clocks(monkeypatch):
    monkeypatch.setattr(module, "time", clocks := Clocks())
    return clocks


def said(text, *, is_replayed=False):
    return Reading(math.nan, None, is_replayed, text=text)


def test_only_a_reading_of_known_and_recent_age_is_fresh(small_plant, clocks):
    tags = tags_of(small_plant)
    for topic in ("u/a", "u/b"):
        tags.update(topic, Reading(1, None, is_replayed=True))
    assert math.isnan(tags.value("u/a", clocks.after(0)))
    assert tags.value("u/b", clocks.after(9e6)) == 1
    tags.update("u/a", stamped := Reading(2, clocks.time() - 10))
    assert tags.value("u/a", clocks.after(49)) == 2
    tags.update("u/a", stamped)
    assert math.isnan(tags.value("u/a", clocks.after(2)))
    tags.update("u/a", Reading(4, clocks.time() + 3600))
    assert math.isnan(tags.value("u/a", clocks.after(0)))


def test_setting_the_clock_back_freshens_nothing_and_blocks_nothing(small_plant, clocks):
    tags = tags_of(small_plant)
    tags.update("u/a", Reading(40, clocks.time()))
    tags.update("u/a", Reading(5, clocks.time() - 20))
    assert tags.value("u/a", clocks.after(1)) == 40
    clocks.wall -= 3600
    assert math.isnan(tags.value("u/a", since := clocks.after(60)))
    assert tags.liveness.why_silent("u", since)
    tags.update("u/a", Reading(41, clocks.time()))
    assert tags.value("u/a", clocks.after(1)) == 41


def test_a_models_steady_input_never_goes_stale(small_plant, clocks):
    tags = tags_of(small_plant)
    tags.update("u/a", Reading(1, None))
    tags.hold({"a"})
    assert tags.value("u/a", later := clocks.after(9e6)) == 1
    tags.hold(())
    assert math.isnan(tags.value("u/a", later))


def test_a_change_of_a_steady_value_is_on_disk_at_once(small_plant, clocks):
    with closing(Spool(small_plant.spool)) as spool:
        tags = tags_of(small_plant, spool=spool)
        for value in (1, 2):
            tags.update("u/b", Reading(value, clocks.time()))
            since = clocks.after(3600)
    with closing(Spool(small_plant.spool)) as spool:
        tags = tags_of(small_plant, spool=spool)
        tags.update("u/b", Reading(1, clocks.time() - 7200, is_replayed=True))
        assert (tags.value("u/b", since), bool(tags.liveness.why_silent("u", since))) == (2, True)


def test_a_shared_tag_shows_no_assets_source_to_be_alive(small_plant, clocks):
    small_plant.assets["v"] = Asset({"a": "u/a", "b": "v/b"})
    tags = tags_of(small_plant)
    for topic in ("u/a", "v/b"):
        tags.update(topic, Reading(1, None))
    assert [bool(tags.liveness.why_silent(k, clocks.after(1))) for k in "uv"] == [True, False]


@pytest.mark.parametrize(
    ("words", "over_mqtt", "over_opcua"),
    [
        ([], False, False),
        (["Online"], True, True),
        (["online", "offline"], False, False),
        (["online", "offline", "online"], True, True),
        (["online"] * 3, True, True),  # Its gateway has reconnected twice.
        (["online", "offline"] * 4 + ["online"], True, True),
        (["online"] * 7, False, False),  # It is a heartbeat, and has stopped.
        (["0", "1"] * 4, False, False),
        (["7", "8"], False, False),
    ],
)
def test_an_alive_tag_that_was_last_heard_long_ago(
    small_plant, clocks, words, over_mqtt, over_opcua
):
    small_plant.assets["u"].alive = "u/alive"
    for small_plant.opcua, expected in ((None, over_mqtt), (OpcUa("opc.tcp://x"), over_opcua)):
        tags = tags_of(small_plant)
        for i, word in enumerate(words):
            tags.update("u/alive", said(word, is_replayed=not i))
        since = clocks.after(600)
        tags.update("u/a", Reading(1, None))
        assert (tags.liveness.why_silent("u", since) is None) == expected
        tags.update("u/alive", said(words[0] if words else "9"))
        assert tags.liveness.why_silent("u", since) is None


@pytest.mark.parametrize(
    ("values", "gaps", "alive", "alive_if_repeated"),
    [
        ([1, 0] * 4, [5], True, False),
        ([12_345_677, 12_345_678], [5], True, False),
        ([1, 0], [5], False, False),
        ([0, 1] * 4, [2, 40], True, True),  # A last will on a poor network.
        ([0, 1] * 4, [8 * 3600], True, True),  # A gateway that is off at night.
    ],
)
def test_a_counter_or_a_toggling_bit_must_move(
    small_plant, clocks, values, gaps, alive, alive_if_repeated
):
    small_plant.assets["u"].alive = "u/alive"
    tags = tags_of(small_plant)
    for value, gap in zip(values, cycle(gaps)):
        since = clocks.after(gap)
        tags.update("u/alive", last := Reading(value, None, text=f"{value}.0"))
    assert (tags.liveness.why_silent("u", since) is None) == alive
    since = clocks.after(61)
    tags.update("u/alive", last)
    assert (tags.liveness.why_silent("u", since) is None) == alive_if_repeated


def test_a_source_whose_fast_clock_is_corrected_is_still_heard(small_plant, clocks):
    tags = tags_of(small_plant)
    for value, ahead, expected in [(1, 120, 1), (2, 119, 1), (3, 0.1, 3), (4, -20, 3)]:
        tags.update("u/b", Reading(value, clocks.time() + ahead))
        assert tags.value("u/b", clocks.after(0)) == expected
