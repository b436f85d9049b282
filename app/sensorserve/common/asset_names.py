"""Recognises the names that columns of asset ids have, in files and in frames."""

import re

_ID = r"(?:[\W_]*(?:id|no|nr|num|number|name|key|code|tag|sn|serial))*[\W_]*"
# A column with only such a name may hold a reading of the thing, such as its speed or its state.
_PART = (
    "pump|motor|compressor|boiler|kiln|reactor|inverter|generator|transformer|bearing|battery|meter"
    "|sensor"
)
_PLACE = "line|plant|site|station|building|location"  # One asset has its own id beside these.
_ASSET_NAME = re.compile(
    rf"(?i)(?:\w+[\W_])?(?:asset|engine|machine|device|equipment|turbine|vehicle){_ID}|"
    rf"(?:{_PART}|{_PLACE}|unit|robot|truck|aircraft|vessel|cell|well|node|series|entity|subject"
    rf"|anlage|maschine){_ID}"
)
_ID_NAME = re.compile(r"(?i)(?:unique[\W_]*id|item[\W_]*id|id|uid|serial|sn|vin|esn)" + _ID)


def is_asset_name(name: str) -> bool:
    """Returns whether a column is named as an asset's id is, such as `engine` or `unit_number`."""
    return bool(_ASSET_NAME.fullmatch(name)) or is_id_name(name)


def is_id_name(name: str) -> bool:
    """Returns whether the name only says that it is an id, which may also be a row's."""
    return bool(_ID_NAME.fullmatch(name))


def names_one_asset(name: str) -> bool:
    """Returns whether the name is that of one asset's id, and not of a place that has several."""
    return bool(_ASSET_NAME.fullmatch(name)) and not re.match(f"(?i){_PLACE}", name)


def may_name_reading(name: str) -> bool:
    """Returns whether a sensor might have this name as well as an id, as with `motor`."""
    return bool(re.fullmatch(_PART, name, re.IGNORECASE))
