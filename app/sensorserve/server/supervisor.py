"""Keeps several workers running on one port. It imports neither torch nor FastAPI.

uvicorn's own supervisor shares one socket among its workers, which balances less evenly than a
socket each (see benchmarks/workers.py). Nor can it give a worker its own cores and GPU.
"""

import logging
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from prometheus_client.multiprocess import mark_process_dead

from sensorserve.common.backoff import backoff_seconds
from sensorserve.errors import SensorserveError
from sensorserve.server.sockets import url_of
from sensorserve.serving.worker import Worker
from sensorserve.settings import DRAIN_SECONDS

log = logging.getLogger(__name__)

_LONGEST_PAUSE = 30


class _Slot:
    """One worker, through its restarts."""

    def __init__(self, worker: Worker, port: int) -> None:
        self._worker = worker
        self._env = os.environ | worker.variables() | {"SENSORSERVE_PORT": str(port)}
        self.failures = 0  # Starts in a row that never became ready.
        self._restart_at: float | None = None
        self._start()

    def _start(self) -> None:
        command = [sys.executable, "-P", "-m", "sensorserve", "serve"]
        self.process = subprocess.Popen(command, env=self._env, stdin=subprocess.DEVNULL)

    @property
    def ready(self) -> bool:
        return self._worker.ready_file(self.process.pid).exists()

    def tend(self) -> None:
        if self._restart_at is None and (status := self.process.poll()) is not None:
            log.error("Worker %d ended with status %d", self.process.pid, status)
            self.failures = 0 if self.ready else self.failures + 1
            self._worker.ready_file(self.process.pid).unlink(missing_ok=True)
            mark_process_dead(self.process.pid, self._worker.folder)  # type: ignore[no-untyped-call]
            pause = backoff_seconds(self.failures - 1, 1, _LONGEST_PAUSE) if self.failures else 0
            self._restart_at = time.monotonic() + pause
        elif self._restart_at is not None and time.monotonic() >= self._restart_at:
            self._restart_at = None
            self._start()


def supervise(count: int, bound: socket.socket) -> None:
    """Runs workers until a signal comes. Each listens on `bound`'s port once it is ready."""
    signals = []
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda number, _: signals.append(number))
    # The metrics' files are mapped into memory, where a full disk would be a fatal signal.
    parent = "/dev/shm" if os.access("/dev/shm", os.W_OK) else None
    with tempfile.TemporaryDirectory(prefix="sensorserve-", dir=parent) as folder:
        workers = [Worker(index, count, Path(folder), os.getpid()) for index in range(count)]
        slots, started = [_Slot(worker, bound.getsockname()[1]) for worker in workers], False
        try:
            while not signals:
                for slot in slots:
                    slot.tend()
                if not started and all(slot.ready for slot in slots):
                    started = True
                    log.info("sensorserve is running on %s with %d workers", url_of(bound), count)
                failing = [slot.failures and not slot.ready for slot in slots]
                if all(failing) if started else any(failing):
                    raise SensorserveError("A worker could not start. Its reason is above.")
                time.sleep(0.1)
        finally:
            _stop([slot.process for slot in slots])


def _stop(processes: list[subprocess.Popen[bytes]]) -> None:
    for process in processes:
        process.terminate()
    deadline = time.monotonic() + DRAIN_SECONDS + 3
    for process in processes:
        try:
            process.wait(max(0, deadline - time.monotonic()))
        except subprocess.TimeoutExpired:
            process.kill()
            process.wait()
