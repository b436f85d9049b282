"""Matches OPC UA's data types to a model's columns, and reads the names of enumerations."""

import math
from collections.abc import Collection, Sequence

import numpy as np
from asyncua import Client, ua

from sensorserve.model.card import Column

_TYPE = ua.VariantType
_FLOATS = _TYPE.Float, _TYPE.Double
_INTEGERS = {
    **{_TYPE.SByte: "int8", _TYPE.Byte: "uint8"},
    **{kind: kind.name.lower() for kind in _TYPE if "Int" in kind.name},
}
_NUMBERS = *_FLOATS, *_INTEGERS
_WRITABLE = {kind.value: kind for kind in (*_NUMBERS, _TYPE.String)}


def variant_type(data_type: ua.NodeId) -> ua.VariantType | None:
    """Returns a node's type, if it is a number or a String."""
    return None if data_type.NamespaceIndex else _WRITABLE.get(data_type.Identifier)


def node_types(
    output: tuple[Column, str] | None, *, has_status: bool
) -> tuple[Collection[ua.VariantType], str]:
    """Returns the types that the node of a column and a suffix may have, and their description."""
    if output is None:  # The model is not known yet.
        return _WRITABLE.values(), "a number or a String"
    column, suffix = output
    if suffix == "_quality" or (column.type == "integer" and has_status):
        return _NUMBERS, "a number"
    if column.labels:
        return [_TYPE.String], "a String"
    why = ", since an integer cannot show a bad value without its status" * column.is_discrete
    return _FLOATS, f"a Float or a Double{why}"


def node_holds(kind: ua.VariantType, value: float | str) -> bool:
    """Returns whether a node of this type holds the value. A whole number must stay exact."""
    if isinstance(value, str) or kind == _TYPE.String:
        return isinstance(value, str) and kind == _TYPE.String
    if kind in _INTEGERS:
        limits = np.iinfo(_INTEGERS[kind])
        return isinstance(value, int) and limits.min <= value <= limits.max
    return isinstance(value, float) or kind == _TYPE.Double or int(np.float32(value)) == value


def as_variant(value: float | str | None, kind: ua.VariantType) -> ua.Variant:
    """Returns a value in a node's type. None becomes NaN, 0 or empty text."""
    if kind in _FLOATS:
        return ua.Variant(math.nan if value is None else float(value), kind)
    return ua.Variant(str(value or "") if kind == _TYPE.String else value or 0, kind)


async def read_enumerations(client: Client, nodes: Sequence[str]) -> dict[str, dict[float, str]]:
    """Returns the names of each node's values, from its enumerated type or its own states."""
    variables = [*map(client.get_node, nodes)]
    types = await client.read_attributes(variables, ua.AttributeIds.DataType)
    owners = []  # For each node, where the names may be.
    for address, variable, result in zip(nodes, variables, types, strict=True):
        if isinstance(data_type := result.Value and result.Value.Value, ua.NodeId):
            if (kind := variant_type(data_type)) is None or kind in _INTEGERS:
                owners.append((address, variable.nodeid))
            if kind is None:
                owners.append((address, data_type))
    found: dict[str, dict[float, str]] = {}
    for name in ("EnumStrings", "EnumValues") if owners else ():
        step = ua.RelativePathElement(
            ua.NodeId(ua.ObjectIds.HasProperty), False, True, ua.QualifiedName(name)
        )
        for first in range(0, len(owners), len(nodes)):
            part = owners[first : first + len(nodes)]
            paths = [ua.BrowsePath(owner, ua.RelativePath([step])) for _, owner in part]
            results = await client.uaclient.translate_browsepaths_to_nodeids(paths)
            properties = {
                address: client.get_node(result.Targets[0].TargetId)
                for (address, _), result in zip(part, results, strict=True)
                if result.Targets
            }
            lists = await client.read_values(properties.values()) if properties else []
            found |= dict(zip(properties, map(_names, lists), strict=True))
    return found


def _names(entries: object) -> dict[float, str]:
    names: dict[float, str] = {}
    for i, entry in enumerate(entries if isinstance(entries, list) else ()):
        if isinstance(entry, ua.EnumValueType):
            names[int(entry.Value)] = entry.DisplayName.Text or ""
        elif isinstance(entry, ua.LocalizedText):
            names[i] = entry.Text or ""
    return names
