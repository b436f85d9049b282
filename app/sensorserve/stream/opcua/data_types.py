"""Matches OPC UA's data types to a model's columns, and reads the names of enumerations."""

import math
from collections.abc import Collection, Mapping

import numpy as np
from asyncua import ua

from sensorserve.model.card import Column
from sensorserve.stream.opcua.session import Session, good_value

_TYPE = ua.VariantType
_FLOATS = _TYPE.Float, _TYPE.Double
INTEGERS = {
    **{_TYPE.SByte: "int8", _TYPE.Byte: "uint8"},
    **{kind: kind.name.lower() for kind in _TYPE if "Int" in kind.name},
}
_NUMBERS = *_FLOATS, *INTEGERS
_WRITABLE = {kind.value: kind for kind in (*_NUMBERS, _TYPE.String, _TYPE.Boolean)}
HEARTBEAT_TYPES: tuple[Collection[ua.VariantType], str]
HEARTBEAT_TYPES = (*_NUMBERS, _TYPE.Boolean), "a number or a Boolean"


def variant_type(data_type: ua.NodeId) -> ua.VariantType | None:
    """Returns a node's type, if it is a number, a String or a Boolean."""
    return None if data_type.NamespaceIndex else _WRITABLE.get(data_type.Identifier)


def node_types(
    output: tuple[Column, str] | None, *, has_status: bool
) -> tuple[Collection[ua.VariantType], str]:
    """Returns the types that the node of a column and a suffix may have, and their description."""
    if output is None:  # The model is not known yet.
        return (*_NUMBERS, _TYPE.String), "a number or a String"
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
    if kind in INTEGERS:
        limits = np.iinfo(INTEGERS[kind])
        return isinstance(value, int) and limits.min <= value <= limits.max
    if kind == _TYPE.Float and abs(value) > float(np.finfo(np.float32).max):
        return False
    return isinstance(value, float) or kind == _TYPE.Double or int(np.float32(value)) == value


def as_variant(value: float | str | None, kind: ua.VariantType) -> ua.Variant:
    """Returns a value in a node's type. None becomes NaN, 0 or empty text."""
    if kind in _FLOATS:
        return ua.Variant(math.nan if value is None else float(value), kind)
    return ua.Variant(str(value or "") if kind == _TYPE.String else value or 0, kind)


def heartbeat_variant(count: int, kind: ua.VariantType) -> ua.Variant:
    """Returns a counter in a node's type. It wraps to 0 past the largest exact whole number."""
    if kind == _TYPE.Boolean:
        return ua.Variant(count % 2 == 1, kind)
    if kind in INTEGERS:
        return as_variant(count % (np.iinfo(INTEGERS[kind]).max + 1), kind)
    return as_variant(count % 2 ** (24 if kind == _TYPE.Float else 53), kind)


async def read_enumerations(
    session: Session, data_types: Mapping[ua.NodeId, ua.NodeId | None]
) -> dict[ua.NodeId, dict[float, str]]:
    """Returns the names of each node's values, from its enumerated type or its own states."""
    owners = {}  # For each node, where the names may be.
    for node, data_type in data_types.items():
        if data_type is not None and (kind := variant_type(data_type)) in (None, *INTEGERS):
            owners[node] = [node] if kind else [node, data_type]
    has_property = ua.NodeId(ua.ObjectIds.HasProperty)
    paths = [
        ua.BrowsePath(owner, ua.RelativePath([step]))
        for owner in {owner for places in owners.values() for owner in places}
        for name in ("EnumStrings", "EnumValues")
        for step in [ua.RelativePathElement(has_property, False, True, ua.QualifiedName(name))]
    ]
    results = await session.in_batches(
        "MaxNodesPerTranslateBrowsePathsToNodeIds",
        paths,
        session.services.translate_browsepaths_to_nodeids,
    )
    properties = {
        path.StartingNode: result.Targets[0].TargetId
        for path, result in zip(paths, results, strict=True)
        if result.Targets
    }
    lists = map(good_value, await session.read(properties.values()))
    names = dict(zip(properties, map(_names, lists), strict=True))
    return {node: names[o] for node, places in owners.items() for o in places if o in names}


def _names(entries: object) -> dict[float, str]:
    names: dict[float, str] = {}
    for i, entry in enumerate(entries if isinstance(entries, list) else ()):
        if isinstance(entry, ua.EnumValueType):
            names[int(entry.Value)] = entry.DisplayName.Text or ""
        elif isinstance(entry, ua.LocalizedText):
            names[i] = entry.Text or ""
    return names
