"""The service's verdict on its own health: live, ready, and ok, degraded or failed."""

import asyncio
import logging
import os
import signal
from dataclasses import replace

from sensorserve.diagnostics.report import OpHealth, Report, Status
from sensorserve.diagnostics.run import cpu_failure_messages, failure_messages
from sensorserve.errors import NotFoundError, NotReadyError
from sensorserve.inference.served_model import ServedModel
from sensorserve.ops.opinfo.table import OPS
from sensorserve.ops.plugins import plugin_modules
from sensorserve.serving.diagnostics import Diagnostics
from sensorserve.serving.metrics import Metrics
from sensorserve.serving.reload import Reloader
from sensorserve.serving.startup import Deployment

log = logging.getLogger(__name__)


class Health:
    """Combines what start-up and the diagnostics found. `failure` stops every prediction."""

    def __init__(
        self, deployment: Deployment, models: Reloader, diagnostics: Diagnostics, metrics: Metrics
    ) -> None:
        self.failure, self.is_fatal = deployment.failure, False
        self._deployment, self._models = deployment, models
        self._diagnostics, self._metrics = diagnostics, metrics
        diagnostics.is_used = lambda op: any(model.uses(op) for model in models.catalog)
        if self.failure:
            log.error("No prediction will be served. %s", self.failure)

    def exit_after_fatal_error(self, reason: str) -> None:
        """Fails the probes, answers what it has accepted, and exits so that it is restarted."""
        if not self.is_fatal:
            self.failure, self.is_fatal = reason, True
            log.critical("%s", reason)
            loop = asyncio.get_running_loop()
            loop.call_later(1, os.kill, os.getpid(), signal.SIGTERM)
            loop.call_later(10, os._exit, 1)

    def why_not_ready(self, model: ServedModel | None = None) -> str | None:
        """Returns why this model (by default, any) must not serve. Only ops that it calls count."""
        wrong, plugins = self._diagnostics.wrong_forward, self._deployment.watcher.plugins
        if self.failure or not (wrong or plugins.wrong):
            return self.failure
        models = [model] if model else list(self._models.catalog)
        ops = sorted({*(op for _, op in wrong), *plugins.wrong})
        used = [op for op in ops if any(m.uses(op) for m in models)]
        return " ".join(f"{op} failed its forward check." for op in used) or None

    def require_ready(self, model: ServedModel | None = None) -> None:
        """Raises NotReadyError with the reason that `why_not_ready` gives."""
        if reason := self.why_not_ready(model):
            raise NotReadyError(reason)

    def status(self) -> tuple[Status, str | None]:
        """Returns ok, degraded or failed, with the reason."""
        report = self._diagnostics.latest
        failed_checks = report.reason if report and report.status == "failed" else None
        if reason := " ".join(filter(None, (self.failure, failed_checks))) or self.why_not_ready():
            return "failed", reason
        left_out = [
            f"{name} is served without its path {path}: {checked.problem}."
            for name, model in self._models.catalog.live.items()
            for path, checked in model.report.paths.items()
            if checked.problem
        ]
        reasons = (
            self._deployment.fallback,
            *left_out,
            *self._models.stalled,
            report.reason if report else None,
        )
        degraded = " ".join(filter(None, reasons))
        return "degraded" if degraded else "ok", degraded or None

    async def report(self, *, fresh: bool = False) -> Report:
        """Returns the diagnostics, with what start-up found folded into their status."""
        report = await self._diagnostics.report(fresh=fresh)
        status, reason = self.status()
        rows = self._metrics.rows_by_device()
        models = {
            name: replace(versions.described.report, rows=rows.get(name, {}))
            for name, versions in self._models.catalog.versions.items()
        }
        return replace(report, status=status, reason=reason, models=models)

    async def op_report(self, name: str) -> OpHealth:
        """Returns one op's diagnostics."""
        known = dict.fromkeys(OPS)
        if name in known or plugin_modules():
            report = await self.report()
            known |= dict.fromkeys([*report.ops, *report.forward_only])
        if name not in known:
            raise NotFoundError(f"There is no op {name[:64]!r}. The ops are {', '.join(known)}.")
        if name not in report.ops:  # The diagnostics crashed, or had no verdict.
            raise NotReadyError(report.reason)
        failures = failure_messages(name, report.ops[name])
        fallback = " ".join(filter(None, (self._deployment.fallback, report.no_verdict))) or None
        if on_cpu := report.cpu_ops.get(name):
            failures += cpu_failure_messages({name: on_cpu})
        if self.failure and any(model.uses(name) for model in self._models.catalog):
            failures.append(self.failure)
        return OpHealth(
            **vars(report.ops[name]),
            op=name,
            status="failed" if failures else "degraded" if fallback else "ok",
            reason=" ".join(failures) or fallback,
            device=report.device,
            checked_at=report.checked_at,
        )
