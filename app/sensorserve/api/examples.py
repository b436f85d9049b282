"""Requests that work on a given model, for its description and for /docs."""

from typing import Any

from sensorserve.inference.served_model import ServedModel
from sensorserve.model.card import Column, ModelCard

# The example's lab value has an asset of its own, so that sending it shifts no real prediction.
_ASSET, _ID = "example", "lab-1"


def typical_row(card: ModelCard) -> dict[str, float]:
    return {column.name: _typical(column) for column in card.inputs}


def typical_history(card: ModelCard) -> dict[str, Any]:
    """Returns the field that a model over time needs beside its `features`."""
    earlier = [list(typical_row(card).values())] * (card.window - 1)
    return {"history": earlier} if earlier else {}


def _typical(column: Column) -> float:
    """Returns the training mean, rounded unless that would leave the training range."""
    rounded = float(f"{column.centre:.5g}")
    below = column.min is not None and rounded < column.min
    above = column.max is not None and rounded > column.max
    return column.centre if below or above else rounded


def parameter_examples(model: ServedModel) -> dict[str, str]:
    return {"name": model.name, "version": model.version, "op": "fused_mlp", "id": _ID}


def body_examples(model: ServedModel) -> dict[str, dict[str, Any]]:
    """Returns titled bodies, by the last word of their route."""
    named, output = typical_row(model.card), model.card.outputs[-1]
    row, history = list(named.values()), typical_history(model.card)
    tensor = {"name": "features", "datatype": "FP32", "shape": [1, len(row)], "data": row}
    lab_value = {"features": named, "measured": {output.name: output.mean}} | history
    record: dict[str, Any] = {
        "asset": _ASSET,
        "time": "2026-01-05T06:00:00Z",
        "period": 60,
        "version": model.version,
    }
    record |= {"features": named, "predictions": {output.name: output.mean}, "quality": "good"}
    return {
        "predict": {
            "A row by name": {"features": [named]} | history,
            "Two rows by position, one with a gap": {"features": [row, [*row[:-1], None]]},
        },
        "observations": {"A lab value": lab_value | {"asset": _ASSET, "id": _ID}},
        "predictions": {"One prediction": {"records": [record]}},
        "correction": {"Limit it": {"asset": _ASSET, "limits": {output.name: output.scale}}},
        "infer": {"One row": {"inputs": [tensor]}},
    }
