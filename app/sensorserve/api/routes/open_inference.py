"""The Open Inference Protocol's routes, which KServe and tritonclient use."""

import asyncio
from functools import partial
from typing import Any

from fastapi import APIRouter, Request, Response

from sensorserve import __version__
from sensorserve.api.context import LARGE_BYTES
from sensorserve.api.errors import WITH_A_BODY, TooSlowError, documented
from sensorserve.api.openapi import body_of
from sensorserve.api.schemas import Probe
from sensorserve.api.scoring import is_large, score
from sensorserve.api.state import exchange_of, service_of
from sensorserve.api.v2_schemas import Error, InferAnswer, InferRequest, Metadata, Server, Tensor
from sensorserve.codecs.open_inference import HEADER, encode_inference, parse_inference

_errors = partial(documented, shape=Error)
router = APIRouter(tags=["Open Inference Protocol"])
inference = APIRouter(responses=_errors(400, 404, *WITH_A_BODY))
_SHAPES: dict[str, Any] = {"response_model": InferAnswer, "openapi_extra": body_of(InferRequest)}
_MODEL, _VERSION = "/v2/models/{name}", "/v2/models/{name}/versions/{version}"


@router.get("/v2")
@router.get("/v2/", include_in_schema=False)
async def v2_server() -> Server:
    """Describes the server."""
    return Server(name="sensorserve", version=__version__, extensions=["binary_tensor_data"])


@router.get("/v2/health/live", responses=_errors(503))
async def v2_live(request: Request) -> Probe:
    """Succeeds unless the process must be restarted."""
    service_of(request).require_live()
    return Probe(status="live")


@router.get("/v2/health/ready", responses=_errors(503))
async def v2_ready(request: Request) -> Probe:
    """Succeeds while predictions are being served."""
    service_of(request).require_ready()
    return Probe(status="ready")


@router.get(f"{_MODEL}/ready", responses=_errors(404, 503))
async def v2_model_ready(request: Request, name: str) -> Probe:
    """Succeeds while the model is being served."""
    service_of(request).catalog.find(name)
    return await v2_ready(request)


@router.get(f"{_VERSION}/ready", responses=_errors(404, 503))
async def v2_version_ready(request: Request, name: str, version: str) -> Probe:
    """Succeeds while that version is being served."""
    service_of(request).catalog.find(name, version)
    return await v2_ready(request)


@router.get(_MODEL, responses=_errors(404))
async def v2_model(request: Request, name: str) -> Metadata:
    """Describes a model's tensors."""
    return _describe(request, name, None)


@router.get(_VERSION, responses=_errors(404))
async def v2_version(request: Request, name: str, version: str) -> Metadata:
    """Describes one version's tensors."""
    return _describe(request, name, version)


@inference.post(f"{_MODEL}/infer", **_SHAPES)
async def v2_infer(request: Request, name: str) -> Response:
    """Predicts. The tensors may also be binary, after the JSON."""
    return await _infer(request, name, None)


@inference.post(f"{_VERSION}/infer", **_SHAPES)
async def v2_infer_with_version(request: Request, name: str, version: str) -> Response:
    """Predicts with one version of a model."""
    return await _infer(request, name, version)


router.include_router(inference)


def _describe(request: Request, name: str, version: str | None) -> Metadata:
    catalog = service_of(request).catalog
    card = catalog.find(name, version).card
    return Metadata(
        name=name,
        versions=list(catalog.versions[name]),
        platform="sensorserve",
        inputs=[Tensor(name="features", datatype="FP32", shape=[-1, len(card.inputs)])],
        outputs=[
            Tensor(name="predictions", datatype="FP32", shape=[-1, len(card.outputs)]),
            Tensor(name="quality", datatype="UINT8", shape=[-1]),
        ],
    )


async def _infer(request: Request, name: str, version: str | None) -> Response:
    exchange = exchange_of(request)
    service = exchange.service
    model = service.catalog.find(name, version)
    body, header = await exchange.read(), exchange.headers.get(HEADER.encode())
    parse = partial(
        parse_inference, body, header, len(model.card.inputs), service.settings.max_rows
    )
    # Binary tensors only need converting, so several times as many bytes are still quick.
    short_json = header is not None and len(header) <= 4
    quick = len(body) <= LARGE_BYTES * (4 if short_json else 1)
    readings, asked = parse() if quick else await exchange.in_thread(parse)
    try:
        async with asyncio.timeout(asked.parameters.timeout / 1e6 or None):
            answers = await score(exchange, model, readings)
    except TimeoutError:
        raise TooSlowError("There was no answer within parameters.timeout.") from None
    encode = partial(encode_inference, model, asked, answers)
    quick = all(asked.wanted().values()) or not is_large(answers)
    content, headers = encode() if quick else await exchange.in_thread(encode)
    return exchange.reply(
        content, "application/octet-stream" if headers else "application/json", headers
    )
