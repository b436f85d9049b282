"""Turns the rows that a caller gives into a batch. Only a frame makes it import Polars."""

import sys
from collections.abc import Mapping, Sized
from itertools import chain
from typing import Any

import numpy as np

from sensorserve.client.assets import Ids
from sensorserve.client.batch import Batch, gather_runs
from sensorserve.client.errors import InvalidRequestError
from sensorserve.client.source import Source
from sensorserve.client.values import as_readings, is_instance, names_of, wrong_shape
from sensorserve.common.arrays import Float64Array, Indices
from sensorserve.common.runs import with_blank_rows
from sensorserve.inference.windows import Fleet
from sensorserve.model.card import ModelCard


def as_batch(
    rows: Any,
    history: Any,
    card: ModelCard,
    rows_back: int,
    asset: Any = None,
    asset_column: Any = None,
    *,
    needs_time: bool = False,
) -> Batch:
    """Reads rows and their history, or windows. Rows are cut at gaps unless `rows_back` is 0.

    The batch has `assets` unless `asset` is one name or None, and there is no `asset_column`.
    With `needs_time`, it knows the time of a lone pandas row.
    """
    is_one_asset = asset_column is False
    column = None if is_one_asset else asset_column
    if column is True or not (column is None or isinstance(column, str | int | tuple)):
        raise InvalidRequestError("`asset_column` must be one column's name, or False.")
    if column is not None and asset is not None:
        raise InvalidRequestError("Give `asset` or `asset_column`, not both.")
    if _holds_windows(rows):
        if history is not None or column is not None:
            raise InvalidRequestError(
                "Each window is one asset's, and holds its own history. Leave out `history` and "
                "`asset_column`, and give `asset` a name for each window."
            )
        runs = _windows(rows, card, rows_back, is_one_asset)
        ids = _given_ids(asset, len(runs), "window")
        return Batch(card, runs, rows_back, with_flags=False, assets=ids.names() if ids else None)
    is_series = bool(rows_back) and (history is not None or isinstance(rows, list | tuple))
    source = _read(rows, card, "rows", timed=needs_time or is_series, beside=history)
    earlier = None
    if history is not None:
        earlier = _read(history, card, "history", timed=is_series, beside=rows)
    if column is not None:
        ids = source.asset_ids(column)
    else:
        ids = source.ids = _given_ids(asset, len(source.readings), "row")
        if ids and rows_back:
            ids.refuse_nulls("`asset`")
    if not (ids or is_one_asset):
        if rows_back:
            source.refuse_several_assets(earlier)
        if asset:
            source.refuse_other_assets(asset)
    batch = source.batch(rows_back)
    if not len(source.readings):
        return batch
    if earlier and not len(earlier.readings):
        earlier = None
    if ids is None and not (rows_back and (source.has_clock or (earlier and earlier.has_clock))):
        batch.runs = [(earlier.readings if earlier else None, source.readings)]
    else:
        _cut_into_series(batch, source, earlier, ids, column)
    return batch


def may_have_times(rows: Any) -> bool:
    """Returns whether these rows are a frame, or were taken from one."""
    return _is_frame(rows) or _frame_of_pandas_rows(rows, None) is not None


def _read(rows: Any, card: ModelCard, argument: str, *, timed: bool, beside: Any = None) -> Source:
    """Reads rows. With `timed`, pandas rows keep their times, as they had them in their frame."""
    if _is_frame(rows):
        from sensorserve.client.frames import FrameSource

        return FrameSource(rows, card, argument)
    readings = as_readings(rows, card, argument)
    if readings.ndim > 2:
        raise wrong_shape(readings.shape, card, argument)
    readings = readings.reshape(-1, len(card.inputs))
    if timed and (frame := _frame_of_pandas_rows(rows, beside)) is not None:
        from sensorserve.client.frames import FrameSource

        return FrameSource(frame, card, argument, readings)
    return Source(rows, readings, card, argument)


def _frame_of_pandas_rows(rows: Any, beside: Any) -> Any:
    """Returns a frame of one or more pandas rows, with the names of a frame's index beside them."""
    each = rows if isinstance(rows, list | tuple) else [rows]
    if not each or not all(is_instance(row, "pandas", "Series") and names_of(row) for row in each):
        return None
    frame = sys.modules["pandas"].DataFrame([*each]).infer_objects()
    is_beside_frame = is_instance(beside, "pandas", "DataFrame") and each[0].name is not None
    if is_beside_frame and beside.index.nlevels == frame.index.nlevels:
        frame.index.names = beside.index.names
    return frame


def _is_frame(rows: object) -> bool:
    return is_instance(rows, "pandas", "DataFrame") or is_instance(rows, "polars", "DataFrame")


def _given_ids(asset: Any, count: int, unit: str) -> Ids | None:
    """Reads an `asset` that has a name for each row or window."""
    if isinstance(asset, str | None):
        return None
    if isinstance(asset, bytes | set | frozenset | Mapping) or not isinstance(asset, Sized):
        raise InvalidRequestError(
            f"`asset` must be text, or a list with a name for each {unit}, not "
            f"{type(asset).__name__}."
        )
    if len((ids := Ids.of(asset)).codes) != count:
        raise InvalidRequestError(f"`asset` has {len(ids.codes):,} names for {count:,} {unit}s.")
    return ids


