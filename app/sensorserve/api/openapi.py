"""Fills the OpenAPI schema with examples that work on the models being served."""

from typing import Any

from sensorserve.api.models import example_request
from sensorserve.serving.catalog import Catalog


def add_examples(schema: dict[str, Any], catalog: Catalog) -> None:
    model = catalog.find(catalog.default or next(iter(catalog.versions)))
    by_name = example_request(model.card)
    row = list(by_name["features"][0].values())
    bodies = {
        "by_name": {"summary": "A row by name", "value": by_name},
        "by_position": {
            "summary": "Two rows by position, one with a missing reading",
            "value": {"features": [row, [*row[:-1], None]]},
        },
    }
    parameters = {"name": model.name, "version": model.version, "op": "fused_mlp"}
    for operations in schema["paths"].values():
        for operation in operations.values():
            for parameter in operation.get("parameters", []):
                parameter["example"] = parameters[parameter["name"]]
            if "requestBody" in operation:
                operation["requestBody"]["content"]["application/json"]["examples"] = bodies
