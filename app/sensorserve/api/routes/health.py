"""The probes, the diagnostics and the metrics."""

from typing import Any, TypeVar

from fastapi import APIRouter, Depends, Request, Response
from fastapi.responses import PlainTextResponse
from pydantic import BaseModel, Field

from sensorserve.api.access import require_write_access
from sensorserve.api.context import service_of
from sensorserve.api.errors import Problem, error_responses
from sensorserve.diagnostics.report import OpHealth, Report, Status
from sensorserve.serving.gauges import gauges


class Probe(BaseModel):
    """The result of a liveness or readiness probe."""

    status: str
    live: bool
    ready: bool


class Health(BaseModel):
    """The service's health. `reason` says why `status` is not ok."""

    status: Status
    reason: str | None
    ready: bool
    device: str
    backend: str
    database: bool = Field(description="Whether lab values can be read and stored")
    workers: int
    threads: int = Field(description="The most compute threads that one batch may use")
    models: list[str]
    checked_at: str | None = Field(description="When the diagnostics last finished")


router = APIRouter(tags=["health"])
_Body = TypeVar("_Body", Health, Report, OpHealth)


def _when_failed(schema: object) -> dict[int | str, dict[str, Any]]:
    return {503: {"model": schema, "description": "The status is failed"}}


def _with_status_code(response: Response, body: _Body) -> _Body:
    response.status_code = 503 if body.status == "failed" else 200
    return body


@router.get("/health/live", responses=error_responses(503))
@router.head("/health/live", include_in_schema=False)
async def live(request: Request) -> Probe:
    """Succeeds unless the process must be restarted."""
    service = service_of(request)
    service.require_live()
    return Probe(status="live", live=True, ready=service.health.why_not_ready() is None)


@router.get("/health/ready", responses=error_responses(503))
@router.head("/health/ready", include_in_schema=False)
async def ready(request: Request) -> Probe:
    """Succeeds while every model is being served."""
    service_of(request).health.require_ready()
    return Probe(status="ready", live=True, ready=True)


@router.get("/health", responses=_when_failed(Health))
@router.head("/health", include_in_schema=False)
async def health(request: Request, response: Response) -> Health:
    """Summarises the service's health, without waiting for the diagnostics."""
    service = service_of(request)
    status, reason = service.health.status()
    lab_problem = next(iter(service.lab.failures.values()), None)
    if outage := service.lab.problem:
        is_loaded = all(map(service.lab.has_loaded, service.models.catalog.live.values()))
        effect = "use the last known corrections" if is_loaded else "are flagged uncorrected"
        lab_problem = f"Predictions {effect}. {outage}"
    if lab_problem:
        status = "degraded" if status == "ok" else status
        reason = f"{reason or ''} {lab_problem}".strip()
    summary = Health(
        status=status,
        reason=reason,
        ready=service.health.why_not_ready() is None,
        device=service.extension.kind,
        backend=service.extension.backend,
        database=outage is None,
        workers=service.settings.workers,
        threads=service.threads,
        models=list(service.models.catalog.versions),
        checked_at=service.diagnostics.latest.checked_at if service.diagnostics.latest else None,
    )
    return _with_status_code(response, summary)


@router.get("/health/ops", responses=_when_failed(Report))
async def get_diagnostics(request: Request, response: Response) -> Report:
    """Reports each op's forward check, gradient check and benchmark, once they have first run."""
    return _with_status_code(response, await service_of(request).health.report())


@router.post(
    "/health/ops",
    responses=_when_failed(Report) | error_responses(403),
    dependencies=[Depends(require_write_access)],
)
async def run_diagnostics(request: Request, response: Response) -> Report:
    """Runs the diagnostics again, or joins the run under way, and returns its report."""
    return _with_status_code(response, await service_of(request).health.report(fresh=True))


@router.get("/health/ops/{op}", responses=error_responses(404) | _when_failed(OpHealth | Problem))
async def get_op_diagnostics(request: Request, response: Response, op: str) -> OpHealth:
    """Reports one op's checks and benchmark, once they have first run."""
    return _with_status_code(response, await service_of(request).health.op_report(op))


@router.get("/metrics", response_class=PlainTextResponse)
def metrics(request: Request) -> Response:
    """Returns the Prometheus metrics, summed over the workers."""
    service = service_of(request)
    return Response(service.metrics.render(gauges(service)), media_type="text/plain; version=0.0.4")
