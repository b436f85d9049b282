"""The routes that describe the models."""

from datetime import datetime
from typing import Any

import msgspec
from fastapi import APIRouter, Request
from pydantic import BaseModel, Field

from sensorserve.api.context import service_of
from sensorserve.api.errors import documented
from sensorserve.api.examples import typical_history, typical_row
from sensorserve.inference.served_model import ServedModel
from sensorserve.model.card import ModelCard
from sensorserve.registry.catalog import Versions
from sensorserve.registry.release_record import Action
from sensorserve.serving.lab.shadow_errors import LabErrors, lab_errors
from sensorserve.serving.service import Service
from sensorserve.serving.shadow import Disagreement, shadow_totals

_LOGGED = 50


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


class Change(BaseModel):
    time: datetime
    action: Action
    version: str | None
    previous: str | None = Field(description="What it took the place of")


class Shadow(BaseModel):
    version: str
    window: int = Field(description="A request with too little history for this is skipped")
    rows: dict[str, int] = Field(description="How many were scored, dropped, skipped or failed")
    disagreement: dict[str, Disagreement] = Field(description="For each output")
    lab: dict[str, LabErrors] = Field(description="For each output that has lab values")


class Release(BaseModel):
    live: str | None = Field(description="The version in service")
    candidates: list[str] = Field(description="Newer versions, which are served only by number")
    shadow: Shadow | None
    log: list[Change] = Field(description=f"The latest {_LOGGED} changes, oldest first")


class SensorChecks(BaseModel):
    history: int = Field(description="The earlier rows that they use")
    frozen: list[str] = Field(description="The inputs that each check covers")
    spike: list[str]
    inconsistent: list[str]


class Limits(BaseModel):
    rows: int = Field(description="In one request, with its history")
    body_bytes: int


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
    sensor_checks: SensorChecks | None = Field(description="null if it has no limits for them")
    window: int = Field(description="The rows that each answer needs, its own included")
    period: float | None = Field(description="Seconds between the training rows, and a window's")
    average: float = Field(description="Seconds over which each training row was averaged")
    lab_delay: float = Field(description="Seconds by which a lab value's time follows its readings")
    time_zone: str | None = Field(description="The zone of training times that had none")
    running_when: list[str] = Field(description="Conditions that every training row's inputs met")
    provenance: Provenance | None = Field(description="How `train` made it")
    release: Release | None = Field(description="null while the newest version serves by itself")
    limits: Limits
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
    models = [_describe(service, own.shown) for own in catalog.versions.values()]
    return ModelList(default=catalog.default, models=models, problems=service.problems)


@router.get("/models/{name}", responses=documented(404))
async def get_model(request: Request, name: str) -> ModelInfo:
    """Describes one model: inputs with units and ranges, outputs, accuracy and a valid request."""
    service = service_of(request)
    return _describe(service, await service.describing(name, None))


@router.get("/models/{name}/versions/{version}", responses=documented(404))
async def get_model_version(request: Request, name: str, version: str) -> ModelInfo:
    """Describes one version of a model."""
    service = service_of(request)
    return _describe(service, await service.find(name, version))


def _describe(service: Service, model: ServedModel) -> ModelInfo:
    own, settings = service.catalog.versions[model.name], service.settings
    return ModelInfo(
        name=model.name,
        version=model.version,
        versions=list(own.cards),
        release=_release(service, own),
        limits=Limits(rows=settings.max_rows, body_bytes=settings.max_body_bytes),
        example={"features": [typical_row(model.card)], "intervals": False, "asset": None}
        | typical_history(model.card),
        intervals=model.card.margins is not None,
        sensor_checks=_sensor_checks(model.card),
        **msgspec.to_builtins(model.card),
    )


def _sensor_checks(card: ModelCard) -> SensorChecks | None:
    if (own := card.sensors) is None:
        return None
    frozen, spike, inconsistent = (
        [column.name for column, limit in zip(card.inputs, limits, strict=True) if limit]
        for limits in (own.repeats, own.steps, own.residuals)
    )
    history = card.rows_back(checked=True)
    return SensorChecks(history=history, frozen=frozen, spike=spike, inconsistent=inconsistent)


def _release(service: Service, own: Versions) -> Release | None:
    if own.release is None:
        return None
    live, shadow = own.current, None
    if live and own.shadow:
        rows, disagreement = shadow_totals(service.metrics.counted(), live, own.shadow)
        lab = lab_errors(*map(service.feedback.assets, (live, own.shadow)))
        version, window = own.shadow.version, own.shadow.card.window
        shadow = Shadow(
            version=version, window=window, rows=rows, disagreement=disagreement, lab=lab
        )
    return Release(
        live=live.version if live else None,
        candidates=[each for each in own.cards if not live or int(each) > int(live.version)],
        shadow=shadow,
        log=[
            Change(
                time=c.time, action=c.action, version=_text(c.version), previous=_text(c.previous)
            )
            for c in own.release.log[-_LOGGED:]
        ],
    )


def _text(version: int | None) -> str | None:
    return None if version is None else str(version)
