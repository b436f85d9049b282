"""The routes that report each asset's correction and alarms, and that control it."""

import time
from datetime import datetime

from fastapi import APIRouter, Request
from msgspec.structs import asdict
from pydantic import BaseModel, Field

from sensorserve.api.context import RequestContext, service_of
from sensorserve.api.errors import error_responses
from sensorserve.api.openapi import write_route
from sensorserve.api.routes.queries import Asset, Version
from sensorserve.codecs.codec import LARGE_BYTES
from sensorserve.codecs.controls import ControlRequest, parse_controls
from sensorserve.feedback.correction.drift import Drift, Residual, SensorChange
from sensorserve.feedback.observation import Step
from sensorserve.inference.pipeline import no_lab_values


class Controls(BaseModel):
    """What an operator has set for an asset's correction."""

    limits: dict[str, float] = Field(description="The largest size of each output's correction")
    frozen: datetime | None = Field(description="Values that came after this are not applied")
    reset: datetime | None = Field(description="Samples from before this are not applied")
    earlier_resets: list[datetime] = Field(description="`undo_reset` goes back to the last of them")
    confirmed_steps: list[Step]
    stale_after: float | None = Field(description="Seconds; if null, it is estimated")
    lab_delay: float | None = Field(description="Seconds; if null, it is estimated")
    check_sensors: bool = Field(description="Whether a sample must pass the sensor checks")


class AssetControls(Controls):
    """An asset's controls after a change."""

    asset: str


class AssetDrift(BaseModel):
    """One asset's correction and alarms."""

    alarm: bool
    sensor_change: SensorChange | None = Field(description="The alarm on a lasting change")
    outputs: dict[str, Drift]
    controls: Controls
    residuals: dict[str, list[Residual]] | None = Field(
        description="The latest, as measured minus raw. Only for an asset that the query names."
    )


class ModelDrift(BaseModel):
    """The corrections and alarms of one version's assets."""

    model: str
    version: str
    alarm: bool
    assets: dict[str, AssetDrift]
    note: str | None = Field(description="Why it may be incomplete, or lacks the asset asked for")


router = APIRouter(
    tags=["lab values"], prefix="/models/{name}", responses=error_responses(404, 422)
)


@router.get("/drift")
async def get_drift(
    request: Request, name: str, asset: Asset = None, version: Version = None
) -> ModelDrift:
    """Reports each asset's offsets, recent errors, coverage and alarms, without the database."""
    service, now, assets = service_of(request), time.time(), {}
    model = await service.models.describing(name, version)
    for asset_name, state in sorted(service.lab.assets(model).copy().items()):
        if not asset or asset == asset_name:
            outputs = state.drift_at(now)
            assets[asset_name] = AssetDrift(
                alarm=bool(state.alarms_at(now)),
                sensor_change=state.sensor_change,
                outputs=outputs,
                controls=Controls(**asdict(state.controls)),
                residuals=state.residuals if asset else None,
            )
    alarm, note = any(report.alarm for report in assets.values()), None
    if problem := service.lab.problem:
        note = f"This may be out of date, or incomplete. {problem}"
    elif asset and not assets:
        note = no_lab_values(asset)
    return ModelDrift(model=name, version=model.version, alarm=alarm, assets=assets, note=note)


@router.patch("/correction", **write_route(ControlRequest))
async def control_correction(request: Request, name: str) -> AssetControls:
    """Limits, freezes or resets one asset's correction, or confirms a step. No value is lost."""
    service = service_of(request)
    model = service.models.catalog.versions_of(name).described

    def waiting_steps(asset: str) -> list[Step]:
        state = service.lab.assets(model).get(asset)
        return [d.waiting_step for d in state.drift.values() if d.waiting_step] if state else []

    body = await RequestContext(request).read_body(LARGE_BYTES)
    zone = service.settings.zone_or(model.card.time_zone)
    asset, change = parse_controls(body, model.card, zone, waiting_steps)
    return AssetControls(asset=asset, **asdict(await service.lab.control(name, asset, change)))
