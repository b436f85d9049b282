"""How to read a file. It imports nothing slow, since the command line needs it for --help."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace


@dataclass(frozen=True, kw_only=True)
class ReadOptions:
    """Each is a flag. None leaves it to the reader to work out."""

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
