"""Reads Excel and OpenDocument workbooks."""

import io
import zipfile
import zlib
from xml.etree import ElementTree

import fastexcel
import polars as pl

from sensorserve.tables.errors import TableError
from sensorserve.tables.formats.detect import require_memory
from sensorserve.tables.formats.grid import LINE, Grid, make_grid
from sensorserve.tables.formats.header import SAMPLE_ROWS, find_layout, make_rows
from sensorserve.tables.options import ReadOptions

# fastexcel holds the whole rectangle around a sheet's cells, however empty it is.
MAX_EMPTY_CELLS = 5_000_000
_LEAST_FILLED = 0.05
_DAMAGE = zipfile.BadZipFile, zlib.error, EOFError, KeyError, RuntimeError, ElementTree.ParseError


def read_workbook(content: bytes, options: ReadOptions) -> Grid:
    """Reads the sheet that --sheet names, or else the only one that holds a table."""
    try:
        book = fastexcel.read_excel(content)
        names = book.sheet_names
        if options.sheet is not None and options.sheet not in names:
            raise TableError(f"it has no sheet {options.sheet!r}. Its sheets are {names}.")
        if content.startswith(b"PK"):
            _refuse_stray_cells(content, options.sheet)
        grids, errors = {}, []
        for name in names if options.sheet is None else [options.sheet]:
            try:
                grids[name] = _read_sheet(book, name, options)
            except TableError as error:
                errors.append(f"in sheet {name!r}, {error}")
    except (fastexcel.FastExcelError, *_DAMAGE) as error:
        cause = str(error).partition("\n")[0]
        raise TableError(f"it is not a whole, unprotected workbook: {cause}") from error
    tables = [name for name, grid in grids.items() if min(grid.cells.shape) > 2] or list(grids)
    if not tables:
        raise TableError(" And ".join(errors))
    if len(tables) > 1:
        raise TableError(f"the sheets {tables} each hold a table. Choose one with --sheet.")
    if len(names) > 1:
        grids[tables[0]].notes.insert(0, f"Read the sheet {tables[0]!r} of {names}.")
    return grids[tables[0]]


def _refuse_stray_cells(content: bytes, only: str | None) -> None:
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        require_memory(sum(part.file_size for part in archive.infolist()))
        if "xl/workbook.xml" not in archive.namelist():
            return
        links = ElementTree.fromstring(archive.read("xl/_rels/workbook.xml.rels"))
        paths = {link.get("Id"): link.get("Target", "") for link in links}
        for sheet in ElementTree.fromstring(archive.read("xl/workbook.xml")).iterfind(
            ".//{*}sheet"
        ):
            if only in (None, sheet.get("name")):
                path = next((paths[v] for k, v in sheet.items() if k.endswith("}id")), "")
                xml = archive.read(path[1:] if path.startswith("/") else f"xl/{path}")
                _check_extent(sheet.get("name", ""), xml.decode(errors="replace"))


def _check_extent(name: str, xml: str) -> None:
    tags = pl.Series([xml]).str.extract_all(r"[<:]c [^>]*[^>/]>")[0]  # Those with content.
    cells = tags.str.extract_groups(r'\br="([A-Z]{1,3})(\d{1,9})"').struct.unnest().drop_nulls()
    if cells.is_empty():
        return
    rows = cells.to_series(1).cast(pl.Int64).to_numpy()
    letters = cells.to_series(0).unique()
    columns = {sum((ord(c) - 64) * 26**i for i, c in enumerate(x[::-1])): x for x in letters}
    area = int(rows.max()) * max(columns)
    if area - len(cells) > MAX_EMPTY_CELLS and len(cells) < _LEAST_FILLED * area:
        raise TableError(
            f"sheet {name!r} has {len(cells):,} cells, but they reach row {rows.max():,} and "
            f"column {columns[max(columns)]}. Delete the stray ones, or give another --sheet."
        )


def _read_sheet(book: fastexcel.ExcelReader, name: str, options: ReadOptions) -> Grid:
    text, floats = (
        book.load_sheet(name, header_row=None, skip_rows=0, dtypes=kind).to_polars()
        for kind in ("string", "float")
    )
    columns = []
    for i, (shown, exact) in enumerate(zip(text, floats, strict=True)):
        # As text, fastexcel rounds to nine decimals. The exponent marks the point as a decimal one.
        shown, digits = shown.str.strip_chars().replace("", None), exact.cast(pl.String)
        digits = pl.select(
            pl.when(exact == exact.floor())
            .then(shown)
            .when(digits.str.contains("e"))
            .then(digits)
            .otherwise(digits + "e0")
        ).to_series()
        is_number = exact.is_finite() & shown.cast(pl.Float64, strict=False).is_not_null()
        columns.append(digits.zip_with(is_number.fill_null(False), shown).alias(str(i)))
    cells = pl.DataFrame(columns)
    sample = cells.slice(options.skip_lines, SAMPLE_ROWS).fill_null("")
    first_rows = enumerate(map(list, sample.iter_rows()), options.skip_lines + 1)
    layout = find_layout(make_rows(first_rows, options.time_format), options.header_line)
    return make_grid(layout, cells.with_row_index(LINE, 1).slice(layout.start - 1), options, ".")
