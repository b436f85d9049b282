"""Refuses files that may hold several assets, by the rule for frames, before windows mix them."""

import polars as pl

from sensorserve.client.errors import SeveralAssetsError
from sensorserve.client.frames import FrameSource
from sensorserve.evaluation.readings import input_readings
from sensorserve.inference.result import with_unique_names
from sensorserve.model.card import ModelCard
from sensorserve.tables.errors import TableError
from sensorserve.tables.options import ReadOptions
from sensorserve.tables.reshape.concat import History
from sensorserve.tables.table import Table
from sensorserve.tables.time.timestamps import to_datetimes


def several_assets(history: History, card: ModelCard, options: ReadOptions) -> TableError | None:
    """Returns the refusal of rows that may be those of several assets and cannot be told apart."""
    history = history.only_kept()
    table = history.take(history.order.argsort()).table
    if table.assets is not None:
        if not (unnamed := (table.assets == "").sum()):
            return None
        message = f"{table.source} has {unnamed:,} rows with no {options.asset_column!r}."
        return TableError(message, hint="Every row needs its asset.")
    try:
        if not options.one_asset:
            FrameSource(_as_frame(table, card), card, "rows").refuse_several_assets()
    except SeveralAssetsError as error:
        return TableError(
            f"{table.source} may hold several assets: {error.evidence}.",
            hint="Give the column of their ids to --asset-column, or give --one-asset if all the "
            "rows are one asset's.",
        )
    return None


def refuse_several_assets(history: History, card: ModelCard, options: ReadOptions) -> None:
    """Raises the error from `several_assets`, if there is one."""
    if error := several_assets(history, card, options):
        raise error


def _as_frame(table: Table, card: ModelCard) -> pl.DataFrame:
    """Returns the inputs, the times as they were read, and each column with no other use."""
    readings, timeline = input_readings(table, card), table.timeline
    columns = [
        (column.name, table.find(column.name).values if column.labels else pl.Series(values))
        for column, values in zip(card.inputs, readings.T, strict=True)
    ]
    used = {field.name for c in card.inputs + card.outputs if (field := table.get(c.name))}
    if timeline and timeline.by_order:
        used.update(timeline.columns)
        is_count = timeline.kind == "elapsed"
        times = pl.Series(timeline.first_guess) if is_count else to_datetimes(timeline.first_guess)
        columns.append(("time", times))
    others = (f for f in table.fields if f.name not in used and f.kind in ("number", "text"))
    columns += [(field.name, field.values) for field in others if field.role != "ignored"]
    return pl.DataFrame(with_unique_names(columns))
