"""The routes that describe the models."""

from typing import Any

import msgspec
from fastapi import APIRouter, Request

from sensorserve.api.errors import documented
from sensorserve.api.schemas import ModelInfo, ModelList
from sensorserve.api.state import service_of
from sensorserve.model.card import Column, ModelCard
from sensorserve.serving.catalog import Catalog

router = APIRouter(tags=["models"])


@router.get("/models")
async def list_models(request: Request) -> ModelList:
    """Describes every model."""
    catalog = service_of(request).catalog
    models = [_describe(catalog, name) for name in catalog.versions]
    return ModelList(default=catalog.default, models=models, problems=catalog.problems)


@router.get("/models/{name}", responses=documented(404))
async def get_model(request: Request, name: str) -> ModelInfo:
    """Describes one model: inputs with units and ranges, outputs, accuracy and a valid request."""
    return _describe(service_of(request).catalog, name)


@router.get("/models/{name}/versions/{version}", responses=documented(404))
async def get_model_version(request: Request, name: str, version: str) -> ModelInfo:
    """Describes one version of a model."""
    return _describe(service_of(request).catalog, name, version)


def example_request(card: ModelCard) -> dict[str, Any]:
    return {"features": [{column.name: _typical(column) for column in card.inputs}]}


def _typical(column: Column) -> float:
    """The training mean, rounded unless that would leave the training range."""
    rounded = float(f"{column.mean:.5g}")
    below = column.min is not None and rounded < column.min
    above = column.max is not None and rounded > column.max
    return column.mean if below or above else rounded


def _describe(catalog: Catalog, name: str, version: str | None = None) -> ModelInfo:
    model = catalog.find(name, version)
    return ModelInfo(
        name=name,
        version=model.version,
        versions=list(catalog.versions[name]),
        example=example_request(model.card),  # type: ignore[arg-type]
        intervals=model.card.margins is not None,
        **msgspec.to_builtins(model.card),
    )
