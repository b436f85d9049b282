"""The probes, the diagnostics and the metrics."""

from typing import Any

from fastapi import APIRouter, Depends, Request, Response
from fastapi.responses import PlainTextResponse

from sensorserve.api.access import guard
from sensorserve.api.errors import documented
from sensorserve.api.schemas import Health, Probe, Problem
from sensorserve.api.state import service_of
from sensorserve.diagnostics.report import OpHealth, Report, Status
from sensorserve.serving.gauges import gauges

router = APIRouter(tags=["health"])


def _or_failed(shape: object) -> dict[int | str, dict[str, Any]]:
    return {503: {"model": shape, "description": "The status is failed"}}


def _set_code(response: Response, status: Status) -> None:
    response.status_code = 503 if status == "failed" else 200


@router.get("/health/live", responses=documented(503))
async def live(request: Request) -> Probe:
    """Succeeds unless the process must be restarted."""
    service_of(request).require_live()
    return Probe(status="live")


@router.get("/health/ready", responses=documented(503))
async def ready(request: Request) -> Probe:
    """Succeeds while predictions are being served."""
    service_of(request).require_ready()
    return Probe(status="ready")


@router.get("/health", responses=_or_failed(Health))
async def health(request: Request, response: Response) -> Health:
    """A summary. It does not wait for the diagnostics."""
    service = service_of(request)
    status, reason = service.status()
    if problem := service.feedback.problem:
        status = "degraded" if status == "ok" else status
        reason = f"{reason or ''} Predictions use the last offsets. {problem}".strip()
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
    "/health/ops", responses=_or_failed(Report) | documented(403), dependencies=[Depends(guard)]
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
