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

_log = logging.getLogger(__name__)

_MAX_BACKOFF = 30  # Seconds.


class _WorkerSlot:
    """Runs one worker's process, and restarts it with a back-off when it ends."""

    def __init__(self, worker: Worker, port: int) -> None:
        self._worker = worker
        self._env = os.environ | worker.variables() | {"SENSORSERVE_PORT": str(port)}
        self.failures = 0  # Consecutive starts that never became ready.
        self._restart_at: float | None = None
        self._start()

    def _start(self) -> None:
        command = [sys.executable, "-P", "-m", "sensorserve", "serve"]
        self.process = subprocess.Popen(command, env=self._env, stdin=subprocess.DEVNULL)

    @property
    def ready(self) -> bool:
        return self._worker.ready_file(self.process.pid).exists()

    def restart_if_dead(self) -> None:
        if self._restart_at is None and (status := self.process.poll()) is not None:
            _log.error("Worker %d ended with status %d", self.process.pid, status)
            self.failures = 0 if self.ready else self.failures + 1
            self._worker.ready_file(self.process.pid).unlink(missing_ok=True)
            mark_process_dead(self.process.pid, self._worker.folder)  # type: ignore[no-untyped-call]
            delay = backoff_seconds(self.failures - 1, 1, _MAX_BACKOFF) if self.failures else 0
            self._restart_at = time.monotonic() + delay
        elif self._restart_at is not None and time.monotonic() >= self._restart_at:
            self._restart_at = None
            self._start()


def supervise(count: int, sock: socket.socket) -> None:
    """Runs `count` workers until SIGINT or SIGTERM. Each listens on `sock`'s port once ready."""
    signals = []
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda number, _: signals.append(number))
    # The metrics' files are mapped into memory, where a full disk would be a fatal signal.
    parent = "/dev/shm" if os.access("/dev/shm", os.W_OK) else None
    with tempfile.TemporaryDirectory(prefix="sensorserve-", dir=parent) as folder:
        workers = [Worker(index, count, Path(folder), os.getpid()) for index in range(count)]
        slots, started = [_WorkerSlot(worker, sock.getsockname()[1]) for worker in workers], False
        try:
            while not signals:
                for slot in slots:
                    slot.restart_if_dead()
                if not started and all(slot.ready for slot in slots):
                    started = True
                    _log.info("sensorserve is running on %s with %d workers", url_of(sock), count)
                failing = [slot.failures and not slot.ready for slot in slots]
                if all(failing) if started else any(failing):
                    raise SensorserveError("A worker could not start. Its error is logged above.")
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
