"""Reads Excel and OpenDocument workbooks."""

import fastexcel
import polars as pl

from sensorserve.tables.grid import LINE, Grid, make_grid
from sensorserve.tables.layout import SAMPLE_ROWS, find_layout, make_row
from sensorserve.tables.options import ReadOptions
from sensorserve.tables.table import TableError


def read_workbook(content: bytes, options: ReadOptions) -> Grid:
    """Reads the sheet that --sheet names, or else the only one that holds a table."""
    try:
        book = fastexcel.read_excel(content)
        names = book.sheet_names
        if options.sheet is not None and options.sheet not in names:
            raise TableError(f"it has no sheet {options.sheet!r}. Its sheets are {names}.")
        grids, errors = {}, []
        for name in names if options.sheet is None else [options.sheet]:
            try:
                grids[name] = _read_sheet(book, name, options)
            except TableError as error:
                errors.append(f"in sheet {name!r}, {error}")
    except fastexcel.FastExcelError as error:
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
    first_rows = enumerate(cells.head(SAMPLE_ROWS).fill_null("").iter_rows(), 1)
    layout = find_layout([make_row(i, list(row)) for i, row in first_rows], options.header_line)
    return make_grid(layout, cells.with_row_index(LINE, 1).slice(layout.start - 1), [], ".")
