"""Lays a result out as the columns of `sensorserve predict`, for files and frames alike."""

from collections.abc import Iterable
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from sensorserve.model.card import ModelCard
from sensorserve.model.result import FLAG_CODES, InferenceResult

Values = TypeVar("Values")


def number_columns(
    card: ModelCard, result: InferenceResult
) -> list[tuple[str, NDArray[np.float32]]]:
    parts = {"": result.predictions, "_lower": result.lower, "_upper": result.upper}
    return [
        (output.name + suffix, values[:, i])
        for i, output in enumerate(card.outputs)
        for suffix, values in parts.items()
        if values is not None
    ]


def flag_texts(
    card: ModelCard, result: InferenceResult
) -> tuple[NDArray[np.uint32], list[str | None]]:
    """Returns each row's index into a list of texts. The first, None, is for a row with no flag."""
    which, codes = np.zeros(len(result.quality), np.uint32), result.all_flags(len(card.inputs))
    if codes is None or not len(rows := np.flatnonzero(result.quality)):
        return which, [None]
    flagged = np.ascontiguousarray(codes[rows])
    patterns, found = np.unique(flagged.view(f"V{flagged.shape[1]}"), return_inverse=True)
    which[rows], about = found.ravel() + 1, [*(f"{column.name}: " for column in card.inputs), ""]
    texts = (
        "; ".join(about[i] + FLAG_CODES[code] for i, code in enumerate(each) if code) or None
        for each in map(bytes, patterns)
    )
    return which, [None, *texts]


def with_unique_names(columns: Iterable[tuple[str, Values]]) -> dict[str, Values]:
    """Adds an underscore to a name that is already taken."""
    named: dict[str, Values] = {}
    for name, values in columns:
        while name in named:
            name = f"{name}_"
        named[name] = values
    return named
