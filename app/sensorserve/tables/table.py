"""Defines Table and Field, which hold a file's columns after it is read."""

import difflib
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

import numpy as np
import polars as pl
from numpy.typing import NDArray

from sensorserve.errors import SensorserveError

MAX_COLUMNS = 2000


class TableError(SensorserveError):
    """A file cannot be read, or can be read in more than one way."""


@dataclass(frozen=True, kw_only=True)
class Field:
    """One column. A numeric one's `values` are floats, with null for missing; others stay text."""

    name: str
    header: str  # As the file has it, unit and all.
    unit: str | None
    kind: Literal["number", "time", "text", "empty"]
    values: pl.Series
    words: Mapping[str, int] = field(default_factory=dict)  # Text read as missing, with counts.
    fault: str | None = None  # Why its numbers cannot be trusted. It matters only if it is used.

    def numbers(self) -> NDArray[np.float64]:
        """Returns the values, with NaN for a missing one. Refuses timestamps, or a `fault`."""
        if self.fault:
            raise TableError(self.fault)
        if self.kind == "time":
            raise TableError(f"The column {self.name!r} holds timestamps, not numbers.")
        if self.kind != "number":
            return np.full(len(self.values), np.nan)
        return self.values.to_numpy()


@dataclass(frozen=True)
class Table:
    source: str
    fields: list[Field]
    notes: list[str]  # What the reader decided or passed over.

    @property
    def rows(self) -> int:
        return len(self.fields[0].values)

    def get(self, name: str) -> Field | None:
        """Returns the one column with this name or whole header, or None.

        It ignores case if there is no exact match.
        """
        for fold in (str, str.casefold):
            found = [f for f in self.fields if fold(name) in (fold(f.name), fold(f.header))]
            if len(found) == 1:
                return found[0]
        return None

    def find(self, name: str) -> Field:
        if found := self.get(name):
            return found
        names = [each.name for each in self.fields]
        nearest = difflib.get_close_matches(name, names, n=1, cutoff=0)[0]
        listed = ", ".join(map(repr, names[:30])) + (", …" if len(names) > 30 else "")
        raise TableError(
            f"{self.source} has no column {name!r}; the nearest is {nearest!r}. It has {listed}."
        )
