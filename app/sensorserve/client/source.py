"""Defines Source: a caller's rows or history, with what they say of their assets and times."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from sensorserve.client.assets import (
    Ids,
    is_other_asset,
    names_assets,
    several_assets,
)
from sensorserve.client.batch import Batch
from sensorserve.client.errors import InvalidRequestError, OtherAssetError
from sensorserve.client.values import names_of
from sensorserve.common.arrays import Float64Array, Indices
from sensorserve.common.asset_names import is_asset_name
from sensorserve.model.card import Column, ModelCard


class Source:
    """Rows with no times, such as an array or dicts. `FrameSource` adds those of a frame."""

    has_clock = False  # Whether the rows may say in which order they were taken.

    def __init__(self, rows: Any, readings: Float64Array, card: ModelCard, argument: str) -> None:
        self.readings, self.card, self.argument = readings, card, argument
        self.ids: Ids | None = None  # Each row's asset. Set it before anything reads the times.
        self._rows = rows

    def batch(self, rows_back: int) -> Batch:
        """Returns a batch with no runs yet, which answers in the form of these rows."""
        return Batch(self.card, [], rows_back, with_flags=False)

    def has(self, name: Any) -> bool:
        """Returns whether the rows have a column of this name."""
        return name in self.names()

    def names(self) -> list[Any]:
        """Returns the names of the columns."""
        rows = self._rows
        first = rows[0] if isinstance(rows, list | tuple) and rows else None
        return names_of(rows) or names_of(first) or []

    def values(self, name: Any) -> Any:
        """Returns a column's values."""
        if names_of(self._rows) is None:
            return [_value(row, name) for row in self._rows]
        values = _value(self._rows, name)
        return values if np.ndim(values) else [values] * len(self.readings)

    def asset_ids(self, name: Any) -> Ids:
        """Returns each row's asset, from the column that the caller has named."""
        if not self.has(name):
            listed = ", ".join(map(repr, self.names()[:30])) or "no names"
            raise InvalidRequestError(
                f"`asset_column` is {name!r}, which `{self.argument}` lacks. It has {listed}."
            )
        ids = Ids.of(self.values(name))
        if len(ids.codes) != len(self.readings):
            raise InvalidRequestError(f"In `{self.argument}`, {name!r} needs an id for each row.")
        ids.refuse_nulls(f"In `{self.argument}`, the asset column {name!r}")
        self.ids = ids
        return ids

    def refuse_other_assets(self, asset: str) -> None:
        """Raises InvalidRequestError if the rows name assets that must not get its correction."""
        columns = [*self.id_columns(any_name=len(self.readings) > 1)]
        for name, ids, as_input in columns:
            has_asset = ids.is_text and len(ids.texts) > 1 and asset in ids.texts
            if has_asset or names_assets(str(name), ids, as_input, self.has_own_times):
                raise several_assets(self.argument, name, ids)
        if not any(ids.texts == [asset] for _, ids, _ in columns):
            for name, ids, as_input in columns:
                is_sensor = as_input and not as_input.is_discrete
                if not is_sensor and is_other_asset(str(name), ids, asset):
                    raise OtherAssetError(self.argument, asset, name, ids.texts[0])

    def has_own_times(self) -> bool:
        """Returns whether each row has a time that no other row has."""
        return False

    def refuse_several_assets(self, history: "Source | None" = None) -> None:
        """Raises InvalidRequestError if the rows, with their history, may be of several assets."""
        for name, ids, as_input in self.id_columns(any_name=False):
            if names_assets(str(name), ids, as_input, self.has_own_times):
                raise several_assets(self.argument, name, ids)
            if history and len(ids.texts) == 1 and len(ids.codes) and history.has(name):
                # Each may hold one asset, but not the same one.
                both = Ids.of([*Ids.of_any(history.values(name)).names(), *ids.names()])
                if names_assets(str(name), both, as_input, self.has_own_times):
                    raise several_assets("history", name, both)
        if history:
            history.refuse_several_assets()

    def id_columns(self, *, any_name: bool) -> Iterator[tuple[Any, Ids, Column | None]]:
        """Yields the columns that could hold ids, each with the input that it is, if any.

        Without `any_name`, they are only those that are named as an asset's id is.
        """
        inputs = {column.name: column for column in self.card.inputs}
        for name in self.names():
            if is_asset_name(str(name)):
                yield name, Ids.of_any(self.values(name)), inputs.get(name)

    def runs(self, codes: Indices) -> tuple[Indices, Indices]:
        """Returns the rows by asset and in time order, and their strides: 0 starts a run."""
        order = codes.argsort(kind="stable")
        return order, (np.diff(codes[order], prepend=-2) == 0).astype(np.intp)

    def runs_after(
        self, history: "Source", history_codes: Indices, codes: Indices
    ) -> tuple[Indices, Indices] | None:
        """Returns `runs` for the history's rows followed by these, if both have times."""
        return None


def _value(row: Any, name: Any) -> Any:
    if name not in (names_of(row) or ()):
        return None
    return getattr(row, name) if isinstance(row, tuple) else row[name]
