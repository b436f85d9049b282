"""Loads take turns at their pauses."""

import threading
import time

import pytest

from sensorserve.common import load_turns
from sensorserve.common.load_turns import Load, LoadInterrupted, pause
from tests.support.server import eventually


def endless():
    while True:
        time.sleep(0.01)
        pause()


def test_a_quick_load_overtakes_endless_ones_which_end_when_cancelled(monkeypatch):
    monkeypatch.setattr(load_turns, "_STUCK_SECONDS", 1e9)
    slow = [Load(endless) for _ in range(2)]
    try:
        assert Load(lambda: "done").future.result(120) == "done"
    finally:
        for load in slow:
            load.cancel()
    for load in slow:
        with pytest.raises(LoadInterrupted):
            load.future.result(120)


def test_two_parts_run_at_once_unless_one_is_urgent_or_stuck(monkeypatch):
    monkeypatch.setattr(load_turns, "_STUCK_SECONDS", 1e9)
    monkeypatch.setattr(Load, "_rank", lambda load: (-load.urgent, -load.started))  # Newest first.
    gate, began = threading.Event(), []
    try:
        for count in (1, 2):
            Load(lambda: (began.append(1), gate.wait()))
            eventually(lambda count=count: len(began) == count)
        third = Load(lambda: None)
        Load(lambda: None, urgent=True).future.result(120)
        with pytest.raises(TimeoutError):
            third.future.result(0.2)
        monkeypatch.setattr(load_turns, "_STUCK_SECONDS", 0)
        third.future.result(120)
    finally:
        gate.set()
