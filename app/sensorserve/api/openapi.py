"""Completes the OpenAPI schema: bodies that routes parse themselves, the key, and examples."""

from collections.abc import Iterator
from typing import Any

from fastapi import FastAPI
from pydantic import BaseModel
from pydantic.json_schema import models_json_schema

from sensorserve.api.access import OPEN
from sensorserve.api.routes.models import example_request
from sensorserve.api.schemas import Problem
from sensorserve.api.v2_schemas import Error
from sensorserve.serving.catalog import Catalog
from sensorserve.settings import Settings

_REFERENCE = "#/components/schemas/{model}"
_bodies: dict[str, type[BaseModel]] = {}


def body_of(shape: type[BaseModel]) -> dict[str, Any]:
    """A route's `openapi_extra`."""
    _bodies[shape.__name__] = shape
    return {"requestBody": {"required": True, "content": _json(shape)}}


def complete_schema(app: FastAPI, settings: Settings) -> None:
    generate = app.openapi

    def openapi() -> dict[str, Any]:
        fresh, schema = app.openapi_schema is None, generate()
        if fresh:
            shapes = [(shape, "validation") for shape in _bodies.values()]
            defined = models_json_schema(shapes, ref_template=_REFERENCE)[1]["$defs"]  # type: ignore[arg-type]
            schema["components"]["schemas"] = defined | schema["components"]["schemas"]
            if settings.api_key:
                _add_key(schema)
        _add_examples(schema, app.state.service.catalog)
        return schema

    app.openapi = openapi  # type: ignore[method-assign]


def _json(shape: type[BaseModel]) -> dict[str, Any]:
    return {"application/json": {"schema": {"$ref": _REFERENCE.format(model=shape.__name__)}}}


def _operations(schema: dict[str, Any]) -> Iterator[tuple[str, dict[str, Any]]]:
    return ((path, each) for path, methods in schema["paths"].items() for each in methods.values())


def _add_key(schema: dict[str, Any]) -> None:
    schema["components"]["securitySchemes"] = {
        "bearer": {"type": "http", "scheme": "bearer"},
        "header": {"type": "apiKey", "in": "header", "name": "X-API-Key"},
    }
    for path, operation in _operations(schema):
        if path not in OPEN:
            operation["security"] = [{"bearer": []}, {"header": []}]
            operation["responses"]["401"] = {
                "description": "The API key is absent or wrong",
                "content": _json(Error if path.startswith("/v2") else Problem),
            }


def _add_examples(schema: dict[str, Any], catalog: Catalog) -> None:
    """They work on the models that are being served now."""
    name = catalog.default if catalog.default in catalog.versions else next(iter(catalog.versions))
    model = catalog.find(name)
    by_name = example_request(model.card)
    row = list(by_name["features"][0].values())
    tensor = {"name": "features", "datatype": "FP32", "shape": [1, len(row)], "data": row}
    measured = {output.name: output.mean for output in model.card.outputs[-1:]}
    bodies = {
        "predict": {
            "A row by name": by_name,
            "Two rows by position, one with a gap": {"features": [row, [*row[:-1], None]]},
        },
        "observations": {"A lab value": {"features": by_name["features"][0], "measured": measured}},
        "infer": {"One row": {"inputs": [tensor]}},
    }
    parameters = {"name": model.name, "version": model.version, "op": "fused_mlp", "id": "lab-1"}
    for path, operation in _operations(schema):
        for parameter in operation.get("parameters", []):
            if parameter["in"] == "path":
                parameter["example"] = parameters[parameter["name"]]
        if "requestBody" in operation:
            examples = {k: {"value": body} for k, body in bodies[path.rpartition("/")[2]].items()}
            operation["requestBody"]["content"]["application/json"]["examples"] = examples
