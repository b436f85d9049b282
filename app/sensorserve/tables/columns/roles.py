"""Decides which columns can be inputs."""

import re
from enum import StrEnum

import numpy as np

from sensorserve.common.arrays import Float64Array, Mask
from sensorserve.tables.table import Field
from sensorserve.tables.time.names import COUNTDOWN_IN_NAME
from sensorserve.tables.time.numeric import is_numeric_time

_COUNTER_NAME = re.compile(
    r"(?i)#|id|index|idx|no\.?|nr\.?|n|record|row|sample|seq|unnamed: 0|__index.*"
)
_DATE_PART = re.compile(
    r"(?i)year|month|day|hour|minute|second|millisecond|millitm|doy|julian[ _]?day"
)
_REMARK = re.compile(
    r"(?i)comment|note|remark|annot|descr|analyst|user|operator|method|shift|marker|substituted"
)


class NotAnInput(StrEnum):
    """Why a column is not an input by default. Each value is the wording that users see."""

    IGNORED = "named by --ignore"
    ASSET = "the asset"
    TIMESTAMP = "a timestamp"
    TIME_PART = "part of a timestamp"
    COUNTDOWN = "a countdown"
    ROW_COUNTER = "a row counter"
    LABEL = "a label"
    MIXED_UNITS = "in several units"
    TEXT = "text"
    EMPTY = "empty"
    CONSTANT = "constant"
    MOSTLY_MISSING = "missing in more than half of the rows"


def is_timestamp(field: Field) -> bool:
    """Returns whether the column holds times, as text or as numbers."""
    if "time" in (field.kind, field.role):
        return True
    return field.kind == "number" and is_numeric_time(field.name, field.values)


def is_time_or_asset(field: Field) -> bool:
    """Returns whether the column holds a row's time, a part of that time, or its asset."""
    reason = why_not_an_input(field)
    return is_timestamp(field) or reason in (NotAnInput.TIME_PART, NotAnInput.ASSET)


def is_remark(field: Field) -> bool:
    """Returns whether the column is named like a comment or an operator, and so is no label."""
    return bool(_REMARK.search(field.name))


def why_not_an_input(field: Field, used: Mask | None = None) -> NotAnInput | None:
    """Returns a NotAnInput if the column is not an input by default, and else None.

    `used` marks the rows that will be trained on; by default, all.
    """
    if field.role in ("ignored", "asset"):
        return NotAnInput.IGNORED if field.role == "ignored" else NotAnInput.ASSET
    if is_timestamp(field):
        countdown = COUNTDOWN_IN_NAME.search(field.name) and field.kind != "time"
        return NotAnInput.COUNTDOWN if countdown else NotAnInput.TIMESTAMP
    if field.mixed_units:
        return NotAnInput.MIXED_UNITS
    if field.name in ("asset", "id"):  # As in an export of lab values.
        return NotAnInput.LABEL
    if field.kind != "number":
        return NotAnInput.EMPTY if field.kind == "empty" else NotAnInput.TEXT
    values = field.values.drop_nulls().to_numpy()
    if len(values) and (values == np.floor(values)).all():
        if _DATE_PART.fullmatch(field.name):
            return NotAnInput.TIME_PART
        if _is_row_counter(field.name, values):
            return NotAnInput.ROW_COUNTER
    rows = field.values if used is None else field.values.filter(used)
    if not rows.count():
        return NotAnInput.EMPTY
    if field.doubt:  # Using it asks whether its values hold.
        return None
    if rows.min() == rows.max():
        return NotAnInput.CONSTANT
    return NotAnInput.MOSTLY_MISSING if 2 * rows.count() < len(rows) else None


def describe_exclusion(field: Field, used: Mask | None = None) -> str | None:
    """Returns `why_not_an_input` as text for users, with the units of a column that has several."""
    if (reason := why_not_an_input(field, used)) is NotAnInput.MIXED_UNITS:
        return f"{reason}: {' and '.join(field.mixed_units)}"
    return reason and str(reason)


def _is_row_counter(name: str, values: Float64Array) -> bool:
    steps = np.diff(values)
    if len(steps) > 1 and max((steps == 1).mean(), (steps == -1).mean()) >= 0.9:
        return True
    if len(steps) > 1 and values.min() > 1e9 and (steps > 0).mean() >= 0.98:  # Unix time.
        return True
    return bool(_COUNTER_NAME.fullmatch(name)) and len(np.unique(values)) >= 0.9 * len(values)
