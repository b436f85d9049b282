"""Example requests that work on a given model, for GET /models and for /docs."""

from typing import Any

from sensorserve.inference.served_model import ServedModel
from sensorserve.model.card import Column, ModelCard

# The example's lab value has an asset of its own, so that sending it shifts no real prediction.
_ASSET, _ID = "example", "lab-1"
_MAX_AVERAGED_VALUES = 4096  # With more, the example has no history: clients fetch it often.


def example_request(card: ModelCard) -> dict[str, Any]:
    """Returns a prediction request for one typical row, with `history` if the model needs it."""
    row = {column.name: _typical(column) for column in card.inputs}
    is_long = card.average and card.window * len(row) > _MAX_AVERAGED_VALUES
    history = [list(row.values())] * (0 if is_long else card.window - 1)
    return {"features": [row]} | ({"history": history} if history else {})


def _typical(column: Column) -> float | str | None:
    """Returns the training mean, rounded unless that would leave the training range."""
    if column.is_discrete:
        return column.shown(round(column.centre))
    rounded = float(f"{column.centre:.5g}")
    below = column.min is not None and rounded < column.min
    above = column.max is not None and rounded > column.max
    return column.centre if below or above else rounded


def parameter_examples(model: ServedModel) -> dict[str, str]:
    """Returns an example of each path parameter."""
    return {"name": model.name, "version": model.version, "op": "fused_mlp", "id": _ID}


def body_examples(model: ServedModel) -> dict[str, dict[str, Any]]:
    """Returns example bodies by title, keyed by the last segment of their route's path."""
    request, output = example_request(model.card), model.card.outputs[-1]
    (named,), values = request["features"], {output.name: output.shown(output.mean)}
    row, lab_value = list(named.values()), request | {"features": named, "measured": values}
    tensor = {"name": "features", "datatype": "FP32", "shape": [1, len(row)], "data": row}
    if any(column.is_discrete for column in model.card.inputs):
        tensor |= {"datatype": "BYTES", "data": [*map(str, row)]}
    record = {"asset": _ASSET, "time": "2026-01-05T06:00:00Z", "period": 60, "quality": "good"}
    record |= {"version": model.version, "features": named, "predictions": values}
    return {
        "predict": {
            "A row by name": request,
            "Two rows by position, one reading missing": {"features": [row, [*row[:-1], None]]},
        },
        "observations": {"A lab value": lab_value | {"asset": _ASSET, "id": _ID}},
        "restore": {"The example, once it is withdrawn": {"id": _ID}},
        "predictions": {"One prediction": {"records": [record]}},
        "correction": {
            "Limit the correction": {"asset": _ASSET, "limits": {output.name: output.scale}}
        },
        "infer": {"One row": {"inputs": [tensor]}},
    }
