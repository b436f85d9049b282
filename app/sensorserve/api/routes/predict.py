"""The prediction routes."""

from typing import Any

from fastapi import APIRouter, Request, Response
from pydantic import BaseModel, Field

from sensorserve.api.errors import WITH_A_BODY, documented
from sensorserve.api.inference import answer, speaks
from sensorserve.api.openapi import body_of
from sensorserve.codecs.predict_json import PredictionCodec, PredictRequest
from sensorserve.inference.result import FlagCode, Quality


class Flag(BaseModel):
    row: int = Field(description="Counted from 0")
    input: str | None = Field(description="null for short_history, which is about the whole row")
    code: FlagCode


class Prediction(BaseModel):
    model: str
    version: str
    outputs: list[str] = Field(description="The names of each prediction's values")
    predictions: list[list[float | None]] = Field(description="One per row; all null if it is bad")
    raw: list[list[float | None]] = Field(
        default=[], description="The model's own, if a correction applies"
    )
    lower: list[list[float | None]] = Field(default=[], description="Only with intervals")
    upper: list[list[float | None]] = Field(default=[], description="Only with intervals")
    baseline: list[float | None] = Field(default=[], description="With explain: its prediction")
    contributions: list[list[list[float | None]]] = Field(
        default=[], description="With explain: [rows, outputs, inputs]"
    )
    note: str = Field(default="", description="Only if the asset has no lab values, or stale ones")
    quality: list[Quality] = Field(
        description="uncertain: the row has a flag. bad: there is no usable answer."
    )
    flags: list[Flag]


router = APIRouter(tags=["predict"], responses=documented(404, 422, *WITH_A_BODY))

_CODEC = PredictionCodec()
_SHAPES: dict[str, Any] = {"response_model": Prediction, "openapi_extra": body_of(PredictRequest)}


@router.post("/predict", **_SHAPES)
@speaks(_CODEC)
async def predict(request: Request, response: Response) -> Response:
    """Predicts with the current version of the default model."""
    return await answer(request, response, _CODEC)


@router.post("/models/{name}/predict", **_SHAPES)
@speaks(_CODEC)
async def predict_with_model(request: Request, response: Response, name: str) -> Response:
    """Predicts with the current version of a model."""
    return await answer(request, response, _CODEC, name)


@router.post("/models/{name}/versions/{version}/predict", **_SHAPES)
@speaks(_CODEC)
async def predict_with_version(
    request: Request, response: Response, name: str, version: str
) -> Response:
    """Predicts with one version of a model."""
    return await answer(request, response, _CODEC, name, version)
