"""The routes that describe the models."""

from typing import Any

import msgspec
from fastapi import APIRouter, Request
from pydantic import BaseModel, Field

from sensorserve.api.context import service_of
from sensorserve.api.errors import documented
from sensorserve.api.examples import typical_history, typical_row
from sensorserve.serving.catalog import Catalog


class Quantity(BaseModel):
    name: str
    unit: str | None
    min: float | None = Field(description="The lowest value in training")
    max: float | None = Field(description="The highest value in training")


class Errors(BaseModel):
    mae: float
    rmse: float
    bias: float = Field(description="The mean of prediction minus truth")


class Accuracy(BaseModel):
    method: str
    rows: int
    outputs: dict[str, Errors]
    baselines: dict[str, dict[str, Errors]] = Field(description="For `mean` and `linear`")
    without: dict[str, dict[str, Errors]] = Field(description="With each input missing in turn")


class Source(BaseModel):
    name: str
    sha256: str | None = Field(description="null if it was a pipe")


class Provenance(BaseModel):
    files: list[Source]
    first: str | None = Field(description="The time of the first row with a target")
    last: str | None
    filters: list[str]
    command: str
    seed: int
    date: str
    versions: dict[str, str]


class ModelInfo(BaseModel):
    name: str
    version: str = Field(description="The version that the other fields describe")
    versions: list[str]
    description: str
    inputs: list[Quantity]
    outputs: list[Quantity]
    accuracy: Accuracy | None
    missing_values: list[float] = Field(description="Readings that count as null")
    intervals: bool = Field(description="Whether it can give intervals")
    window: int = Field(description="The rows that each answer needs, its own included")
    period: float | None = Field(description="Seconds between the training rows, and a window's")
    provenance: Provenance | None = Field(description="How `train` made it")
    verified: bool = Field(description="False for weights that were imported without --verify")
    example: dict[str, Any] = Field(description="A valid prediction request")


class ModelList(BaseModel):
    default: str | None = Field(description="The model behind POST /predict")
    models: list[ModelInfo]
    problems: list[str] = Field(description="Files that are not served or not current, and why")


router = APIRouter(tags=["models"])


@router.get("/models")
async def list_models(request: Request) -> ModelList:
    """Describes every model."""
    service = service_of(request)
    catalog = service.catalog
    models = [_describe(catalog, name) for name in catalog.versions]
    return ModelList(default=catalog.default, models=models, problems=service.problems)


@router.get("/models/{name}", responses=documented(404))
async def get_model(request: Request, name: str) -> ModelInfo:
    """Describes one model: inputs with units and ranges, outputs, accuracy and a valid request."""
    return _describe(service_of(request).catalog, name)


@router.get("/models/{name}/versions/{version}", responses=documented(404))
async def get_model_version(request: Request, name: str, version: str) -> ModelInfo:
    """Describes one version of a model."""
    return _describe(service_of(request).catalog, name, version)


def _describe(catalog: Catalog, name: str, version: str | None = None) -> ModelInfo:
    model = catalog.find(name, version)
    return ModelInfo(
        name=name,
        version=model.version,
        versions=list(catalog.versions[name]),
        example={"features": [typical_row(model.card)], "intervals": False, "asset": None}
        | typical_history(model.card),
        intervals=model.card.margins is not None,
        **msgspec.to_builtins(model.card) | {"verified": model.card.is_verified},
    )
