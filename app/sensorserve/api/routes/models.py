"""The routes that describe the models."""

from datetime import datetime
from typing import Any, Literal

import msgspec
from fastapi import APIRouter, Request
from pydantic import BaseModel, Field

from sensorserve.api.context import service_of
from sensorserve.api.errors import error_responses
from sensorserve.api.examples import example_request
from sensorserve.inference.served_model import ServedModel
from sensorserve.model.card import Accuracy, ColumnType, ModelCard, Provenance, TensorType
from sensorserve.registry.catalog import Versions
from sensorserve.registry.release_record import Action
from sensorserve.serving.service import Service
from sensorserve.serving.shadow import Disagreement, LabErrors, lab_errors, shadow_totals

_MAX_CHANGES = 50


class Quantity(BaseModel):
    """One of a model's inputs or outputs."""

    name: str
    unit: str | None
    min: float | None = Field(description="The lowest value in training, or a limit from `save`")
    max: float | None = Field(description="The highest value in training, or a limit from `save`")
    type: ColumnType
    labels: list[str] | None = Field(description="A category's texts")
    holds: tuple[float, float] | None = Field(description="A reading beyond these is refused")
    missing_values: list[float] = Field(description="Its own sentinels, besides the model's")
    steady: bool = Field(description="Whether it is logged on change, and so is never `frozen`")
    instant: bool = Field(description="Whether a model that averages takes its latest reading")


class ModuleTensor(BaseModel):
    """A tensor that the module takes or gives, which /v2 knows by this name."""

    name: str
    dtype: TensorType
    shape: list[int] = Field(description="After the rows")
    columns: int = Field(description="How many of the inputs or outputs it has, in their order")


class Change(BaseModel, from_attributes=True, coerce_numbers_to_str=True):
    """One entry of a release record's log."""

    time: datetime
    action: Action
    version: str | None
    previous: str | None = Field(description="The version that it replaced")


class Shadow(BaseModel):
    """A version that is scored on the live version's traffic, and how the two compare."""

    version: str
    window: int = Field(description="A request with too little history for this is skipped")
    rows: dict[str, int] = Field(description="How many were scored, dropped, skipped or failed")
    disagreement: dict[str, Disagreement] = Field(description="For each output")
    lab: dict[str, LabErrors] = Field(description="For each output that has lab values")


class Release(BaseModel):
    """A model's release record: its live version, candidates and shadow."""

    live: str | None = Field(description="The version that serves by default")
    candidates: list[str] = Field(description="Newer versions, which are served only by number")
    shadow: Shadow | None
    log: list[Change] = Field(description=f"The latest {_MAX_CHANGES} changes, oldest first")


class SensorChecks(BaseModel):
    """What `check_sensors` covers for this model."""

    history: int = Field(description="How many earlier rows the checks use")
    frozen: list[str] = Field(description="The inputs that are checked for this fault")
    spike: list[str]
    inconsistent: list[str]
    repeats: dict[str, int] = Field(description="More equal readings in a row are frozen")


class Limits(BaseModel):
    """The most that one request may hold."""

    rows: int = Field(description="Including the rows of `history`")
    body_bytes: int
    answers: int = Field(description="Rows or windows, by the limits on results and work")


class Loading(BaseModel):
    """A version that will serve once it has been compiled, checked and given its corrections."""

    name: str
    version: str
    seconds: int = Field(description="How long it has been loading")
    waits_for: str | None = Field(description="A plug-in or its lab values; null while it computes")


class ModelInfo(BaseModel):
    """One version of a model: what it takes and gives, its accuracy, and how it was trained."""

    name: str
    version: str = Field(description="The version that the other fields describe")
    versions: list[str]
    loading: list[Loading] = Field(description="This model's versions that are being loaded")
    failed: dict[str, list[str]] = Field(description="Why each such version failed its checks")
    description: str
    inputs: list[Quantity]
    outputs: list[Quantity]
    input_tensors: list[ModuleTensor] = Field(description="Empty if the module takes one tensor")
    output_tensors: list[ModuleTensor] = Field(description="Empty if it gives one plain matrix")
    output_dtype: Literal["float32", "float64"] = Field(description="Of `predictions` over /v2")
    fill_missing: bool = Field(description="False if the module gets NaN for a missing number")
    accuracy: Accuracy | None
    missing_values: list[float] = Field(description="Sentinel values, which count as null")
    intervals: bool = Field(description="Whether it can give intervals")
    sensor_checks: SensorChecks | None = Field(description="null if the model has no sensor limits")
    window: int = Field(description="Rows needed for one prediction, including the row itself")
    period: float | None = Field(description="Seconds between rows, in training and in a window")
    average: float = Field(description="Seconds over which the model averages the rows it is sent")
    lab_delay: float = Field(description="Seconds by which a lab value's time follows its readings")
    time_zone: str | None = Field(description="Of a file's or a frame's times that have none")
    running_when: list[str] = Field(description="A row that fails one is bad: `not_running`")
    provenance: Provenance | None = Field(description="null unless `train` made the model")
    release: Release | None = Field(description="null if the model has no release record")
    limits: Limits
    verified: bool = Field(description="False for weights that were imported without --verify")
    example: dict[str, Any] = Field(description="A valid prediction request")


