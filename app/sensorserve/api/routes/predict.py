"""The prediction routes."""

from typing import Any

from fastapi import APIRouter, Request, Response
from pydantic import BaseModel, Field

from sensorserve.api.errors import BODY_ERRORS, error_responses
from sensorserve.api.inference import FAST_PATH_CODECS, serve_prediction
from sensorserve.api.openapi import request_body
from sensorserve.codecs.predict_json import PredictionCodec, PredictRequest
from sensorserve.inference.result import FlagCode, Quality

_Rows = list[list[float | None]]
_Answers = list[list[float | str | None]]


class Flag(BaseModel):
    """Marks a reading, or a whole row, that makes a prediction doubtful."""

    row: int = Field(description="Counted from 0")
    input: str | None = Field(description="null for a flag that is about the whole row")
    code: FlagCode


class Prediction(BaseModel):
    """A prediction and a quality for each row of the request."""

    model: str
    version: str
    outputs: list[str] = Field(description="The names of each prediction's values")
    predictions: _Answers = Field(description="One per row or window; all null if it is bad")
    raw: _Answers = Field(default=[], description="Before the correction, if one applies")
    lower: _Rows = Field(default=[], description="Only with intervals")
    upper: _Rows = Field(default=[], description="Only with intervals")
    baseline: list[float | None] = Field(default=[], description="With explain: its prediction")
    contributions: list[_Rows] = Field(default=[], description="With explain: row, output, input")
    note: str = Field(default="", description="Only if the asset has no lab values, or stale ones")
    quality: list[Quality] = Field(description="uncertain: it has a flag. bad: it has no values.")
    flags: list[Flag]


router = APIRouter(tags=["predict"], responses=error_responses(404, 422, *BODY_ERRORS))

_CODEC = PredictionCodec()
_SCHEMAS: dict[str, Any] = {
    "response_model": Prediction,
    "openapi_extra": request_body(PredictRequest),
}


@router.post("/predict", **_SCHEMAS)
async def predict(request: Request, response: Response) -> Response:
    """Predicts with the live version of the default model."""
    return await serve_prediction(request, response, _CODEC)


@router.post("/models/{name}/predict", **_SCHEMAS)
async def predict_with_model(request: Request, response: Response, name: str) -> Response:
    """Predicts with the live version of a model."""
    return await serve_prediction(request, response, _CODEC, name)


@router.post("/models/{name}/versions/{version}/predict", **_SCHEMAS)
async def predict_with_version(
    request: Request, response: Response, name: str, version: str
) -> Response:
    """Predicts with one version of a model."""
    return await serve_prediction(request, response, _CODEC, name, version)


FAST_PATH_CODECS.update(dict.fromkeys((predict, predict_with_model, predict_with_version), _CODEC))
