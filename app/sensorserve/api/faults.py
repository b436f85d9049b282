"""Says where and why a body was refused. It never quotes a value, and only the start of a key."""

import difflib
import json
import math
from typing import Any

from sensorserve.api.errors import InvalidError, Place

_FIELDS = ["features", "intervals"]
_KINDS = {bool: "true or false", str: "text", list: "a list", dict: "an object"}


def explain(body: bytes) -> InvalidError:
    """Parses again with a lenient parser, which lets NaN and 1e999 through to be located."""
    try:
        document = json.loads(body.decode(), parse_int=float)
    except UnicodeDecodeError as error:
        return InvalidError((), "json_invalid", f"The body is not UTF-8 at byte {error.start}")
    except RecursionError:
        return InvalidError((), "json_invalid", "The body is nested more than three levels deep")
    except json.JSONDecodeError as error:
        where = f"line {error.lineno}, column {error.colno}"
        return InvalidError((), "json_invalid", f"The body is not JSON: {error.msg} at {where}")
    if not isinstance(document, dict):
        return InvalidError((), "dict_type", 'The body must be an object: {"features": [...]}')
    for key in document:
        if key not in _FIELDS:
            return unknown_key((), key, _FIELDS, "field")
    if not isinstance(document.get("intervals", False), bool):
        return InvalidError(("intervals",), "bool_type", "intervals must be true or false")
    if "features" not in document:
        return InvalidError(("features",), "missing", "features is required")
    features = document["features"]
    if not isinstance(features, list | dict):
        return InvalidError(("features",), "list_type", "features must be a row or a list of rows")
    fault = _bad_reading(features, ("features",), rows_allowed=isinstance(features, list))
    return fault or InvalidError((), "json_invalid", "The body has a bad escape or a repeated key")


def unknown_key(place: Place, key: str, known: list[str], noun: str) -> InvalidError:
    key = _printable(key)
    folded = {name.casefold(): name for name in known}
    nearest = folded[difflib.get_close_matches(key.casefold(), folded, n=1, cutoff=0)[0]]
    message = f"There is no {noun} {key!r}; the nearest is {nearest!r}"
    return InvalidError((*place, key), "extra_forbidden", message)


def _bad_reading(row: Any, place: Place, *, rows_allowed: bool) -> InvalidError | None:
    for key, value in row.items() if isinstance(row, dict) else enumerate(row):
        if value is None or (type(value) is float and math.isfinite(value)):
            continue
        here = (*place, _printable(key) if isinstance(key, str) else key)
        if rows_allowed and isinstance(value, list | dict):
            if fault := _bad_reading(value, here, rows_allowed=False):
                return fault
        elif not isinstance(value, float):
            message = f"A reading must be a number or null, not {_KINDS[type(value)]}"
            return InvalidError(here, "float_type", message)
        elif math.isnan(value):
            return InvalidError(
                here, "finite_number", "NaN is not JSON; send null if it is missing"
            )
        else:
            return InvalidError(here, "finite_number", "A reading must be a finite number")
    return None


def _printable(key: str) -> str:
    return key[:80].encode(errors="replace").decode()  # A lone surrogate cannot be sent back.
