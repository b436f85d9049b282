"""The service's state, and its verdict on its own health."""

import logging
from dataclasses import replace

from sensorserve.diagnostics.report import OpHealth, Report, Status
from sensorserve.diagnostics.run import failures_of
from sensorserve.errors import SensorserveError
from sensorserve.ops.records import OPS
from sensorserve.serving.catalog import NotFoundError
from sensorserve.serving.monitor import Monitor
from sensorserve.serving.startup import deploy
from sensorserve.settings import Settings

log = logging.getLogger(__name__)

# The ops that compiled models call. Only these decide readiness, and only by their forward check.
SERVING_OPS = frozenset({"packed_mlp"})


class NotReadyError(SensorserveError):
    """The service cannot vouch for its answers."""


class Service:
    """Making one loads the kernels, and compiles and checks the models."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self._deployment = deploy(settings)
        self.extension = self._deployment.extension
        self.catalog = self._deployment.catalog
        self.monitor = Monitor(self.extension)
        for problem in self.catalog.problems:
            log.warning("Not serving: %s", problem)
        if self._deployment.failure:
            log.error("No prediction will be served. %s", self._deployment.failure)

    def why_not_ready(self) -> str | None:
        if wrong := SERVING_OPS & self.monitor.wrong_forward:
            return self._deployment.failure or f"{', '.join(wrong)} failed its forward check."
        return self._deployment.failure

    def require_ready(self) -> None:
        if reason := self.why_not_ready():
            raise NotReadyError(reason)

    def status(self) -> tuple[Status, str | None]:
        report = self.monitor.latest
        failures = [
            self._deployment.failure,
            report.reason if report and report.status == "failed" else None,
        ]
        if any(failures):
            return "failed", " ".join(filter(None, failures))
        fallback = self._deployment.fallback
        return "degraded" if fallback else "ok", fallback

    async def report(self, *, fresh: bool = False) -> Report:
        """The diagnostics, with what start-up found folded into their status."""
        report = await self.monitor.report(fresh=fresh)
        status, reason = self.status()
        return replace(report, status=status, reason=reason)

    async def op_report(self, name: str) -> OpHealth:
        if name not in OPS:
            raise NotFoundError(f"There is no op {name[:64]!r}. The ops are {', '.join(OPS)}.")
        report = await self.report()
        if name not in report.ops:  # The diagnostics crashed.
            raise NotReadyError(report.reason)
        failures, fallback = failures_of(name, report.ops[name]), self._deployment.fallback
        if name in SERVING_OPS and self._deployment.failure:
            failures.append(self._deployment.failure)
        return OpHealth(
            **vars(report.ops[name]),
            op=name,
            status="failed" if failures else "degraded" if fallback else "ok",
            reason=" ".join(failures) or fallback,
            device=report.device,
            checked_at=report.checked_at,
        )
