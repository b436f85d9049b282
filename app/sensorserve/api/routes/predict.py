"""The prediction routes."""

from functools import partial
from typing import Any

import orjson
from fastapi import APIRouter, Request, Response

from sensorserve.api.context import LARGE_BYTES
from sensorserve.api.errors import WITH_A_BODY, InvalidError, documented
from sensorserve.api.openapi import body_of
from sensorserve.api.schemas import Prediction, PredictRequest
from sensorserve.api.scoring import is_large, score
from sensorserve.api.state import exchange_of
from sensorserve.codecs.rows import Question, parse_request
from sensorserve.model.predictor import bounds
from sensorserve.model.result import InferenceResult
from sensorserve.serving.catalog import ServedModel

router = APIRouter(tags=["predict"], responses=documented(404, 422, *WITH_A_BODY))

_SHAPES: dict[str, Any] = {"response_model": Prediction, "openapi_extra": body_of(PredictRequest)}


@router.post("/predict", **_SHAPES)
async def predict(request: Request) -> Response:
    """Predicts with the current version of the default model."""
    return await _predict(request)


@router.post("/models/{name}/predict", **_SHAPES)
async def predict_with_model(request: Request, name: str) -> Response:
    """Predicts with the current version of a model."""
    return await _predict(request, name)


@router.post("/models/{name}/versions/{version}/predict", **_SHAPES)
async def predict_with_version(request: Request, name: str, version: str) -> Response:
    """Predicts with one version of a model."""
    return await _predict(request, name, version)


async def _predict(
    request: Request, name: str | None = None, version: str | None = None
) -> Response:
    exchange = exchange_of(request)
    service = exchange.service
    model = service.catalog.find(name, version)
    body = await exchange.read()
    parse = partial(parse_request, body, model.predictor.inputs, service.settings.max_rows)
    readings, question = parse() if len(body) <= LARGE_BYTES else await exchange.in_thread(parse)
    if question.intervals and model.card.margins is None:
        message = f"{model.name} was imported, so it has no calibrated intervals"
        raise InvalidError(("intervals",), "not_calibrated", message)
    answers = await score(exchange, model, readings)
    write = partial(encode, model, answers, question)
    content = await exchange.in_thread(write) if is_large(answers) else write()
    return exchange.reply(content, "application/json")


def encode(model: ServedModel, answers: InferenceResult, question: Question[Any]) -> bytes:
    predictor = model.predictor
    predictions, adapted = model.correct(answers.predictions, question.asset)
    content: dict[str, Any] = {
        "model": model.name,
        "version": model.version,
        "outputs": predictor.outputs,
        "predictions": predictions,  # orjson writes NaN as null.
    }
    if predictions is not answers.predictions:
        content["raw"] = answers.predictions
    if question.intervals and (margins := predictor.margins(answers, adapted)) is not None:
        content["lower"], content["upper"] = bounds(predictions, margins)
    content["quality"], content["flags"] = answers.quality_names(), answers.flags(predictor.inputs)
    return orjson.dumps(content, option=orjson.OPT_SERIALIZE_NUMPY)
