"""The Open Inference Protocol's JSON shapes, for the OpenAPI schema."""

from typing import Literal

from pydantic import BaseModel, Field

from sensorserve.api.schemas import Name


class Error(BaseModel):
    error: str


class Server(BaseModel):
    name: str
    version: str
    extensions: list[str]


class Tensor(BaseModel):
    name: str
    datatype: str
    shape: list[int]


class Metadata(BaseModel):
    name: str
    versions: list[str]
    platform: str
    inputs: list[Tensor]
    outputs: list[Tensor]


class InferInput(BaseModel):
    name: Literal["features"]
    datatype: Literal["FP32", "FP64"]
    shape: list[int] = Field(min_length=2, max_length=2, description="Rows, then inputs")
    data: list[float | None] | list[list[float | None]] = Field(description="null is missing")


class WantedOutput(BaseModel):
    name: Literal["predictions", "quality"]


class InferParameters(BaseModel):
    timeout: int = Field(default=0, ge=0, description="Microseconds; 0 is no limit")
    asset: Name | None = Field(default=None, description="Whose offsets apply")


class InferRequest(BaseModel):
    id: str | None = Field(default=None, max_length=1024)
    parameters: InferParameters = InferParameters()
    inputs: list[InferInput] = Field(min_length=1, max_length=1)
    outputs: list[WantedOutput] | None = Field(default=None, max_length=2)


class InferOutput(Tensor):
    data: list[float | None] = Field(description="Flat. Quality is 0 good, 1 uncertain or 2 bad.")


class InferAnswer(BaseModel):
    model_name: str
    model_version: str
    id: str | None = None
    outputs: list[InferOutput]
