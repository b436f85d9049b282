"""Describes a fitted ensemble: its trees, its columns, and its library's answers."""

import importlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

from numpy.typing import NDArray

from sensorserve.convert.trees.ensemble import Ensemble
from sensorserve.errors import SensorserveError
from sensorserve.model.categories import Category


@dataclass(frozen=True, kw_only=True)
class Source:
    """Holds what one library says of a model. Inputs are known by their positions."""

    library: str
    ensemble: Ensemble
    # The library's own answers: values, or each class's probability. Categories come as codes.
    predict: Callable[[NDArray[Any]], Any]
    names: list[str] | None = None
    # Each category's labels, by code. None means that the library has kept them damaged.
    labels: dict[int, list[str] | None] = field(default_factory=dict)
    # LightGBM keeps the labels of a frame's categories in order, but not which columns had them.
    unplaced_labels: list[list[str]] = field(default_factory=list)
    categorical: frozenset[int] = frozenset()  # The inputs that it was told are categories.
    classes: list[list[str]] = field(default_factory=list)  # A classifier's, for each target.
    ranges: dict[int, tuple[float, float]] = field(default_factory=dict)  # Of the training rows.
    last_codes: dict[int, int] = field(default_factory=dict)  # Of those inputs, in training.
    takes_nan: bool = True
    missing: float | None = None  # The reading that it treats as NaN.
    offset: float = 0  # Added after the link.


def labels_of(name: str, values: Iterable[object]) -> list[str]:
    """Returns the text of each value, or raises ValueError if they cannot be a category's."""
    return Category(name, values).labels


def treelite() -> Any:
    """Imports Treelite, which serving does not need."""
    try:
        return importlib.import_module("treelite")
    except ImportError:
        raise SensorserveError("Reading trees needs the extra: pip install '.[trees]'") from None
