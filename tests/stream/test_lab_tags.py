"""Which of a lab tag's readings are new lab values."""

import logging
import math
from types import SimpleNamespace

import pytest

from sensorserve.stream.plant import OpcUa
from sensorserve.stream.spool.backlog import Backlog
from sensorserve.stream.spool.file import Spool
from sensorserve.stream.tags import lab_tags
from sensorserve.stream.tags.reading import Reading

START = 1_800_000_000.0


class LabTag:
    """One lab tag, on a clock that the test sets. Its times are in seconds from START."""

    def __init__(self, plant, spool):
        self._plant, self._spool, self._now, self._sent = plant, spool, START, []

    def time(self):
        return self._now

    def restart(self, at):
        self._now = START + at
        self._tags = lab_tags.LabTags(self._plant, self._spool, Backlog(self._spool).add_lab_value)

    def hear(self, at, value, stamp=None, *, replayed=False, dated=True):
        self._now = START + at
        self._send()
        when, is_dated = None if stamp is None else START + stamp, stamp is not None and dated
        self._tags.update("u/lab", Reading(value, when, replayed, is_dated))

    def stored(self):
        self._now = math.inf
        self._send()
        return [(lab.value, lab.time - START) for lab in self._sent]

    def _send(self):
        """Takes what is due out of the spool, as the outbox would."""
        backlog = Backlog(self._spool)
        due = [lab for lab in backlog.lab_values() if lab.due <= self._now]
        backlog.remove_lab_values(due)
        self._sent += due


@pytest.fixture
def tag(small_plant, monkeypatch):
    tag = LabTag(small_plant, spool := Spool(None))
    monkeypatch.setattr(lab_tags, "time", SimpleNamespace(time=tag.time, monotonic=tag.time))
    tag.restart(0)
    yield tag
    spool.close()


@pytest.mark.parametrize(
    "messages",
    [
        [(0, -300), (1, -200)],
        [(0, -30), (0, -20), (0, -10)],
        [(0, 0), (5, 5)],
        [(0, 0), (3600, 3600), (7200, 7200)],
        [(at, at - 400) for at in range(0, 3000, 300)],
        [(0, -100), (1, -200)],
    ],
    ids=["dated", "in a batch", "as sampled", "hourly", "a slow analyser", "the older second"],
)
def test_equal_values_with_different_sample_times_are_all_stored(tag, messages):
    for at, stamp in messages:
        for _ in ("first", "sent again"):
            tag.hear(at, 54.1, stamp)
    assert tag.stored() == [(54.1, stamp) for _, stamp in messages]


@pytest.mark.parametrize("skew", [0, -90, 3600], ids=["on time", "a slow clock", "another zone"])
@pytest.mark.parametrize("period", [1, 30])
def test_a_gateway_that_stamps_its_repeats_stores_each_value_once(tag, caplog, period, skew):
    caplog.set_level(logging.INFO, lab_tags.__name__)
    for at in range(0, 60 * period, period):
        tag.hear(at + 0.1 * (at % 7), 54.1 if at < 30 * period else 55, at + skew)
    if skew == 3600:  # Only a run of five shows these to be repeats, and by then two have gone.
        assert [value for value, _ in tag.stored()].count(55) == 1
        assert len(tag.stored()) <= 4
    else:
        assert tag.stored() == [(54.1, skew), (55, 30 * period + skew)]
    assert "y = 55 of u at 2027-01-15T" in caplog.text
    assert 2 <= caplog.text.count("taken for a repeat") <= 5 + period


def test_a_gateways_repeats_are_known_after_a_restart(tag):
    for at in (0, 300, 600):
        tag.hear(at, 54.1, at)
    tag.restart(9000)
    for stamp, value in (900, 54.1), (1300, 54.1), (1400, 55), (1700, 55):  # The broker's queue.
        tag.hear(9000, value, stamp)
    tag.hear(9000, 54.1, 1300)  # Delivered again.
    tag.hear(9000, 55, 8900, replayed=True)
    tag.hear(9200, 55, 9200)
    tag.hear(20_000, 55, 20_000)  # After a silence, it is a sample.
    assert tag.stored() == [(54.1, 0), (55, 1400), (55, 20_000)]


def test_repeats_that_the_broker_queued_for_a_new_spool_count_once(tag):
    for stamp in range(-3000, 0, 5):
        tag.hear(0, 54.1, stamp)
    assert tag.stored() == [(54.1, -3000)]


def test_a_value_without_a_time_is_new_when_it_changes(tag, caplog):
    caplog.set_level(logging.INFO, lab_tags.__name__)
    for at, (value, replayed) in enumerate([(1, 1), (1, 0), (2, 0), (2, 0), (0, 1), (2, 0)]):
        tag.hear(at, value, replayed=replayed)
    tag.restart(5000)
    tag.hear(5000, 2, 2500, dated=False)  # The link's guess, for one that the broker kept.
    tag.hear(5001, 3)
    assert tag.stored() == [(2, 2), (3, 5001)]
    assert "y = 1 of u at 2027-01-15T08:00:00+00:00 was there on connecting" in caplog.text


def test_an_opcua_value_that_changed_while_the_stream_was_down_is_taken(tag, small_plant):
    small_plant.opcua = OpcUa("opc.tcp://127.0.0.1")

    def connect(at, value, stamp):
        tag.restart(at)
        tag.hear(at, value, stamp, replayed=True, dated=False)

    connect(0, 50, -100)  # Its time may only be that of the server's start.
    connect(1000, 51, 900)
    connect(2000, 51, 1900)  # The server has restarted.
    connect(3000, 0, 2990)  # And again, with the value yet to be restored.
    tag.hear(3001, 51, 3001, dated=False)
    tag.hear(4000, math.nan, 4000, dated=False)
    tag.hear(5000, 51, 5000, dated=False)  # Its device is back.
    tag.hear(9000, 51, 8000, dated=False)
    assert tag.stored() == [(51, 900), (51, 8000)]
