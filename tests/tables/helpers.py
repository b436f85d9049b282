"""Writes small exports, and checks refusals."""

import re
from contextlib import contextmanager

import numpy as np
import pytest

from sensorserve.tables.errors import TableError
from sensorserve.tables.options import ReadOptions
from sensorserve.tables.read import read_tables

FOUR = ("A", 0, 1.5), ("A", 1, 2.5), ("B", 0, 3.5), ("B", 1, 4.5)
START = np.datetime64("2024-03-13T00:00:00")


def at(minutes):
    return str(START + np.timedelta64(round(minutes * 60), "s")).replace("T", " ")


def long(*rows, header="Tag,Time,Value"):
    return csv([header.split(","), *([tag, at(minute), *rest] for tag, minute, *rest in rows)])


def csv(rows):
    return "".join(",".join(map(str, row)) + "\n" for row in rows)


def ramp(tag, minutes, *more):
    return [(tag, minute, minute, *more) for minute in minutes]


def values(table, name):
    return table.find(name).values.to_list()


def minutes(table):
    return ((table.timeline.seconds - START.astype(float)) / 60).tolist()


def read_file(path, **options):
    (table,) = read_tables([path], ReadOptions(**options))
    return table


@contextmanager
def refused(cause, hint=""):
    """Expects a TableError whose message names no flag, and whose hint has this advice."""
    with pytest.raises(TableError, match=cause) as raised:
        yield
    assert not re.search(r"--[a-z]", str(raised.value))
    assert re.search(hint, raised.value.hint)
