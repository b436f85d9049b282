"""Completes the OpenAPI schema: bodies that routes parse themselves, the key, and examples."""

from typing import Any

import msgspec
from fastapi import APIRouter, Depends
from fastapi.routing import iter_route_contexts
from pydantic import BaseModel

from sensorserve.api.access import PUBLIC_PATHS, require_write_access
from sensorserve.api.errors import BODY_ERRORS, Error, Problem, error_responses
from sensorserve.api.examples import body_examples, parameter_examples
from sensorserve.registry.catalog import Catalog

_REF = "#/components/schemas/{name}"
_body_schemas: dict[str, Any] = {}  # Of the request bodies and their parts, by name.
_KEY_SCHEMES = {
    "bearer": {"type": "http", "scheme": "bearer"},
    "header": {"type": "apiKey", "in": "header", "name": "X-API-Key"},
}


def request_body(body_type: type[BaseModel | msgspec.Struct]) -> dict[str, Any]:
    """Returns the `openapi_extra` that documents a body which the route parses itself."""
    if issubclass(body_type, BaseModel):
        _body_schemas[body_type.__name__] = body_type.model_json_schema()
    else:
        _body_schemas.update(msgspec.json.schema_components([body_type], ref_template=_REF)[1])
    return {"requestBody": {"required": True, "content": _json_content(body_type)}}


def write_route(body_type: type[BaseModel | msgspec.Struct]) -> dict[str, Any]:
    """Returns the arguments that guard and document a route which stores such a body."""
    return {
        "dependencies": [Depends(require_write_access)],
        "responses": error_responses(403, 409, *BODY_ERRORS),
        "openapi_extra": request_body(body_type),
    }


def complete_schema(
    schema: dict[str, Any], router: APIRouter, catalog: Catalog | None, *, locked: bool
) -> dict[str, Any]:
    """Updates the schema in place, so that its examples fit the models being served now."""
    schema["components"]["schemas"] |= _body_schemas
    our_paths = {route.path_format for route in iter_route_contexts(router.routes)}
    for path, operations in schema["paths"].items():
        for operation in operations.values():
            if locked and path not in PUBLIC_PATHS:
                schema["components"].setdefault("securitySchemes", {}).update(_KEY_SCHEMES)
                operation["security"] = [{name: []} for name in _KEY_SCHEMES]
                operation["responses"]["401"] = {
                    "description": "The API key is absent or wrong",
                    "content": _json_content(Error if path.startswith("/v2") else Problem),
                }
            if catalog is not None and path in our_paths:
                _add_examples(path, operation, catalog)
    return schema


def _json_content(body_type: type) -> dict[str, Any]:
    return {"application/json": {"schema": {"$ref": _REF.format(name=body_type.__name__)}}}


def _add_examples(path: str, operation: dict[str, Any], catalog: Catalog) -> None:
    models = catalog.versions
    model = (models.get(catalog.default or "") or next(iter(models.values()))).described
    for parameter in operation.get("parameters", []):
        if parameter["in"] == "path":
            parameter["example"] = parameter_examples(model).get(parameter["name"])
    if bodies := "requestBody" in operation and body_examples(model).get(path.rpartition("/")[2]):
        examples = {title: {"value": body} for title, body in bodies.items()}
        operation["requestBody"]["content"]["application/json"]["examples"] = examples
