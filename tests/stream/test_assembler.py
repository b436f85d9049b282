"""A history holds consecutive rows of a running unit, live and after a restart."""

import math
from datetime import UTC, datetime

import numpy as np
import pytest
from msgspec.structs import replace

from sensorserve.feedback.prediction_record import Record
from sensorserve.inference.sensor_checks import repeat_counts
from sensorserve.model.card import Column, ModelCard
from sensorserve.stream.assembler import Assembler
from sensorserve.stream.tags.reading import Reading
from tests.support.plant import tags_of

START, PERIOD = 1_767_225_600, 10


def record(tick, *, version="1", running=True):
    """Its reading of `b` is its tick."""
    return Record(
        asset="u",
        time=datetime.fromtimestamp(START + tick * PERIOD, UTC),
        period=PERIOD,
        version=version,
        features={"a": 9, "b": tick},
        predictions={"y": None},
        quality="good" if version else "bad",
        running=running,
    )


def unanswered(tick):
    return record(tick, version=None)


def stopped(tick):
    return record(tick, version=None, running=False)


# The records, and the history of tick 5. One between two ticks is what a stream writes on SIGTERM.
RESTARTS = {
    "no records": ([], []),
    "more than it needs": ([*map(record, range(5))], [1, 2, 3, 4]),
    "a sign-off": ([record(3), record(4), unanswered(4.3)], [3, 4]),
    "an earlier restart": ([record(2), record(3), unanswered(3.6), record(4)], [2, 3, 4]),
    "a stop": ([record(0), record(1), stopped(2), stopped(3), record(4)], [4]),
    "a stop that only the sign-off saw": ([record(3), record(4), stopped(4.3)], []),
    "not known to run": ([stopped(1), unanswered(2), unanswered(3), record(4)], [4]),
    "a gap": ([record(0), record(1), record(3), record(4)], [3, 4]),
    "a missed tick": ([record(2), record(3), unanswered(3.9)], []),
    "a clock that was set back": ([record(5), record(6)], []),
    "a faster rate": ([record(tick / 4) for tick in range(12, 17)], [4]),
}


@pytest.fixture
def tags(small_plant):
    return tags_of(small_plant)


@pytest.fixture
def assembler(small_plant, tags):
    assembler = Assembler(small_plant, tags)
    inputs = [Column(name=name, mean=0, scale=1) for name in "ab"]
    assembler.card = ModelCard(inputs=inputs, outputs=inputs, missing_values=[-999])
    assembler.rows_back = 4
    return assembler


@pytest.fixture
def history_at(assembler, tags):
    """Takes a row at this tick, and returns the ticks of its history."""

    def advance(tick, a=9):
        tags.update("u/a", Reading(a, None))
        tags.update("u/b", Reading(tick, None))
        return [
            row.get("b") for row in assembler.advance(START + tick * PERIOD, PERIOD, 0)["u"].history
        ]

    return advance


@pytest.mark.parametrize(("records", "history"), RESTARTS.values(), ids=RESTARTS)
def test_a_restart_restores_the_last_run(assembler, history_at, records, history):
    assembler.restore("u", records, START + 4 * PERIOD, PERIOD)
    assert history_at(5) == history


def test_an_outage_is_no_gap_for_a_unit_that_always_runs(small_plant, assembler, history_at):
    small_plant.assets["u"].running_when = None
    assembler.restore("u", [record(2), unanswered(3), record(4)], START + 4 * PERIOD, PERIOD)
    assert history_at(5) == [2, 3, 4]


def test_a_tick_that_passes_during_the_restore_is_a_gap(assembler, history_at):
    assembler.restore("u", [record(3), record(4)], START + 4 * PERIOD, PERIOD)
    assert history_at(6) == []


def test_a_gap_or_a_stop_empties_the_history(history_at):
    assert [history_at(tick) for tick in (0, 1, 2, 4, 5, 3)] == [[], [0], [0, 1], [], [4], []]
    assert [history_at(4), history_at(5, a=0), history_at(6), history_at(7)] == [[3], [], [], [6]]


def test_an_average_has_a_blank_row_for_a_missed_tick(assembler, history_at):
    assembler.card = replace(assembler.card, average=5 * PERIOD, period=PERIOD, window=5)
    assembler.restore("u", [*map(record, range(4)), unanswered(3.9)], START + 4 * PERIOD, PERIOD)
    assert [history_at(5), history_at(7)[-4:]] == [[1, 2, 3, None], [3, None, 5, None]]
    assert history_at(11) == []


@pytest.mark.parametrize("seed", range(5))
def test_a_tag_that_is_read_at_every_tick_is_frozen_when_the_service_says(assembler, tags, seed):
    values = np.repeat(np.arange(30.0) + 6, np.random.default_rng(seed).integers(1, 9, 30))
    assembler.repeat_limits, found = {"a": 4}, []
    for tick, value in enumerate(values.tolist()):
        tags.update("u/a", Reading(value, None))
        found.append(assembler.advance(START + tick * PERIOD, PERIOD, 0)["u"].frozen == ["a"])
    assert found == (repeat_counts(values[:, None])[:, 0] > 4).tolist()
    assert any(found)


def test_a_dead_tag_neither_stops_a_unit_nor_keeps_it_stopped(assembler, tags):
    states = []
    for value in (math.nan, 9, -999, 1, math.nan):
        tags.update("u/a", Reading(value, None))
        states.append(assembler.rows(0)["u"].running)
    assert states == [None, True, True, False, None]
