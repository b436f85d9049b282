"""One update of a tag, whatever the protocol."""

import math
from typing import NamedTuple

from sensorserve.model.card import Column
from sensorserve.model.categories import MAX_LABEL_LENGTH, UNKNOWN, label_text


class Reading(NamedTuple):
    """One update of a tag."""

    value: float  # NaN if it is bad, or is no number.
    time: float | None  # From its source, in seconds since 1970.
    is_replayed: bool = False  # It is the server's stored copy, sent because we subscribed.
    has_sample_time: bool = False  # So it may be a new lab value, even if its value is unchanged.
    text: str | None = None  # As it was sent, for a category. None if it is bad.
    local_time: str | None = None  # Its time as written, if that has no zone. `time` assumes UTC.

    def as_value_of(self, column: Column | None) -> float | str:
        """Returns its text for a category, and else its number. NaN is for neither.

        If only the number is among the labels, as 3 is for "3.0" or an enumeration, that is used.
        """
        if column is None or not column.labels:
            return self.value
        for text in (self.text, label_text(self.value)):
            if text and column.index_of(text) != UNKNOWN:
                return text
        text = self.text or label_text(self.value) or ""
        return text if 0 < len(text) <= MAX_LABEL_LENGTH and text.isprintable() else math.nan


def is_missing(value: float | str) -> bool:
    """Returns whether a tag's value is NaN."""
    return not isinstance(value, str) and math.isnan(value)


def finite_number(value: float | str) -> float:
    """Returns the number that a value stands for, or NaN. Devices also write 007 and +1.5."""
    try:
        return number if math.isfinite(number := float(value)) else math.nan
    except (ValueError, OverflowError):
        return math.nan
