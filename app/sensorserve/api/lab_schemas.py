"""The JSON shapes of lab values and drift."""

from datetime import datetime
from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field

from sensorserve.api.schemas import Name, Row
from sensorserve.feedback.replay import Drift, Residual

_Measured = Annotated[float, Field(strict=True, allow_inf_nan=False)]


class ObservationRequest(BaseModel):
    model_config = ConfigDict(extra="forbid")

    features: Row = Field(description="The readings at the time of the sample")
    measured: dict[str, _Measured] = Field(min_length=1, description="Any of the outputs, by name")
    time: datetime | None = Field(
        default=None, description="Of the sample; by default now. Without a zone it is UTC."
    )
    asset: Name | None = None
    id: Name | None = Field(default=None, description="A repeated one counts once")


class Stored(BaseModel):
    id: str
    asset: str
    time: datetime
    features: dict[str, float | None]
    measured: dict[str, float]
    not_applied: dict[str, str] = Field(description="Outputs whose value is not applied, and why")


class Receipt(Stored):
    model: str
    version: str
    duplicate: bool = Field(description="Its id was stored before, so nothing changed")
    applied: bool = Field(description="Whether every value is")
    reason: str | None
    offsets: dict[str, float] = Field(description="What is now added to this asset's predictions")


class Listing(BaseModel):
    observations: list[Stored] = Field(description="The newest first")
    next: str | None = Field(description="Give it as `after` for the next page")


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
