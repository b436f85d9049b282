"""The route that reports each asset's offsets and alarms."""

from fastapi import APIRouter, Request
from pydantic import BaseModel, Field

from sensorserve.api.context import service_of
from sensorserve.api.errors import documented
from sensorserve.api.routes.queries import Asset, Version
from sensorserve.feedback.replay import Drift, Residual


class AssetDrift(BaseModel):
    alarm: bool
    outputs: dict[str, Drift]
    residuals: dict[str, list[Residual]] | None = Field(
        description="The latest, as measured minus raw. Only for an asset that the query names."
    )


class ModelDrift(BaseModel):
    model: str
    version: str
    alarm: bool
    assets: dict[str, AssetDrift]


router = APIRouter(tags=["lab values"], prefix="/models/{name}", responses=documented(404, 422))


@router.get("/drift")
async def get_drift(
    request: Request, name: str, asset: Asset = None, version: Version = None
) -> ModelDrift:
    """Each asset's offsets, recent errors, interval coverage and alarms. It needs no database."""
    service = service_of(request)
    model = await service.describing(name, version)
    assets = {
        key: AssetDrift(
            alarm=any(drift.alarm for drift in state.drift.values()),
            outputs=state.drift,
            residuals=state.residuals if asset else None,
        )
        for key, state in sorted(model.assets.copy().items())
        if not asset or asset == key
    }
    alarm = any(each.alarm for each in assets.values())
    return ModelDrift(model=name, version=model.version, alarm=alarm, assets=assets)
