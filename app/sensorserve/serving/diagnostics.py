"""Runs the diagnostics in other processes, one run at a time, and keeps the latest report."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable, Container
from typing import NamedTuple

from filelock import AsyncFileLock

from sensorserve.common.backoff import backoff_seconds
from sensorserve.diagnostics.isolated import (
    EVERY_RIVAL,
    FORWARD_ONLY,
    CheckResults,
    run_isolated_async,
)
from sensorserve.diagnostics.report import Check, Report
from sensorserve.diagnostics.run import make_report
from sensorserve.diagnostics.verdict import NoVerdictError
from sensorserve.extension import Extension, load
from sensorserve.extension.bindings import device_code
from sensorserve.ops.opinfo.table import OPS
from sensorserve.ops.plugins import plugin_modules
from sensorserve.serving.worker import Worker

log = logging.getLogger(__name__)

_POLL_SECONDS = 1
_RETRY_SECONDS = 5, 600  # The first pause after a run with no verdict, and the longest.


class _State(NamedTuple):
    """What the runs so far have found. Any worker can make the next run from it."""

    report: Report | None
    results: dict[str, CheckResults]  # Each process's, by its device and plug-in module.
    wrong_forward: set[tuple[str, str]]
    retries: int = 0
    retry_at: float | None = None  # By `time.monotonic`, which a host's processes share.


class Diagnostics:
    """Keeps the latest diagnostics. Workers share their runs through their common folder.

    `is_used` says whether a model calls an op.
    """

    def __init__(self, extension: Extension, worker: Worker | None) -> None:
        self._extension = extension
        self._worker = worker
        self._file = f"report-{extension.backend}.json"
        self._mtime: int | None = None
        self._task: asyncio.Task[Report] | None = None
        self._state = _State(None, {}, set())
        self.is_used: Callable[[str], bool] = lambda _: False

    @property
    def latest(self) -> Report | None:
        """The report of the last run, if one has ended."""
        return self._state.report

    @property
    def wrong_forward(self) -> set[tuple[str, str]]:
        """Each device and op that failed its forward check. It stays until a later check passes."""
        return self._state.wrong_forward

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
            if mtime != self._mtime and (shared := self._worker.read(self._file, _State)):
                self._state, self._mtime = shared, mtime

    async def run(self) -> None:
        """Follows the other workers' reports, and repeats a run that had no verdict."""
        while True:
            await asyncio.sleep(_POLL_SECONDS)
            with contextlib.suppress(OSError):  # Such as too many open files. It must keep polling.
                self.refresh()
                if self._state.retry_at is not None and time.monotonic() >= self._state.retry_at:
                    self.start(fresh=True)

    async def stop(self) -> None:
        """Ends a run under way."""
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
            self._worker.write(self._file, self._state)
            return report

    async def _run(self, flags: list[str]) -> Report:
        on_gpu = self._extension.kind == "cuda"
        # The CPU comes first, since it serves the most requests.
        on_cpu = await self._run_process(load("cpu"), [FORWARD_ONLY]) if on_gpu else None
        built_in = await self._run_process(self._extension, flags)
        plugins = {m: await self._run_process(self._extension, flags, m) for m in plugin_modules()}
        report = make_report(self._extension, built_in, plugins, on_cpu=on_cpu)
        level = {"failed": logging.ERROR, "degraded": logging.WARNING, "ok": logging.INFO}
        log.log(level[report.status], "Diagnostics: %s. %s", report.status, report.reason or "")
        retries, retry_at = 0, None
        if report.no_verdict:
            retries = self._state.retries + 1
            retry_at = time.monotonic() + backoff_seconds(retries - 1, *_RETRY_SECONDS)
        self._state = self._state._replace(report=report, retries=retries, retry_at=retry_at)
        return report

    async def _run_process(
        self, extension: Extension, flags: list[str], module: str | None = None
    ) -> CheckResults:
        results = await run_isolated_async(extension, *filter(None, [module]), *flags)
        key = f"{extension.kind} {module or ''}"
        earlier = self._state.results.get(key, CheckResults())
        if results.device_closed and module is None:
            results.forward = await self._check_here(
                () if EVERY_RIVAL in flags else earlier.forward
            )
        verdicts = {(extension.kind, name): check.passed for name, check in results.forward.items()}
        wrong = {op for op, passed in verdicts.items() if not passed}
        results, state = results.over(earlier), self._state
        self._state = state._replace(
            results=state.results | {key: results},
            wrong_forward=state.wrong_forward - verdicts.keys() | wrong,
        )
        return results

    async def _check_here(self, decided: Container[str]) -> dict[str, Check]:
        """Makes the forward checks that the models still lack, in this process.

        In exclusive-process mode no other can reach the GPU. An op that no model calls is left
        out, since a crash in it would end the service for nothing.
        """
        from sensorserve.diagnostics.checks import check_forward

        checks = {}
        with contextlib.suppress(NoVerdictError):
            for name, op in OPS.items():
                if self.is_used(name) and name not in decided:
                    checks[name] = await asyncio.to_thread(check_forward, op, device_code.DEVICE)
        return checks
