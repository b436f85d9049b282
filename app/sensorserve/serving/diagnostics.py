"""Runs the diagnostics in other processes, one run at a time, and keeps the latest report."""

import asyncio
import contextlib
import logging
from typing import NamedTuple

from filelock import AsyncFileLock

from sensorserve.common.backoff import backoff_seconds
from sensorserve.diagnostics.isolated import (
    EVERY_RIVAL,
    FORWARD_ONLY,
    CheckResults,
    run_isolated_async,
)
from sensorserve.diagnostics.report import Report
from sensorserve.diagnostics.run import make_report
from sensorserve.extension import Extension, load
from sensorserve.ops.plugins import plugin_modules
from sensorserve.serving.worker import Worker

log = logging.getLogger(__name__)


class _SharedReport(NamedTuple):
    report: Report
    wrong_forward: set[tuple[str, str]]


class Diagnostics:
    """Keeps the latest diagnostics. Workers share their runs through their common folder."""

    def __init__(self, extension: Extension, worker: Worker | None) -> None:
        self._extension = extension
        self._worker = worker
        self._file = f"report-{extension.backend}.json"
        self._mtime: int | None = None
        self._task: asyncio.Task[Report] | None = None
        self._retry: asyncio.TimerHandle | None = None  # After a run that lacked memory.
        self._retries = 0
        self.latest: Report | None = None
        # Each device and op that failed its forward check. It stays until a later check passes.
        self.wrong_forward: set[tuple[str, str]] = set()

    def start(self, *, fresh: bool, every_rival: bool = False) -> asyncio.Task[Report]:
        """Starts a run, unless one is under way here or in another worker."""
        if self._task is None or self._task.done():
            self.refresh()
            stale, flags = self.latest if fresh else None, [EVERY_RIVAL] * every_rival
            self._task = asyncio.create_task(self._run_once(stale, flags))
        return self._task

    async def report(self, *, fresh: bool = False) -> Report:
        """Returns the latest report, after a new run if there is none or `fresh` is set."""
        self.refresh()
        if self.latest is not None and not fresh:
            return self.latest
        # A client that leaves does not end the run.
        return await asyncio.shield(self.start(fresh=fresh, every_rival=fresh))

    def refresh(self) -> None:
        """Reads the shared report, if another worker has written a new one."""
        if self._worker is None:
            return
        with contextlib.suppress(FileNotFoundError):
            mtime = (self._worker.folder / self._file).stat().st_mtime_ns
            if mtime != self._mtime and (shared := self._worker.read(self._file, _SharedReport)):
                (self.latest, self.wrong_forward), self._mtime = shared, mtime

    async def run(self) -> None:
        """Follows the other workers' reports until it is cancelled."""
        while self._worker:
            await asyncio.sleep(1)
            with contextlib.suppress(OSError):  # Such as too many open files. It must keep polling.
                self.refresh()

    async def stop(self) -> None:
        """Ends a run under way."""
        self._cancel_retry()
        if self._task is not None:
            self._task.cancel()
            with contextlib.suppress(asyncio.CancelledError):
                await self._task

    async def _run_once(self, stale: Report | None, flags: list[str]) -> Report:
        if self._worker is None:
            return await self._run(flags)
        async with AsyncFileLock(self._worker.folder / f"{self._file}.lock", run_in_executor=False):
            self.refresh()
            if self.latest is not None and self.latest is not stale:
                return self.latest
            report = await self._run(flags)
            self._worker.write(self._file, _SharedReport(report, self.wrong_forward))
            return report

    async def _run(self, flags: list[str]) -> Report:
        on_gpu = self._extension.kind == "cuda"
        # The CPU comes first, since it serves the most requests.
        on_cpu = await self._run_process(load("cpu"), FORWARD_ONLY) if on_gpu else None
        built_in = await self._run_process(self._extension, *flags)
        plugins = {m: await self._run_process(self._extension, m, *flags) for m in plugin_modules()}
        report = self.latest = make_report(self._extension, built_in, plugins, on_cpu=on_cpu)
        level = logging.ERROR if report.status == "failed" else logging.INFO
        log.log(level, "Diagnostics: %s. %s", report.status, report.reason or "")
        self._cancel_retry()
        runs = filter(None, (built_in, on_cpu, *plugins.values()))
        if any(run.out_of_memory or run.killed for run in runs):
            loop, pause = asyncio.get_running_loop(), backoff_seconds(self._retries, 5, 600)
            self._retry = loop.call_later(pause, lambda: self.start(fresh=True))
            self._retries += 1
        else:
            self._retries = 0
        return report

    async def _run_process(self, extension: Extension, *arguments: str) -> CheckResults:
        results = await run_isolated_async(extension, *arguments)
        checks = results.forward | {name: op.forward for name, op in results.ops.items()}
        verdicts = {(extension.kind, name): check.passed for name, check in checks.items()}
        wrong = {key for key, passed in verdicts.items() if not passed}
        self.wrong_forward = self.wrong_forward - verdicts.keys() | wrong
        return results

    def _cancel_retry(self) -> None:
        if self._retry is not None:
            self._retry.cancel()