def _cut_into_series(
    batch: Batch, source: Source, earlier: Source | None, ids: Ids | None, column: Any
) -> None:
    """Gives the batch each asset's runs, with the rows of the history that lead up to them."""
    readings, history_rows = source.readings, 0
    codes = np.zeros(len(readings), np.intp) if ids is None else ids.codes
    if not batch.rows_back:
        order, strides = Source.runs(source, codes)
    elif earlier is None:
        order, strides = source.runs(codes)
    else:
        history_rows = len(earlier.readings)
        earlier_codes = _history_codes(earlier, ids, column)
        order, strides = source.runs_after(earlier, earlier_codes, codes) or _append_runs(
            earlier.runs(earlier_codes), source.runs(codes), np.concatenate([earlier_codes, codes])
        )
        readings = np.concatenate([earlier.readings, readings])
    batch.runs, batch.order, firsts = gather_runs(readings, order, strides, history_rows)
    batch.assets = ids.names(firsts - history_rows) if ids else None


def _history_codes(earlier: Source, ids: Ids | None, column: Any) -> Indices:
    """Numbers the history's assets as the rows' are numbered, and its others after those."""
    if ids is not None and column is not None and (len(ids.texts) > 1 or earlier.has(column)):
        own = earlier.asset_ids(column)
        codes = own.codes_among(ids)
        return np.where(codes < 0, len(ids.texts) + own.codes, codes)
    if ids is not None:
        if len(ids.texts) > 1:
            raise InvalidRequestError(
                "`history` does not say whose rows it holds. Give it and `rows` a column with "
                "each row's asset, and name that in `asset_column`."
            )
        earlier.refuse_several_assets()
    return np.zeros(len(earlier.readings), np.intp)


def _append_runs(
    earlier: tuple[Indices, Indices], later: tuple[Indices, Indices], codes: Indices
) -> tuple[Indices, Indices]:
    """Joins each asset's last run in the history to its first in the rows."""
    history_rows = len(earlier[0])
    order = np.concatenate([earlier[0], later[0] + history_rows])
    by_asset = codes[order].argsort(kind="stable")
    order, strides = order[by_asset], np.concatenate([earlier[1], later[1]])[by_asset]
    is_history = order < history_rows
    strides[1:][is_history[:-1] & ~is_history[1:] & (np.diff(codes[order]) == 0)] = 1
    return order, strides


def _holds_windows(rows: Any) -> bool:
    """Returns whether each item is itself several rows."""
    if isinstance(rows, list | tuple) and names_of(rows) is None:
        return bool(rows) and _dimensions(rows[0]) == 2
    return not isinstance(rows, Mapping) and _dimensions(rows) == 3


def _dimensions(item: Any) -> int:
    """Returns 0 for a reading, 1 for a row and 2 for rows, going by the first of each."""
    if isinstance(item, Mapping):
        return 1 + min(map(_dimensions, item.values()), default=0)
    if isinstance(item, list | tuple):
        return 1 + (_dimensions(item[0]) if item else 0)
    has_fields = bool(getattr(getattr(item, "dtype", None), "names", None))
    return len(getattr(item, "shape", ())) + has_fields


def _windows(windows: Any, card: ModelCard, rows_back: int, is_one_asset: bool) -> Fleet:
    """Returns a series for each window, whose last row is its one reading."""
    if not isinstance(windows, list | tuple):
        stacked = as_readings(windows, card, "rows")
        _check_lengths(np.array([stacked.shape[1]]), card, rows_back)
        return Fleet.of_windows(stacked)
    if all(isinstance(window, list | tuple) for window in windows):
        lengths = np.array([*map(len, windows)])
        rows = as_readings([*chain.from_iterable(windows)], card, "rows")
        if rows.shape[:-1] != (lengths.sum(),):
            raise InvalidRequestError("`rows` must hold either rows or windows, not both.")
    else:
        parts = [_window(window, card, rows_back, is_one_asset) for window in windows]
        lengths, rows = np.array([*map(len, parts)]), np.concatenate(parts)
    _check_lengths(lengths, card, rows_back)
    return Fleet.of_uneven_windows(rows, lengths.tolist())


def _window(window: Any, card: ModelCard, rows_back: int, is_one_asset: bool) -> Float64Array:
    """Returns one window's readings, oldest first. With times, those of its last run."""
    source = _read(window, card, "rows", timed=False)
    if not (rows_back and len(source.readings)):
        return source.readings
    if not is_one_asset:
        source.refuse_several_assets()
    if not source.has_clock:
        return source.readings
    order, strides = source.runs(np.zeros(len(source.readings), np.intp))
    readings, runs = with_blank_rows(source.readings[order], strides)
    return readings[runs[-1]]


def _check_lengths(lengths: Indices, card: ModelCard, rows_back: int) -> None:
    """Refuses windows that would give a doubtful answer, which an array could not show."""
    if (shortest := lengths.min()) < card.window:
        raise InvalidRequestError(
            f"Window {lengths.argmin()} has {shortest} consecutive row(s), but the model needs "
            f"{card.window}. Windows are [windows, rows, inputs]."
        )
    if not rows_back and (longest := lengths.max()) > 1:
        raise InvalidRequestError(
            f"Window {lengths.argmax()} has {longest} rows, but the model uses only one. Give "
            "[rows, inputs], for an answer to each row."
        )
