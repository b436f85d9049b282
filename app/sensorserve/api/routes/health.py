"""The probes, the diagnostics and the metrics."""

from typing import Any

from fastapi import APIRouter, Depends, Request, Response
from fastapi.responses import PlainTextResponse
from pydantic import BaseModel, Field

from sensorserve.api.access import require_write_access
from sensorserve.api.context import service_of
from sensorserve.api.errors import Problem, documented
from sensorserve.diagnostics.report import OpHealth, Report, Status
from sensorserve.serving.gauges import gauges


class Probe(BaseModel):
    status: str
    live: bool
    ready: bool


class Health(BaseModel):
    status: Status
    reason: str | None
    ready: bool
    device: str
    backend: str
    database: bool = Field(description="Whether lab values can be read and stored")
    workers: int
    threads: int = Field(description="The most that this worker gives a large batch")
    models: list[str]
    checked_at: str | None = Field(description="When the diagnostics last finished")


router = APIRouter(tags=["health"])


def _or_failed(shape: object) -> dict[int | str, dict[str, Any]]:
    return {503: {"model": shape, "description": "The status is failed"}}


def _set_code(response: Response, status: Status) -> None:
    response.status_code = 503 if status == "failed" else 200


@router.get("/health/live", responses=documented(503))
@router.head("/health/live", include_in_schema=False)
async def live(request: Request) -> Probe:
    """Succeeds unless the process must be restarted."""
    service = service_of(request)
    service.require_live()
    return Probe(status="live", live=True, ready=service.why_not_ready() is None)


@router.get("/health/ready", responses=documented(503))
@router.head("/health/ready", include_in_schema=False)
async def ready(request: Request) -> Probe:
    """Succeeds while every model is being served."""
    service_of(request).require_ready()
    return Probe(status="ready", live=True, ready=True)


@router.get("/health", responses=_or_failed(Health))
@router.head("/health", include_in_schema=False)
async def health(request: Request, response: Response) -> Health:
    """A summary. It does not wait for the diagnostics."""
    service = service_of(request)
    status, reason = service.status()
    problem, failures = service.feedback.problem, service.feedback.failures.values()
    stale = (
        f"Predictions use the last offsets. {problem}" if problem else next(iter(failures), None)
    )
    if stale:
        status = "degraded" if status == "ok" else status
        reason = f"{reason or ''} {stale}".strip()
    _set_code(response, status)
    return Health(
        status=status,
        reason=reason,
        ready=service.why_not_ready() is None,
        device=service.extension.kind,
        backend=service.extension.backend,
        database=problem is None,
        workers=service.settings.workers,
        threads=service.threads,
        models=list(service.catalog.versions),
        checked_at=service.monitor.latest.checked_at if service.monitor.latest else None,
    )


@router.get("/health/ops", responses=_or_failed(Report))
async def get_diagnostics(request: Request, response: Response) -> Report:
    """Each op's forward check, gradient check and benchmark. Waits for the first report."""
    report = await service_of(request).report()
    _set_code(response, report.status)
    return report


@router.post(
    "/health/ops",
    responses=_or_failed(Report) | documented(403),
    dependencies=[Depends(require_write_access)],
)
async def run_diagnostics(request: Request, response: Response) -> Report:
    """Runs the diagnostics again, or joins the run under way, and returns its report."""
    report = await service_of(request).report(fresh=True)
    _set_code(response, report.status)
    return report


@router.get("/health/ops/{op}", responses=documented(404) | _or_failed(OpHealth | Problem))
async def get_op_diagnostics(request: Request, response: Response, op: str) -> OpHealth:
    """One op's checks and benchmark. Waits for the first report."""
    report = await service_of(request).op_report(op)
    _set_code(response, report.status)
    return report


@router.get("/metrics", response_class=PlainTextResponse)
def metrics(request: Request) -> Response:
    """Prometheus metrics, summed over the workers."""
    service = service_of(request)
    return Response(service.metrics.render(gauges(service)), media_type="text/plain; version=0.0.4")
