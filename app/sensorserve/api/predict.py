"""The prediction routes."""

from typing import Any

import orjson
from fastapi import APIRouter, Request, Response

from sensorserve.api.body import read_body
from sensorserve.api.errors import InvalidError, documented
from sensorserve.api.readings import parse_request
from sensorserve.api.schemas import Prediction
from sensorserve.api.state import service_of

router = APIRouter(tags=["predict"], responses=documented(404, 413, 422, 503))

_SHAPES: dict[str, Any] = {
    "response_model": Prediction,
    "openapi_extra": {
        "requestBody": {
            "required": True,
            "content": {
                "application/json": {"schema": {"$ref": "#/components/schemas/PredictRequest"}}
            },
        }
    },
}


@router.post("/predict", **_SHAPES)
async def predict(request: Request) -> Response:
    """Predicts with the newest version of the default model."""
    return await _predict(request)


@router.post("/models/{name}/predict", **_SHAPES)
async def predict_with_model(request: Request, name: str) -> Response:
    """Predicts with the newest version of a model."""
    return await _predict(request, name)


@router.post("/models/{name}/versions/{version}/predict", **_SHAPES)
async def predict_with_version(request: Request, name: str, version: str) -> Response:
    """Predicts with one version of a model."""
    return await _predict(request, name, version)


async def _predict(
    request: Request, name: str | None = None, version: str | None = None
) -> Response:
    service = service_of(request)
    model = service.catalog.find(name, version)
    body = await read_body(request, service.settings.max_body_bytes)
    service.require_ready()
    predictor = model.predictor
    readings, intervals = parse_request(body, predictor.inputs, service.settings.max_rows)
    if intervals and model.card.margins is None:
        message = f"{model.name} was imported, so it has no calibrated intervals"
        raise InvalidError(("intervals",), "not_calibrated", message)
    answers, bounds = (
        predictor.with_intervals(readings) if intervals else (predictor(readings), None)
    )
    content: dict[str, Any] = {
        "model": model.name,
        "version": model.version,
        "outputs": predictor.outputs,
        "predictions": answers.predictions,  # orjson writes NaN as null.
    }
    if bounds:
        content["lower"], content["upper"] = bounds
    content |= {"quality": answers.quality(), "flags": answers.flags(predictor.inputs)}
    encoded = orjson.dumps(content, option=orjson.OPT_SERIALIZE_NUMPY)
    return Response(encoded, media_type="application/json")
