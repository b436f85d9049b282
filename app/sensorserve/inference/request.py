"""A request for inference, as every transport hands it to the inference step."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from sensorserve.common.arrays import Codes, Float64Array, Indices
from sensorserve.errors import InvalidError
from sensorserve.inference.windows import Fleet, Series
from sensorserve.model.card import ModelCard

DEFAULT_ASSET = "default"


@dataclass(slots=True)
class InferenceRequest:
    """The readings to predict from, and what to add to the predictions."""

    readings: Float64Array  # [rows, inputs] in the model's order. NaN is a missing one.
    intervals: bool = False
    asset: str | None = None  # Whose lab values correct the predictions.
    timeout_seconds: float | None = None  # How long it may take, if it does not run inline.
    history: Float64Array | None = None  # The rows before `readings`, oldest first.
    check_sensors: bool = False
    explain: bool = False
    baseline: Float64Array | None = None  # [1, inputs], in place of the training mean.
    faults: Codes | None = None  # Set by the sensor checks, which also blank clear faults.
    # If set, `history` and `readings` hold several independent series, as a Fleet's do.
    lengths: Indices | None = None
    assets: Sequence[str | None] | None = None  # One for each of those, in place of `asset`.
    check_frozen: bool = True  # False if the caller knows which readings are new, and checks that.

    @property
    def given_rows(self) -> int:
        """The rows that it holds, those of its history included."""
        return len(self.readings) + (0 if self.history is None else len(self.history))

    @property
    def series(self) -> Sequence[Series]:
        """Each independent series of rows."""
        if self.lengths is None or self.history is None or len(self.lengths) == 1:
            return ((self.history, self.readings),)
        return Fleet(self.history, self.readings, self.lengths)

    def with_part(self, part: Fleet, series: slice, card: ModelCard) -> "InferenceRequest":
        """Returns the same request for a part of its rows, as `Fleet.part` gives it."""
        if self.lengths is not None:
            assets = self.assets and self.assets[series]
            return replace(
                self,
                readings=part.readings,
                history=part.history,
                lengths=part.lengths,
                assets=assets,
            )
        are_apart = self.history is None and card.window == 1  # Any history says that they are not.
        return replace(self, readings=part.readings, history=None if are_apart else part.history)

    def set_fleet(self, fleet: Fleet) -> None:
        """Replaces the rows by these series."""
        self.history, self.readings, self.lengths = fleet.history, fleet.readings, fleet.lengths

    def set_windows(self, windows: Fleet, card: ModelCard) -> None:
        """Replaces the rows by independent windows, as a caller sent them in `features`."""
        if self.history is not None:
            message = "A list of windows takes no history. Put the earlier rows in each window"
            raise InvalidError(("history",), "misplaced", message)
        if len(windows.history) and not card.rows_back(checked=self.check_sensors):
            message = "This model answers from one row. Send a list of rows, not of windows"
            raise InvalidError(("features",), "not_windowed", message)
        self.set_fleet(windows)

    def set_assets(self, assets: Sequence[str | None], card: ModelCard) -> None:
        """Gives each series its asset. Rows that are not in series yet become one each."""
        if self.lengths is None:
            if self.history is not None or card.window > 1:
                message = "With a list of assets, send each one's rows as a window in features"
                raise InvalidError(("asset",), "misplaced", message)
            self.set_fleet(Fleet.of_windows(self.readings[:, None]))
        if len(assets) != (count := len(self.series)):
            message = f"asset needs one for each row or window: {count:,}, not {len(assets):,}"
            raise InvalidError(("asset",), "asset_count", message)
        self.assets = assets


def check_row_count(rows: int, max_rows: int) -> None:
    """Refuses too many rows. Codecs call it before they build the rows."""
    if rows > max_rows:
        raise too_many_rows(max_rows, f"has {rows:,} rows, more")


def too_many_rows(max_rows: int, has: str) -> InvalidError:
    """Returns the error for a request that is over the row limit."""
    message = (
        f"The request {has} than the limit of {max_rows:,} rows allows. "
        "Send fewer at a time, or raise SENSORSERVE_MAX_ROWS."
    )
    return InvalidError(("features",), "too_long", message)
