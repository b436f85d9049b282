"""Defines the options for reading a file. It imports nothing slow, since --help needs it."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace


@dataclass(frozen=True, kw_only=True)
class ReadOptions:
    """The command line's file-reading flags. None lets the reader detect that setting."""

    missing: tuple[str, ...] = ()
    units: Mapping[str, str] = field(default_factory=dict)
    delimiter: str | None = None  # A space stands for any run of white space.
    decimal: str | None = None
    header_line: int | None = None  # 0: there is no header.
    encoding: str | None = None
    sheet: str | None = None
    date_order: str | None = None

    def also_missing(self, values: Iterable[float]) -> "ReadOptions":
        return replace(self, missing=(*self.missing, *map(repr, values)))
