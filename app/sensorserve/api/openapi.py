"""Completes the OpenAPI schema: bodies that routes parse themselves, the key, and examples."""

from typing import Any

import msgspec
from fastapi import APIRouter
from fastapi.routing import iter_route_contexts
from pydantic import BaseModel

from sensorserve.api.access import OPEN
from sensorserve.api.errors import Error, Problem
from sensorserve.api.examples import body_examples, parameter_examples
from sensorserve.registry.catalog import Catalog

_FOLDER = "#/components/schemas/"
_bodies: dict[str, Any] = {}  # The schemas of the request bodies and of their parts, by name.
_KEYS = {
    "bearer": {"type": "http", "scheme": "bearer"},
    "header": {"type": "apiKey", "in": "header", "name": "X-API-Key"},
}


def body_of(shape: type[BaseModel | msgspec.Struct]) -> dict[str, Any]:
    """Returns the `openapi_extra` of a route whose codec parses this shape."""
    if issubclass(shape, BaseModel):
        _bodies[shape.__name__] = shape.model_json_schema()
    else:
        _bodies.update(msgspec.json.schema_components([shape], ref_template=_FOLDER + "{name}")[1])
    return {"requestBody": {"required": True, "content": _json(shape)}}


def complete_schema(
    schema: dict[str, Any], router: APIRouter, catalog: Catalog | None, *, locked: bool
) -> dict[str, Any]:
    """Updates the schema in place, so that its examples fit the models being served now."""
    schema["components"]["schemas"] |= _bodies
    ours = {route.path_format for route in iter_route_contexts(router.routes)}
    for path, operations in schema["paths"].items():
        for operation in operations.values():
            if locked and path not in OPEN:
                schema["components"].setdefault("securitySchemes", {}).update(_KEYS)
                operation["security"] = [{name: []} for name in _KEYS]
                operation["responses"]["401"] = {
                    "description": "The API key is absent or wrong",
                    "content": _json(Error if path.startswith("/v2") else Problem),
                }
            if catalog is not None and path in ours:
                _add_examples(path, operation, catalog)
    return schema


def _json(shape: type) -> dict[str, Any]:
    return {"application/json": {"schema": {"$ref": _FOLDER + shape.__name__}}}


def _add_examples(path: str, operation: dict[str, Any], catalog: Catalog) -> None:
    usual = catalog.versions.get(catalog.default or "") or next(iter(catalog.versions.values()))
    model = usual.shown
    for parameter in operation.get("parameters", []):
        if parameter["in"] == "path":
            parameter["example"] = parameter_examples(model).get(parameter["name"])
    if bodies := "requestBody" in operation and body_examples(model).get(path.rpartition("/")[2]):
        examples = {title: {"value": body} for title, body in bodies.items()}
        operation["requestBody"]["content"]["application/json"]["examples"] = examples
