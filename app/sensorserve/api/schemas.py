"""The JSON shapes in the OpenAPI schema. The prediction routes parse and encode by faster means."""

from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field

from sensorserve.diagnostics.report import Status
from sensorserve.feedback.observation import MAX_NAME
from sensorserve.model.result import FlagCode, Quality

NAME_RULES: dict[str, Any] = {
    "min_length": 1,
    "max_length": MAX_NAME,
    "pattern": r"^[^\x00-\x1f\x7f]*$",
}
Name = Annotated[str, Field(**NAME_RULES)]
Row = Annotated[list[float | None], Field(min_length=1)] | dict[str, float | None]


class PredictRequest(BaseModel):
    model_config = ConfigDict(extra="forbid")

    features: Row | Annotated[list[Row], Field(min_length=1)] = Field(
        description="One row or a list of rows. A row is a list in the model's input order, or an "
        "object with every input's name. null is a missing reading."
    )
    intervals: bool = Field(default=False, description="Also give 90% intervals")
    asset: Name | None = Field(default=None, description="Whose offsets apply")


class Flag(BaseModel):
    row: int = Field(description="Counted from 0")
    input: str
    code: FlagCode


class Prediction(BaseModel):
    model: str
    version: str
    outputs: list[str] = Field(description="The names of each prediction's values")
    predictions: list[list[float | None]] = Field(description="One per row; all null if it is bad")
    raw: list[list[float | None]] = Field(
        default=[], description="The model's own, if an offset applies"
    )
    lower: list[list[float | None]] = Field(default=[], description="Only with intervals")
    upper: list[list[float | None]] = Field(default=[], description="Only with intervals")
    quality: list[Quality] = Field(
        description="uncertain: a reading was missing or outside its training range. "
        "bad: there is no usable answer."
    )
    flags: list[Flag]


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
    example: PredictRequest


class ModelList(BaseModel):
    default: str | None = Field(description="The model behind POST /predict")
    models: list[ModelInfo]
    problems: list[str] = Field(description="Files that are not served or not current, and why")


class Probe(BaseModel):
    status: str


class Health(BaseModel):
    status: Status
    reason: str | None
    ready: bool
    device: str
    backend: str
    database: bool = Field(description="Whether lab values can be read and stored")
    workers: int
    threads: int = Field(description="The most that this worker gives a large batch")
    models: list[str]
    checked_at: str | None = Field(description="When the diagnostics last finished")


class Problem(BaseModel):
    detail: str


class Fault(BaseModel):
    loc: list[str | int]
    msg: str
    type: str


class InvalidRequest(BaseModel):
    detail: list[Fault]
