"""The flags that say how to read a file, for every command that reads one."""

import codecs
import functools
import inspect
import logging
from collections.abc import Callable, Sequence
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import BadParameter, Option

from sensorserve.tables.options import ReadOptions

if TYPE_CHECKING:
    from sensorserve.tables.table import Table

log = logging.getLogger(__name__)

_DELIMITERS = {"tab": "\t", "\\t": "\t", "space": " "}


class DateOrder(StrEnum):
    dmy = "dmy"
    mdy = "mdy"
    ymd = "ymd"


def _flag(text: str, metavar: str | None = None, **more: Any) -> Any:
    return Option(help=text, metavar=metavar, rich_help_panel="Reading the file", **more)


Missing = Annotated[
    list[str] | None, _flag("A value that means no reading, such as -200. Repeatable.", "VALUE")
]
Units = Annotated[list[str] | None, _flag("A column's unit. Repeatable.", "COLUMN=UNIT")]


def parse_units(pairs: list[str] | None) -> dict[str, str]:
    units = {}
    for pair in pairs or []:
        column, _, unit = pair.rpartition("=")
        if not column:
            raise BadParameter(f"{pair!r} is not COLUMN=UNIT", param_hint="--unit")
        units[column] = unit
    return units


def _parse_read_options(
    missing: Missing = None,
    unit: Units = None,
    delimiter: Annotated[str | None, _flag("One character, tab or space.", "CHAR")] = None,
    decimal: Annotated[str | None, _flag("The decimal mark: . or ,", "MARK")] = None,
    header_line: Annotated[
        int | None, _flag("The line with the names, or 0 for none.", "N", min=0)
    ] = None,
    encoding: Annotated[str | None, _flag("Such as cp1250 or shift_jis.", "NAME")] = None,
    sheet: Annotated[str | None, _flag("The workbook's sheet.", "NAME")] = None,
    date_order: Annotated[DateOrder | None, _flag("How to read 01/02/03.")] = None,
) -> ReadOptions:
    if delimiter is not None:
        delimiter = _DELIMITERS.get(delimiter, delimiter)
        if len(delimiter) != 1 or not delimiter.isascii() or delimiter in '"\r\n':
            raise BadParameter("give one ASCII character, tab or space", param_hint="--delimiter")
    if decimal not in (None, ".", ","):
        raise BadParameter("give . or ,", param_hint="--decimal")
    try:
        "".encode(encoding or "utf-8")
    except LookupError:
        raise BadParameter(f"{encoding!r} is not known", param_hint="--encoding") from None
    return ReadOptions(
        missing=tuple(missing or ()),
        units=parse_units(unit),
        delimiter=delimiter,
        decimal=decimal,
        header_line=header_line,
        encoding=encoding and codecs.lookup(encoding).name,
        sheet=sheet,
        date_order=date_order and date_order.value,
    )


def reads_files(command: Callable[..., None]) -> Callable[..., None]:
    """Decorates a command, replacing its `options` parameter with the file-reading flags."""
    flags = inspect.signature(_parse_read_options).parameters
    own = [p for p in inspect.signature(command).parameters.values() if p.name != "options"]
    parameters = [*own, *flags.values()]

    @functools.wraps(command)
    def wrapper(**given: Any) -> None:
        command(options=_parse_read_options(**{name: given.pop(name) for name in flags}), **given)

    wrapper.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    wrapper.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return wrapper


def read_files(paths: Sequence[Path], options: ReadOptions) -> "list[Table]":
    from sensorserve.tables.read import read_table
    from sensorserve.tables.table import TableError

    resolved = [path.resolve() for path in paths]
    if repeated := [path for path in paths if resolved.count(path.resolve()) > 1]:
        raise TableError(f"{repeated[0]} is given twice.")
    tables = [read_table(path, options) for path in paths]
    for name in options.units:
        if not any(table.get(name) for table in tables):
            tables[0].find(name)  # It raises, with the nearest name.
    for table in tables:
        for note in table.notes:
            log.info("%s: %s", table.source, note)
    return tables
