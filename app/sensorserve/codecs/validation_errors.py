"""Says where and why a body was refused. It never quotes a value, and only the start of a key."""

import difflib
import json
import math
import re
from collections.abc import Callable
from typing import Any, get_args

import msgspec

from sensorserve.errors import InvalidError, Place

_KINDS = {bool: "true or false", str: "text", list: "a list", dict: "an object"}
_TYPES = {bool: "bool_type"}


def load_object(
    body: bytes,
    fields: list[str],
    make_object: Callable[..., Any] | None = None,
    instead: str = "features",
) -> dict[str, Any]:
    """Parses a request with `features`, or that field `instead`.

    It lets NaN and 1e999 through, so they can be located.
    """
    try:
        document = json.loads(body.decode(), parse_int=float, object_pairs_hook=make_object)
    except UnicodeDecodeError as error:
        raise _not_json(f"is not UTF-8 at byte {error.start}") from None
    except RecursionError:
        raise _not_json("is nested more than three levels deep") from None
    except json.JSONDecodeError as error:
        where = f"line {error.lineno}, column {error.colno}"
        raise _not_json(f"is not JSON: {error.msg} at {where}") from None
    if not isinstance(document, dict):
        raise InvalidError((), "dict_type", 'The body must be an object: {"features": [...]}')
    for key, value in document.items():
        if key not in fields:
            # Rows under another server's name, such as `instances`, belong in `features`.
            holds_rows = isinstance(value, list) and "features" not in document
            raise unknown_key((), key, ["features"] if holds_rows else fields, "field")
    if document.get("features") is None and document.get(instead) is not None:
        return {key: value for key, value in document.items() if key != "features"}
    if "features" not in document:
        unless = f", unless there is a {instead}" * (instead != "features")
        raise InvalidError(("features",), "missing", f"features is required{unless}")
    if not isinstance(document["features"], list | dict):
        raise InvalidError(("features",), "list_type", "features must be a row or a list of rows")
    return document


def explain(body: bytes, shape: type[msgspec.Struct]) -> InvalidError:
    """Finds the fault in a body that did not parse as `shape`.

    The description of each optional field begins with what it must be, up to a colon.
    """
    fields = msgspec.structs.fields(shape)
    try:
        document = load_object(body, [field.name for field in fields])
    except InvalidError as error:
        return error
    if fault := bad_history(document.get("history")):
        return fault
    baseline = document.get("baseline")
    if isinstance(baseline, list | dict) and (
        fault := bad_reading(baseline, ("baseline",), rows_allowed=False)
    ):
        return fault
    for field in fields:
        if not field.required and field.name in document:
            try:
                msgspec.convert(document[field.name], field.type)
            except (msgspec.ValidationError, UnicodeError):
                kind, about = get_args(field.type)
                message = f"{field.name} must be {about.description.partition(':')[0]}"
                return InvalidError((field.name,), _TYPES.get(kind, "string_type"), message)
    features = document["features"]
    fault = bad_reading(features, ("features",), rows_allowed=isinstance(features, list))
    return fault or _not_json("has a bad escape or a repeated key")


def struct_error(error: Exception) -> InvalidError:
    """Words msgspec's refusal of a body, and gives its place."""
    if not isinstance(error, msgspec.ValidationError):
        return _not_json("is not UTF-8 JSON, or is nested too deeply")
    what, _, path = str(error).partition(" - at `")
    place = [name or int(index) for name, index in re.findall(r"\.(\w+)|\[(\d+)]", path)]
    what = "It is not one of the allowed words" if what.startswith("Invalid enum") else what
    return InvalidError(tuple(place), "value_error", printable(what))


def _not_json(why: str) -> InvalidError:
    return InvalidError((), "json_invalid", f"The body {why}")


def unknown_key(place: Place, key: str, known: list[str], noun: str) -> InvalidError:
    key = printable(key)
    folded = {name.casefold(): name for name in known}
    nearest = folded[difflib.get_close_matches(key.casefold(), folded, n=1, cutoff=0)[0]]
    message = f"There is no {noun} {key!r}; the nearest is {nearest!r}"
    return InvalidError((*place, key), "extra_forbidden", message)


def bad_reading(row: Any, place: Place, *, rows_allowed: bool) -> InvalidError | None:
    """Returns the error for the first value that is not a finite number or null."""
    for key, value in row.items() if isinstance(row, dict) else enumerate(row):
        if value is None or (type(value) is float and math.isfinite(value)):
            continue
        here = (*place, printable(key) if isinstance(key, str) else key)
        if rows_allowed and isinstance(value, list | dict):
            if fault := bad_reading(value, here, rows_allowed=False):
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


def bad_history(rows: Any) -> InvalidError | None:
    if rows is None:
        return None
    if not isinstance(rows, list) or not all(isinstance(row, list | dict) for row in rows):
        return InvalidError(("history",), "list_type", "history must be a list of rows")
    return bad_reading(rows, ("history",), rows_allowed=True)


def printable(key: str) -> str:
    return key[:80].encode(errors="replace").decode()  # A lone surrogate cannot be sent back.
