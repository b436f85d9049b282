"""Runs the diagnostics in another process, one run at a time, and keeps the latest report.

A kernel that crashes or hangs there takes nothing down, and their memory goes when they end.
"""

import asyncio
import contextlib
import logging
import sys
from typing import NamedTuple

import msgspec
from filelock import AsyncFileLock

from sensorserve.diagnostics.report import Report
from sensorserve.diagnostics.run import make_report
from sensorserve.extension import Extension
from sensorserve.serving.worker import Worker

log = logging.getLogger(__name__)

TIME_LIMIT_SECONDS = 600


class _Shared(NamedTuple):
    report: Report
    wrong_forward: set[str]


class Monitor:
    def __init__(self, extension: Extension, worker: Worker | None) -> None:
        """Sets up the monitor. Workers share their runs and reports through their folder."""
        self._extension = extension
        self._worker = worker
        self._file = f"report-{extension.backend}.json"
        self._stamp: int | None = None
        self._task: asyncio.Task[Report] | None = None
        self.latest: Report | None = None
        # A run that gives no verdict on an op does not clear the last one.
        self.wrong_forward: set[str] = set()

    def start(self, *, fresh: bool) -> asyncio.Task[Report]:
        """Starts a run, unless one is under way here or in another worker."""
        if self._task is None or self._task.done():
            self.refresh()
            self._task = asyncio.create_task(self._run_once(self.latest if fresh else None))
        return self._task

    async def report(self, *, fresh: bool = False) -> Report:
        self.refresh()
        if self.latest is not None and not fresh:
            return self.latest
        # A client that leaves does not end the run.
        return await asyncio.shield(self.start(fresh=fresh))

    def refresh(self) -> None:
        """Takes up another worker's report."""
        if self._worker is None:
            return
        with contextlib.suppress(FileNotFoundError):
            stamp = (self._worker.folder / self._file).stat().st_mtime_ns
            if stamp != self._stamp and (shared := self._worker.read(self._file, _Shared)):
                (self.latest, self.wrong_forward), self._stamp = shared, stamp

    async def stop(self) -> None:
        """Ends a run under way."""
        if self._task is not None:
            self._task.cancel()
            with contextlib.suppress(asyncio.CancelledError):
                await self._task

    async def _run_once(self, stale: Report | None) -> Report:
        if self._worker is None:
            return await self._run()
        async with AsyncFileLock(self._worker.folder / f"{self._file}.lock", run_in_executor=False):
            self.refresh()
            if self.latest is not None and self.latest is not stale:
                return self.latest
            report = await self._run()
            self._worker.write(self._file, _Shared(report, self.wrong_forward))
            return report

    async def _run(self) -> Report:
        try:
            report = await asyncio.wait_for(self._in_process(), TIME_LIMIT_SECONDS)
            self.wrong_forward = {name for name, op in report.ops.items() if not op.forward.passed}
        except TimeoutError:
            report = self._failed(f"did not finish in {TIME_LIMIT_SECONDS} s")
        except (OSError, msgspec.DecodeError) as error:
            report = self._failed(f"gave no report: {error}")
        level = logging.ERROR if report.status == "failed" else logging.INFO
        log.log(level, "Diagnostics: %s. %s", report.status, report.reason or "")
        self.latest = report
        return report

    async def _in_process(self) -> Report:
        process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-P", "-m", "sensorserve.diagnostics"),
            msgspec.json.encode(self._extension).decode(),
            stdin=asyncio.subprocess.DEVNULL,
            stdout=asyncio.subprocess.PIPE,
            stderr=asyncio.subprocess.PIPE,
        )
        try:
            output, errors = await process.communicate()
        finally:
            if process.returncode is None:
                process.kill()
                await process.wait()
        if process.returncode != 0:
            last_line = errors.decode(errors="replace").strip().rpartition("\n")[2]
            raise ChildProcessError(f"exit status {process.returncode}. {last_line}".strip())
        return msgspec.json.decode(output, type=Report)

    def _failed(self, how: str) -> Report:
        return make_report(self._extension, {}, f"The diagnostics process {how}")
