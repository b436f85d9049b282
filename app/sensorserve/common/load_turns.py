"""Runs models' loads in threads that take turns, so that a slow one holds up no other.

A load calls `pause` between its parts, where it holds little but its weights. The load that has
had the least time goes on, so a quick one overtakes a slow one.
"""

import atexit
import ctypes
import math
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from typing import Generic, TypeVar

_AT_ONCE = 2  # The load whose turn it is, and one that has yet to reach a pause.
_URGENT_SECONDS = 2  # For so long, an urgent load waits for nothing.
_STUCK_SECONDS = 5  # A part that takes longer gives up its place, since it may never end.
_POLL_SECONDS, _EXIT_SECONDS = 0.1, 1
# glibc would keep a load's freed memory for each thread's heap, so that reloads seem to leak.
_trim_heap = ctypes.CDLL(None).malloc_trim

Result = TypeVar("Result")


class LoadInterrupted(BaseException):
    """A load was given up, which says nothing about its model. `except Exception` lets it by."""


class Load(Generic[Result]):
    """One load, which starts at once in a thread that does not keep the process alive."""

    def __init__(self, work: Callable[[], Result], urgent: bool = False) -> None:
        self.future = Future[Result]()
        self.started, self.urgent = time.monotonic(), urgent
        self.waits_for: str | None = None  # What it needs from outside, such as a plug-in.
        self._used, self._is_cancelled = 0.0, False
        self._part_began: float | None = None  # None while it waits.
        threading.Thread(target=self._run, args=(work,), name="load", daemon=True).start()

    def cancel(self) -> None:
        """Ends the load at its next pause."""
        with _changed:
            self._is_cancelled = True
            _changed.notify_all()

    def _run(self, work: Callable[[], Result]) -> None:
        _thread.load = self
        try:
            self._take_turn()
            self.future.set_result(work())
        except BaseException as error:
            self.future.set_exception(error)
        finally:
            self._step_aside()
            _trim_heap(0)

    def _take_turn(self) -> None:
        with _changed:
            self._end_part()
            _loads.add(self)
            if not self._may_run():
                _changed.notify_all()
            while not self._is_cancelled and not self._may_run():
                _changed.wait(_POLL_SECONDS)
            if self._is_cancelled:
                raise LoadInterrupted
            self._part_began = time.monotonic()

    def _step_aside(self) -> None:
        with _changed:
            self._end_part()
            _loads.discard(self)
            _changed.notify_all()

    def _end_part(self) -> None:
        self._used, self._part_began = self._used + self._part_seconds(), None

    def _part_seconds(self) -> float:
        return 0 if self._part_began is None else time.monotonic() - self._part_began

    def _rank(self) -> tuple[int, float]:
        """Returns its place in the queue, which falls each time that its seconds double."""
        used = self._used + self._part_seconds()
        level = -1 if self.urgent and used < _URGENT_SECONDS else int(math.log2(1 + 4 * used))
        return level, self.started

    def _may_run(self) -> bool:
        if (rank := self._rank())[0] < 0:
            return True
        others = [load for load in _loads - {self} if load._part_seconds() < _STUCK_SECONDS]
        running = sum(load._part_began is not None for load in others)
        return running < _AT_ONCE and all(rank <= load._rank() for load in others)


_changed, _thread = threading.Condition(), threading.local()
_loads: set[Load] = set()  # type: ignore[type-arg]


@atexit.register
def _end_loads() -> None:
    """Gives the loads a moment to end. One that is inside PyTorch would abort Python's exit."""
    with _changed:
        for load in _loads:
            load.cancel()
        _changed.wait_for(lambda: not _loads, _EXIT_SECONDS)


def pause() -> None:
    """Lets other loads have their turn, or raises LoadInterrupted. Outside a Load, it returns."""
    if load := getattr(_thread, "load", None):
        load._take_turn()


def wait_for(future: Future[Result], what: str, deadline: float) -> Result:
    """Returns the result, while other loads go on. Past the deadline, it raises TimeoutError."""
    is_done = threading.Event()
    future.add_done_callback(lambda _: is_done.set())
    with _aside(what) as is_cancelled:
        while not is_done.is_set():
            if is_cancelled():
                raise LoadInterrupted
            if time.monotonic() > deadline:
                raise TimeoutError
            is_done.wait(_POLL_SECONDS)
    return future.result()


@contextmanager
def _aside(what: str) -> Iterator[Callable[[], bool]]:
    if (load := getattr(_thread, "load", None)) is None:
        yield lambda: False
        return
    load.waits_for = what
    load._step_aside()
    try:
        yield lambda: load._is_cancelled
    finally:
        load.waits_for = None
        load._take_turn()
