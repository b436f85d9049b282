"""Refuses files that may hold several assets, by the rule for frames, before windows mix them."""

import re

import polars as pl

from sensorserve.client import assets
from sensorserve.client.assets import Ids
from sensorserve.client.errors import OtherAssetError, SeveralAssetsError
from sensorserve.client.frames import FrameSource
from sensorserve.common.asset_names import is_asset_name, may_name_reading
from sensorserve.evaluation.readings import input_readings
from sensorserve.inference.result import with_unique_names
from sensorserve.model.card import MAX_WHOLE, ModelCard
from sensorserve.tables.columns.parse import as_labels
from sensorserve.tables.errors import TableError
from sensorserve.tables.formats.cells import MISSING
from sensorserve.tables.options import ReadOptions
from sensorserve.tables.reshape.concat import History
from sensorserve.tables.table import Field, Table
from sensorserve.tables.time.timestamps import to_datetimes

_ONE_ASSET = "--one-asset if all the rows are one asset's."


def several_assets(history: History, card: ModelCard, options: ReadOptions) -> TableError | None:
    """Returns the refusal of rows whose assets, or whose order by a count, are unclear."""
    history = history.only_kept()
    table = history.take(history.order.argsort()).table
    if table.assets is not None and (unnamed := (table.assets == "").sum()):
        message = f"{table.source} has {unnamed:,} rows with no {options.asset_column!r}."
        return TableError(message, hint="Every row needs its asset.")
    guesses = table.assets is None and not options.one_asset
    if not guesses and table.timeline and not table.timeline.is_counter:
        return None
    try:
        source = FrameSource(_as_frame(table, card, with_ids=guesses), card, "rows")
        source.ids = None if table.assets is None else Ids.of(table.assets)
        if guesses:
            source.refuse_several_assets()
    except SeveralAssetsError as error:
        hint = "Give the column of their ids to --asset-column, or give " + _ONE_ASSET
        return TableError(f"{table.source} may hold several assets: {error.evidence}.", hint=hint)
    if cause := source.unclear_order():
        hint = (
            "Give each asset an id of its own and its rows their times or, if they come oldest "
            "first, give that column to --ignore."
        )
        return TableError(f"In {table.source}, {cause}.", hint=hint)
    return None


def refuse_several_assets(history: History, card: ModelCard, options: ReadOptions) -> None:
    """Raises the error from `several_assets`, if there is one."""
    if error := several_assets(history, card, options):
        raise error


def refuse_other_assets(table: Table, card: ModelCard, options: ReadOptions, asset: str) -> None:
    """Raises TableError if the file names assets that must not get this one's correction."""
    hint = "Leave out --asset, and each row gets the correction of its asset in --asset-column"
    try:
        if table.assets is not None:
            name, ids = options.asset_column, Ids.of(table.assets)
            if len(ids.texts) > 1:
                raise assets.several_assets("rows", name, ids)
            if assets.contradicts(ids, asset):
                raise OtherAssetError("rows", asset, name, ids.texts[0])
        elif not options.one_asset:
            hint += ". Or give " + _ONE_ASSET[:-1]
            FrameSource(_as_frame(table, card), card, "rows").refuse_other_assets(asset)
    except (SeveralAssetsError, OtherAssetError) as error:
        message = f"--asset is {asset!r}, but in {table.source}, {error.evidence}."
        raise TableError(message, hint=f"{hint}.") from None


def _as_frame(table: Table, card: ModelCard, *, with_ids: bool = True) -> pl.DataFrame:
    """Returns the inputs, the times as they were read, and each column with no other use."""
    readings, timeline = input_readings(table, card), table.timeline
    columns = [
        (column.name, table.find(column.name).values if column.labels else pl.Series(values))
        for column, values in zip(card.inputs, readings.T, strict=True)
    ]
    used = {field.name for c in card.inputs + card.outputs if (field := table.get(c.name))}
    if timeline and timeline.by_order and not timeline.is_counter:
        used.update(timeline.columns)
        is_count = timeline.kind == "elapsed"
        times = pl.Series(timeline.first_guess) if is_count else to_datetimes(timeline.first_guess)
        columns.append(("time", times))
    others = (f for f in table.fields if f.name not in used and f.kind in ("number", "text"))
    columns += [
        (field.name, _as_written(field) if with_ids else field.values)
        for field in others
        if field.role not in ("ignored", "asset")
    ]
    return pl.DataFrame(with_unique_names(columns))


def _as_written(field: Field) -> pl.Series:
    """Returns a column's values, with the text of any ids that were lost by reading numbers."""
    if field.kind != "number" or not is_asset_name(field.name):
        return field.values
    if (field.values.abs() > MAX_WHOLE).any() and field.values.n_unique() < 0.9 * len(field.values):
        raise SeveralAssetsError("rows", f"the ids in {field.name!r} are too long to compare")
    words = [word for word in field.missing_words if not re.fullmatch(f"(?i){MISSING}", word)]
    if not words:
        return field.values
    ids = Ids.of(texts := as_labels(field.values).fill_null(words[0]))
    is_id = ids.is_stacked or ids.takes_turns or not may_name_reading(field.name)
    return texts if is_id else field.values
