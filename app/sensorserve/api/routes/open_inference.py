"""The Open Inference Protocol's routes, which KServe and tritonclient use."""

from functools import partial
from typing import Any

from fastapi import APIRouter, Request, Response
from pydantic import BaseModel, Field

from sensorserve import __version__
from sensorserve.api.context import service_of
from sensorserve.api.errors import BODY_ERRORS, Error, error_responses
from sensorserve.api.inference import FAST_PATH_CODECS, serve_prediction
from sensorserve.api.openapi import request_body
from sensorserve.api.routes.health import Probe, live, ready
from sensorserve.codecs.open_inference import OpenInferenceCodec
from sensorserve.codecs.tensor_outputs import named_outputs
from sensorserve.codecs.tensors import InferRequest, datatype_of
from sensorserve.model.card import Column, ModelCard, TensorSpec, with_columns


class Server(BaseModel):
    """The server's name, version and protocol extensions."""

    name: str
    version: str
    extensions: list[str]


class Tensor(BaseModel):
    """A tensor's name, type and shape. -1 stands for the number of rows."""

    name: str
    datatype: str
    shape: list[int]
    parameters: dict[str, Any] = Field(default={}, description="In metadata: columns and labels")


class Metadata(BaseModel):
    """A model's versions, and its input and output tensors."""

    name: str
    versions: list[str]
    platform: str
    inputs: list[Tensor]
    outputs: list[Tensor]


class ModelReady(Probe):
    """The result of one model's readiness probe."""

    name: str


class InferOutput(Tensor):
    """An output tensor with its values."""

    data: list[float | str | bool | None] = Field(
        description="Flat. Quality is 0 good, 1 uncertain or 2 bad."
    )


class InferResponse(BaseModel):
    """The output tensors, and the model version that computed them."""

    model_name: str
    model_version: str
    id: str | None = None
    outputs: list[InferOutput]


router = APIRouter(tags=["Open Inference Protocol"])

_errors = partial(error_responses, schema=Error)
_CODEC = OpenInferenceCodec()
_INFER: dict[str, Any] = {
    "response_model": InferResponse,
    "responses": _errors(400, 404, *BODY_ERRORS)
    | {200: {"content": {"application/octet-stream": {}}}},
    "openapi_extra": request_body(InferRequest),
}
_MODEL, _VERSION = "/v2/models/{name}", "/v2/models/{name}/versions/{version}"


@router.get("/v2")
@router.get("/v2/", include_in_schema=False)
async def v2_server() -> Server:
    """Describes the server."""
    return Server(name="sensorserve", version=__version__, extensions=["binary_tensor_data"])


for _probe in (live, ready):
    _path = f"/v2/health/{_probe.__name__}"
    router.get(_path, name=f"v2_{_probe.__name__}", responses=_errors(503))(_probe)
    router.head(_path, include_in_schema=False)(_probe)


@router.get(f"{_MODEL}/ready", responses=_errors(404, 503))
@router.head(f"{_MODEL}/ready", include_in_schema=False)
async def v2_model_ready(request: Request, name: str) -> ModelReady:
    """Succeeds while the model is being served."""
    return await _model_ready(request, name, None)


@router.get(f"{_VERSION}/ready", responses=_errors(404, 503))
@router.head(f"{_VERSION}/ready", include_in_schema=False)
async def v2_version_ready(request: Request, name: str, version: str) -> ModelReady:
    """Succeeds while that version is being served."""
    return await _model_ready(request, name, version)


@router.get(_MODEL, responses=_errors(404))
async def v2_model(request: Request, name: str) -> Metadata:
    """Describes a model's tensors."""
    return await _describe(request, name, None)


@router.get(_VERSION, responses=_errors(404))
async def v2_version(request: Request, name: str, version: str) -> Metadata:
    """Describes one version's tensors."""
    return await _describe(request, name, version)


@router.post(f"{_MODEL}/infer", **_INFER)
async def v2_infer(request: Request, response: Response, name: str) -> Response:
    """Predicts with a model's live version. Binary tensors may follow the JSON."""
    return await serve_prediction(request, response, _CODEC, name)


@router.post(f"{_VERSION}/infer", **_INFER)
async def v2_infer_with_version(
    request: Request, response: Response, name: str, version: str
) -> Response:
    """Predicts with one version of a model."""
    return await serve_prediction(request, response, _CODEC, name, version)


FAST_PATH_CODECS.update(dict.fromkeys((v2_infer, v2_infer_with_version), _CODEC))


async def _model_ready(request: Request, name: str, version: str | None) -> ModelReady:
    service = service_of(request)
    service.health.require_ready(await service.models.find(name, version))
    return ModelReady(name=name, status="ready", live=True, ready=True)


async def _describe(request: Request, name: str, version: str | None) -> Metadata:
    service = service_of(request)
    model = await service.models.describing(name, version)
    card, named = model.card, named_outputs(model.card)
    tensors = [named[tensor.name] for tensor in card.output_tensors]
    texts = [] if tensors else [named[column.name] for column in card.outputs if column.labels]
    return Metadata(
        name=name,
        versions=list(service.models.catalog.versions[name].cards),
        platform="sensorserve",
        inputs=_inputs(card),
        outputs=[
            _tensor("predictions", datatype_of(card.output_dtype), card.outputs),
            Tensor(name="quality", datatype="UINT8", shape=[-1]),
            *(_own_tensor(tensor, card.outputs[columns]) for tensor, columns in tensors + texts),
        ],
    )


def _inputs(card: ModelCard) -> list[Tensor]:
    """Returns the module's own tensors if it has several, and else the matrix of readings."""
    if card.input_tensors:
        return [
            _own_tensor(tensor, card.inputs[at]) for tensor, at in with_columns(card.input_tensors)
        ]
    has_text = any(column.labels for column in card.inputs)
    datatype = "BYTES" if has_text else datatype_of(card.input_dtype)
    names = ["features"] if card.window == 1 else ["features", "history"]
    return [_tensor(name, datatype, card.inputs) for name in names]


def _own_tensor(tensor: TensorSpec, columns: list[Column]) -> Tensor:
    datatype = "BYTES" if any(column.labels for column in columns) else datatype_of(tensor.dtype)
    return _tensor(tensor.name, datatype, columns).model_copy(update={"shape": [-1, *tensor.shape]})


def _tensor(name: str, datatype: str, columns: list[Column]) -> Tensor:
    parameters: dict[str, Any] = {"columns": [column.name for column in columns]}
    if labels := {column.name: column.labels for column in columns if column.labels}:
        parameters["labels"] = labels
    return Tensor(name=name, datatype=datatype, shape=[-1, len(columns)], parameters=parameters)
