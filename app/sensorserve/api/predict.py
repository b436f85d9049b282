"""The prediction routes."""

from typing import Any

import orjson
from fastapi import APIRouter, Request, Response

from sensorserve.api.body import read_body
from sensorserve.api.errors import documented
from sensorserve.api.readings import parse_readings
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
    names = [column.name for column in model.card.inputs]
    answers = model.predictor(parse_readings(body, names, service.settings.max_rows))
    content = {
        "model": model.name,
        "version": model.version,
        "outputs": [column.name for column in model.card.outputs],
        "predictions": answers.predictions,  # orjson writes NaN as null.
        "quality": answers.quality,
        "flags": answers.flags,
    }
    encoded = orjson.dumps(content, option=orjson.OPT_SERIALIZE_NUMPY)
    return Response(encoded, media_type="application/json")
