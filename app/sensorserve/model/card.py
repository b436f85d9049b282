"""What a model file says about its network: names, units, scaling, ranges and accuracy."""

from typing import Annotated

import numpy as np
from msgspec import Meta, Struct
from numpy.typing import NDArray


class Column(Struct, frozen=True, kw_only=True):
    """The network sees, or gives, (value - mean) / scale. min and max are the training range."""

    name: Annotated[str, Meta(min_length=1)]
    unit: str | None = None
    mean: float
    scale: Annotated[float, Meta(gt=0)]
    min: float | None = None
    max: float | None = None


class Errors(Struct, frozen=True):
    mae: float
    rmse: float
    bias: float


class Accuracy(Struct, frozen=True):
    """Errors for each output, on rows that the measured network was not fitted to."""

    method: str
    rows: int
    outputs: dict[str, Errors]


class ModelCard(Struct, frozen=True, kw_only=True):
    activation: str
    inputs: Annotated[list[Column], Meta(min_length=1)]
    outputs: Annotated[list[Column], Meta(min_length=1)]
    description: str = ""
    accuracy: Accuracy | None = None

    def __post_init__(self) -> None:
        for columns in (self.inputs, self.outputs):
            if len({column.name for column in columns}) < len(columns):
                raise ValueError("two inputs or two outputs have the same name")


def scaling(columns: list[Column]) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """The columns' means and scales."""
    return np.array([c.mean for c in columns]), np.array([c.scale for c in columns])