class ModelList(BaseModel):
    """Every model, described by its live version, or by its newest if none is live."""

    default: str | None = Field(description="The model behind POST /predict")
    models: list[ModelInfo]
    problems: list[str] = Field(description="Files that are not served or not live, and why")
    loading: list[Loading] = Field(description="A model is in `models` once a version has loaded")


router = APIRouter(tags=["models"])


@router.get("/models")
async def list_models(request: Request) -> ModelList:
    """Describes every model."""
    service = service_of(request)
    catalog = service.models.catalog
    models = [_describe(service, versions.described) for versions in catalog.versions.values()]
    return ModelList(
        default=catalog.default,
        models=models,
        problems=service.problems,
        loading=_describe_loading(service),
    )


@router.get("/models/{name}", responses=error_responses(404, 503))
async def get_model(request: Request, name: str) -> ModelInfo:
    """Describes one model: inputs with units and ranges, outputs, accuracy and a valid request."""
    service = service_of(request)
    return _describe(service, await service.models.describing(name, None))


@router.get("/models/{name}/versions/{version}", responses=error_responses(404, 503))
async def get_model_version(request: Request, name: str, version: str) -> ModelInfo:
    """Describes one version of a model."""
    service = service_of(request)
    return _describe(service, await service.models.find(name, version))


def _describe(service: Service, model: ServedModel) -> ModelInfo:
    versions, settings = service.models.catalog.versions[model.name], service.settings
    return ModelInfo(
        name=model.name,
        version=model.version,
        versions=list(versions.cards),
        loading=[load for load in _describe_loading(service) if load.name == model.name],
        failed={v: card.failed_checks for v, card in versions.cards.items() if card.failed_checks},
        release=_describe_release(service, versions),
        limits=Limits(
            rows=model.row_limit(settings.max_rows),
            answers=service.admission.most_answers(model),
            body_bytes=model.body_limit(settings.max_body_bytes),
        ),
        example=example_request(model.card) | {"intervals": False, "asset": None},
        intervals=model.card.margins is not None,
        sensor_checks=_describe_sensor_checks(model.card),
        **msgspec.to_builtins(model.card),
    )


def _describe_loading(service: Service) -> list[Loading]:
    return [
        Loading(name=v.name, version=v.version, seconds=int(v.seconds), waits_for=v.waits_for)
        for v in service.models.catalog.loading
    ]


def _describe_sensor_checks(card: ModelCard) -> SensorChecks | None:
    if (sensors := card.sensors) is None:
        return None
    frozen, spike, inconsistent = (
        [column.name for column, limit in zip(card.inputs, limits, strict=True) if limit]
        for limits in (sensors.repeats, sensors.steps, sensors.residuals)
    )
    history = card.rows_back(checked=True)
    limits = zip(card.inputs, sensors.repeats, strict=True)
    repeats = {column.name: limit for column, limit in limits if limit and not column.steady}
    return SensorChecks(
        history=history, frozen=frozen, spike=spike, inconsistent=inconsistent, repeats=repeats
    )


def _describe_release(service: Service, versions: Versions) -> Release | None:
    if versions.release is None:
        return None
    live, shadow = versions.live, None
    if live and versions.shadow:
        rows, stats = shadow_totals(service.metrics.counted(), live, versions.shadow)
        lab = lab_errors(*map(service.lab.assets, (live, versions.shadow)))
        version, window = versions.shadow.version, versions.shadow.card.window
        shadow = Shadow(version=version, window=window, rows=rows, disagreement=stats, lab=lab)
    return Release(
        live=live.version if live else None,
        candidates=[v for v in versions.cards if not live or int(v) > int(live.version)],
        shadow=shadow,
        log=[Change.model_validate(change) for change in versions.release.log[-_MAX_CHANGES:]],
    )
