"""Categories: columns that people see as text, and that a network sees as an index."""

import math
from collections.abc import Iterable
from numbers import Real

import numpy as np

MAX_LABELS, MAX_LABEL_LENGTH = 100_000, 256
UNKNOWN = -1.0  # The index of a text that is not among the labels.


class Category:
    """Names a column of `sensorserve.save` whose values are labels. The module sees their indices.

    `labels` are in the order of those indices, as an encoder's `classes_` are. A label that is a
    number or a truth value is known by its text, such as "3" or "true".
    """

    def __init__(self, name: str, labels: Iterable[object]) -> None:
        if isinstance(labels, str | bytes | set | frozenset | dict):
            raise TypeError(f"The labels of {name!r} must be a list, ordered by index.")
        texts = [label_text(label) for label in labels]
        self.name, self.labels = name, [text for text in texts if text is not None]
        if len(self.labels) < len(texts):
            raise ValueError(f"A label of {name!r} is None or NaN, which stands for no reading.")
        check_labels(name, self.labels)

    def __repr__(self) -> str:
        return f"Category({self.name!r}, {self.labels!r})"


def check_labels(name: str, labels: list[str]) -> None:
    """Raises ValueError unless the labels are different, and within the limits."""
    if not 1 <= len(set(labels)) == len(labels) <= MAX_LABELS:
        raise ValueError(f"{name!r} needs 1 to {MAX_LABELS:,} labels, all different")
    if not all(0 < len(label) <= MAX_LABEL_LENGTH for label in labels):
        raise ValueError(f"each label of {name!r} needs 1 to {MAX_LABEL_LENGTH} characters")


def label_text(value: object) -> str | None:
    """Returns the text by which a value is matched to a label, or None for None and NaN.

    So 3, 3.0 and "3" are one label. A number is never taken for a label's index.
    """
    if isinstance(value, bool | np.bool_):
        return "true" if value else "false"
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    if isinstance(value, Real) and not isinstance(value, int | np.integer):
        if math.isnan(value):
            return None
        is_exact = float(value).is_integer() and abs(float(value)) < 2**53
        return str(int(float(value))) if is_exact else str(value)
    return None if value is None else str(value)
