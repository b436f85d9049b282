"""Reads Excel and OpenDocument workbooks."""

import io
import zipfile
import zlib
from typing import IO
from xml.etree import ElementTree

import fastexcel
import polars as pl

from sensorserve.tables.errors import TableError
from sensorserve.tables.formats.detect import require_memory
from sensorserve.tables.formats.header import SAMPLE_ROWS, find_layout, make_rows
from sensorserve.tables.formats.raw_table import LINE, RawTable, make_raw_table
from sensorserve.tables.options import ReadOptions
from sensorserve.tables.table import numbered_frame

# fastexcel holds the whole rectangle around a sheet's cells, however empty it is.
_MAX_EMPTY_CELLS = 5_000_000
_MIN_FILLED_SHARE = 0.05
_DAMAGE = zipfile.BadZipFile, zlib.error, EOFError, KeyError, RuntimeError, ElementTree.ParseError


def read_workbook(file: IO[bytes], options: ReadOptions) -> RawTable:
    """Reads the sheet that the options name, or else the only one that holds a table."""
    content, sheets, errors = file.read(), {}, {}
    try:
        book = fastexcel.read_excel(content)
        names = book.sheet_names
        if options.sheet is not None and options.sheet not in names:
            raise TableError(f"it has no sheet {options.sheet!r}. Its sheets are {names}.")
        if content.startswith(b"PK"):
            _check_sheet_sizes(content, options.sheet)
        for name in names if options.sheet is None else [options.sheet]:
            try:
                sheets[name] = _read_sheet(book, name, options)
            except TableError as error:
                errors[name] = error
    except (fastexcel.FastExcelError, *_DAMAGE) as error:
        cause = str(error).partition("\n")[0]
        raise TableError(f"it is a damaged or encrypted workbook: {cause}") from error
    tables = [name for name, raw in sheets.items() if min(raw.cells.shape) > 2] or list(sheets)
    if not tables:
        causes = (f"in sheet {name!r}, {error}" for name, error in errors.items())
        hints = dict.fromkeys(error.hint for error in errors.values() if error.hint)
        raise TableError(" And ".join(causes), hint=" ".join(hints))
    if len(tables) > 1:
        raise TableError(f"the sheets {tables} each hold a table.", hint="Choose one with --sheet.")
    if len(names) > 1:
        sheets[tables[0]].notes.insert(0, f"Read the sheet {tables[0]!r} of {names}.")
    return sheets[tables[0]]


def _check_sheet_sizes(content: bytes, only_sheet: str | None) -> None:
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        require_memory(sum(part.file_size for part in archive.infolist()))
        if "xl/workbook.xml" not in archive.namelist():
            return
        links = ElementTree.fromstring(archive.read("xl/_rels/workbook.xml.rels"))
        paths = {link.get("Id"): link.get("Target", "") for link in links}
        workbook = ElementTree.fromstring(archive.read("xl/workbook.xml"))
        for sheet in workbook.iterfind(".//{*}sheet"):
            if only_sheet in (None, sheet.get("name")):
                path = next((paths[v] for k, v in sheet.items() if k.endswith("}id")), "")
                xml = archive.read(path[1:] if path.startswith("/") else f"xl/{path}")
                _refuse_stray_cells(sheet.get("name", ""), xml.decode(errors="replace"))


def _refuse_stray_cells(name: str, xml: str) -> None:
    tags = pl.Series([xml]).str.extract_all(r"[<:]c [^>]*[^>/]>")[0]  # Those with content.
    cells = tags.str.extract_groups(r'\br="([A-Z]{1,3})(\d{1,9})"').struct.unnest().drop_nulls()
    if cells.is_empty():
        return
    rows = cells.to_series(1).cast(pl.Int64).to_numpy()
    letters = cells.to_series(0).unique()
    columns = {sum((ord(c) - 64) * 26**i for i, c in enumerate(x[::-1])): x for x in letters}
    area = int(rows.max()) * max(columns)
    if area - len(cells) > _MAX_EMPTY_CELLS and len(cells) < _MIN_FILLED_SHARE * area:
        raise TableError(
            f"sheet {name!r} has {len(cells):,} cells, but they reach row {rows.max():,} and "
            f"column {columns[max(columns)]}. Delete the stray ones.",
            hint="Or give another --sheet.",
        )


def _read_sheet(book: fastexcel.ExcelReader, name: str, options: ReadOptions) -> RawTable:
    # Neither type is enough: as text 3e-12 is rounded to "0", and as floats the words are lost.
    text, floats = (
        book.load_sheet(name, header_row=None, skip_rows=0, dtypes=dtype).to_polars()
        for dtype in ("string", "float")
    )
    cells = numbered_frame(map(_with_exact_numbers, text, floats))
    sample = cells.slice(options.skip_lines, SAMPLE_ROWS).fill_null("")
    first_rows = enumerate(map(list, sample.iter_rows()), options.skip_lines + 1)
    layout = find_layout(make_rows(first_rows, options), options.header_line)
    for i in options.categories_among(layout.names.cells if layout.names else []):
        cells = cells.with_columns(text.to_series(i).replace("", None).alias(str(i)))
    cells = cells.with_row_index(LINE, 1).slice(layout.start - 1)
    return make_raw_table(layout, cells, options, ".")


def _with_exact_numbers(text: pl.Series, floats: pl.Series) -> pl.Series:
    """Writes each fraction in full, with an exponent to show that its point is a decimal one."""
    text, digits = text.str.strip_chars().replace("", None), floats.cast(pl.String)
    digits = digits.zip_with(digits.str.contains("e").fill_null(True), digits + "e0")
    is_number = floats.is_finite() & text.cast(pl.Float64, strict=False).is_not_null()
    return digits.zip_with((is_number & (floats != floats.floor())).fill_null(False), text)
