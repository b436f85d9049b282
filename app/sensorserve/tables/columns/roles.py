"""Decides which columns can be inputs, and finds values that may stand for a failed reading."""

import re

import numpy as np

from sensorserve.common.arrays import Float64Array, Mask
from sensorserve.tables.table import Field
from sensorserve.tables.time.numeric import counts_time, is_countdown

TIME_PART = "part of a timestamp"
_COUNTER_NAME = re.compile(
    r"(?i)#|id|index|idx|no\.?|nr\.?|n|record|row|sample|seq|unnamed: 0|__index.*"
)
_DATE_PART = re.compile(r"(?i)year|month|day|hour|minute|second|doy|julian[ _]?day")
_REMARK = re.compile(
    r"(?i)comment|note|remark|annot|descr|analyst|user|operator|method|shift|marker|substituted"
)
_KNOWN_SENTINELS = re.compile(
    r"-?[679]9{2,}(\.9+)?|-99(\.9+)?|-200|-?3276[78]|65535|-?214748364[78]"
)


def is_timestamp(field: Field) -> bool:
    if "time" in (field.kind, field.role):
        return True
    return field.kind == "number" and counts_time(field.name, field.values)


def says_when_or_where(field: Field) -> bool:
    return is_timestamp(field) or why_not_an_input(field) in (TIME_PART, "the asset")


def is_remark(field: Field) -> bool:
    """Returns whether its name says that it describes a value, and does not say whose it is."""
    return bool(_REMARK.search(field.name))


def why_not_an_input(field: Field, used: Mask | None = None) -> str | None:
    """Returns why the column is not an input by default, or None if it is one.

    `used` marks the rows that will be trained on; by default, all.
    """
    if field.role in ("ignored", "asset"):
        return "named by --ignore" if field.role == "ignored" else "the asset"
    if is_timestamp(field):
        return "a countdown" if is_countdown(field.name) and field.kind != "time" else "a timestamp"
    if field.mixed_units:
        return f"in several units: {' and '.join(field.mixed_units)}"
    if field.name in ("asset", "id"):  # As in an export of observations.
        return "a label"
    if field.kind != "number":
        return "empty" if field.kind == "empty" else "text"
    values = field.values.drop_nulls().to_numpy()
    if len(values) and (values == np.floor(values)).all():
        if _DATE_PART.fullmatch(field.name):
            return TIME_PART
        if _is_row_counter(field.name, values):
            return "a row counter"
    rows = field.values if used is None else field.values.filter(used)
    if not rows.count():
        return "empty"
    if rows.min() == rows.max():
        return "constant"
    if 2 * rows.count() < len(rows):
        return "missing in more than half of the rows"
    return None


def _is_row_counter(name: str, values: Float64Array) -> bool:
    steps = np.diff(values)
    if len(steps) > 1 and max((steps == 1).mean(), (steps == -1).mean()) >= 0.9:
        return True
    if len(steps) > 1 and values.min() > 1e9 and (steps > 0).mean() >= 0.98:  # Unix time.
        return True
    return bool(_COUNTER_NAME.fullmatch(name)) and len(np.unique(values)) >= 0.9 * len(values)


def likely_sentinels(field: Field) -> dict[float, int]:
    """Returns the values that probably mean "no reading", each with its count.

    They are extremes of the column that loggers are known to use, or that repeat far from the rest.
    """
    if field.kind != "number":
        return {}
    values, counts = np.unique(field.values.drop_nulls().to_numpy(), return_counts=True)
    found = {}
    for end in (0, -1, 0, -1):  # A column may have two at one end, such as -9999 and -999.
        if not len(values):
            break
        value, count = float(values[end]), int(counts[end])
        rest, rest_counts = np.delete(values, end), np.delete(counts, end)
        gap = abs(value - rest[end]) if len(rest) else np.inf
        spread = float(np.subtract(*np.percentile(rest, [90, 10]))) if len(rest) else 0.0
        if _KNOWN_SENTINELS.fullmatch(f"{value:.10g}") or abs(value) >= 1e30:
            likely = gap > spread or count > 5 * np.median(rest_counts) + 5
        else:
            likely = value != 0 and count >= 3 and len(rest) > 10 and gap > 5 * spread
        if likely:
            found[value] = count
            values, counts = rest, rest_counts
    return found
