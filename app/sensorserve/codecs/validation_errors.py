"""Says where and why a body is invalid. Errors never quote a value, and only the start of a key."""

import codecs
import difflib
import json
import math
import re
from collections.abc import Callable
from typing import Any, TypeVar

import msgspec

from sensorserve.errors import InvalidError, Place

_TYPE_NAMES = {bool: "true or false", str: "text", list: "a list", dict: "an object"}
_NAN = "NaN is not JSON; send null if it is missing"
_Struct = TypeVar("_Struct")


def load_object(
    body: bytes,
    fields: list[str],
    make_object: Callable[..., Any] | None = None,
    instead: str = "features",
) -> dict[str, Any]:
    """Parses a JSON object that has only these `fields`, among them `features` or `instead`.

    NaN and 1e999 are let through, so that a later check can say where they are.
    """
    try:
        document = json.loads(body.decode(), parse_int=float, object_pairs_hook=make_object)
    except UnicodeDecodeError as error:
        raise _not_json(f"is not UTF-8 at byte {error.start}") from None
    except RecursionError:
        raise _not_json("is nested more than four levels deep") from None
    except json.JSONDecodeError as error:
        where = f"line {error.lineno}, column {error.colno}"
        raise _not_json(f"is not JSON: {error.msg} at {where}") from None
    if not isinstance(document, dict):
        raise InvalidError((), "dict_type", 'The body must be an object: {"features": [...]}')
    for key, value in document.items():
        if key not in fields:
            # Other servers call the rows `instances` or `inputs`, so suggest `features`.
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


def diagnose(body: bytes, struct: type[msgspec.Struct], expected: dict[str, str]) -> InvalidError:
    """Finds why a body did not parse as `struct`. `expected` says what each option must be."""
    fields = msgspec.structs.fields(struct)
    try:
        document = load_object(body, [field.name for field in fields])
    except InvalidError as error:
        return error
    if invalid := history_error(document.get("history")):
        return invalid
    baseline = document.get("baseline")
    is_row = isinstance(baseline, list | dict)
    if is_row and (invalid := reading_error(baseline, ("baseline",))):
        return invalid
    for field in fields:
        if not field.required and field.name in document:
            try:
                msgspec.convert(document[field.name], field.type)
            except (msgspec.ValidationError, UnicodeError):
                message = f"{field.name} must be {expected[field.name]}"
                kind = "bool_type" if isinstance(field.default, bool) else "string_type"
                return InvalidError((field.name,), kind, message)
    features = document["features"]
    invalid = reading_error(features, ("features",), depth=2 * isinstance(features, list))
    return invalid or _not_json("has a bad escape or a repeated key")


def decode_struct(body: bytes, struct: type[_Struct]) -> _Struct:
    """Parses a body as `struct`, or raises InvalidError with the place of the bad value."""
    try:
        return msgspec.json.decode(body.removeprefix(codecs.BOM_UTF8), type=struct)
    except msgspec.ValidationError as error:
        what, _, path = str(error).partition(" - at `")
        place = [name or int(index) for name, index in re.findall(r"\.(\w+)|\[(\d+)]", path)]
        what = "It is not one of the allowed values" if what.startswith("Invalid enum") else what
        raise InvalidError(tuple(place), "value_error", printable(what)) from None
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        raise _not_json("is not UTF-8 JSON, or is nested too deeply") from None


def _not_json(problem: str) -> InvalidError:
    return InvalidError((), "json_invalid", f"The body {problem}")


def unknown_key(place: Place, key: str, known: list[str], noun: str) -> InvalidError:
    """Returns the error for an unknown key, which suggests the nearest known one."""
    key = printable(key)
    folded = {name.casefold(): name for name in known}
    nearest = folded[difflib.get_close_matches(key.casefold(), folded, n=1, cutoff=0)[0]]
    message = f"There is no {noun} {key!r}; the nearest is {nearest!r}"
    return InvalidError((*place, key), "extra_forbidden", message)


def reading_error(row: Any, place: Place, depth: int = 0) -> InvalidError | None:
    """Returns the error for the first value that no column takes. Rows nest `depth` lists deep."""
    for key, value in row.items() if isinstance(row, dict) else enumerate(row):
        if (type(value) is float and math.isfinite(value)) or isinstance(value, str | bool | None):
            continue
        inner = (*place, printable(key) if isinstance(key, str) else key)
        if depth and isinstance(value, list | dict):
            if invalid := reading_error(value, inner, (depth - 1) * isinstance(value, list)):
                return invalid
        elif not isinstance(value, float):
            return not_a_number(inner, value)
        else:
            message = _NAN if math.isnan(value) else "A reading must be a finite number"
            return InvalidError(inner, "finite_number", message)
    return None


def not_a_number(place: Place, value: object) -> InvalidError:
    """Returns the error for a reading of another JSON type."""
    message = f"A reading must be a number or null, not {_TYPE_NAMES[type(value)]}"
    return InvalidError(place, "float_type", message)


def history_error(rows: Any) -> InvalidError | None:
    """Returns the error for a `history` that is neither absent nor a list of valid rows."""
    if rows is None:
        return None
    if not isinstance(rows, list) or not all(isinstance(row, list | dict) for row in rows):
        return InvalidError(("history",), "list_type", "history must be a list of rows")
    return reading_error(rows, ("history",), depth=1)


def printable(key: str) -> str:
    """Shortens a key for an error message, and replaces lone surrogates, which are not UTF-8."""
    return key[:80].encode(errors="replace").decode()
