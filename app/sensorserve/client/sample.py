"""Picks the readings that a lab sample describes out of a caller's rows, by the lab delay."""

from datetime import UTC, date, datetime
from typing import Any, NamedTuple

import numpy as np
from msgspec.structs import replace

from sensorserve.client.errors import InvalidRequestError
from sensorserve.client.rows import as_batch
from sensorserve.common.arrays import Float64Array
from sensorserve.common.durations import format_duration
from sensorserve.common.runs import is_gap
from sensorserve.common.zones import ZONE_REMEDIES
from sensorserve.feedback.observation import parse_iso, parse_time
from sensorserve.model.card import MAX_WINDOW, ModelCard

_EPSILON = 1e-5  # Seconds, so that rounding cannot move a time across a row.

Time = datetime | str | None


class Sample(NamedTuple):
    """A lab sample's readings, and when and whose it is."""

    rows: Float64Array  # Consecutive, and ending with the sample's own.
    time: Time
    asset: str | None
    is_alone: bool  # Whether the caller gave one row and no history.


def sample_readings(
    features: Any,
    history: Any,
    card: ModelCard,
    time: Time,
    zone: str | None,
    asset: Any,
    asset_column: Any,
) -> Sample:
    """Returns the row that was current at `time` less the lab delay, as `train` matches it.

    A single row is taken as it is, unless it is later than that and has a `history` with times.
    `zone` is the one in which the service reads a time that has none.
    """
    card, rows_back = replace(card, time_zone=zone or card.time_zone), card.window - 1
    batch = as_batch(features, history, card, rows_back, asset, asset_column, needs_time=True)
    if len(names := set(batch.assets or [asset if isinstance(asset, str) else None])) > 1:
        raise InvalidRequestError(f"An observation is of one asset, not of {len(names)}.")
    count, name = batch.row_count, names.pop()
    if count != 1:
        if not (count and time and (seconds := batch.seconds()) is not None):
            raise InvalidRequestError(
                f"An observation has one row of readings, not {count}. To have it picked from a "
                "frame with times, give the sample's `time`."
            )
        time = sample_time(time, zone)
        if (row := _row_at(seconds, time.timestamp() - card.lab_delay, card)) is None:
            raise _no_row("features", time, card)
        return Sample(batch.up_to(row)[-card.window :], time, name, is_alone=False)
    rows = batch.up_to(0)
    if time is None:
        if (seconds := batch.seconds()) is not None and not np.isnan(seconds[0]):
            time = datetime.fromtimestamp(seconds[0] + card.lab_delay, UTC)
    elif card.lab_delay and history is not None and (seconds := batch.seconds()) is not None:
        time = sample_time(time, zone)
        moment = time.timestamp() - card.lab_delay
        if moment + _EPSILON < seconds[0]:
            earlier = as_batch(history, None, card, rows_back, None, asset_column, needs_time=True)
            if (times := earlier.seconds()) is not None:
                is_own = earlier.rows_of(name) if earlier.assets else True
                if (row := _row_at(np.where(is_own, times, np.nan), moment, card)) is None:
                    raise _no_row("history", time, card)
                rows = earlier.up_to(row)
    kept = card.window if card.average else MAX_WINDOW + 1  # A later version may use more.
    return Sample(rows[-kept:], time, name, is_alone=history is None and len(rows) == 1)


def _no_row(argument: str, time: datetime, card: ModelCard) -> InvalidRequestError:
    delay = f", less the lab delay of {format_duration(card.lab_delay)}" * bool(card.lab_delay)
    return InvalidRequestError(f"`{argument}` has no row at {time:%Y-%m-%d %H:%M:%S} UTC{delay}.")


def sample_time(time: datetime | str, zone: str | None) -> datetime:
    """Returns a sample's time in UTC, as the service would read it, or raises the cause."""
    if not isinstance(time, date | str):
        raise InvalidRequestError("`time` must be a datetime, or text in ISO 8601.")
    text = time if isinstance(time, str) else time.isoformat()
    try:
        if zone or parse_iso(text).tzinfo:
            return parse_time(text, zone).astimezone(UTC)
    except (ValueError, OverflowError) as error:
        raise InvalidRequestError(f"`time` {error}.") from None
    raise InvalidRequestError(f"`time` has no zone, and the plant's is not known. {ZONE_REMEDIES}.")


def _row_at(seconds: Float64Array, moment: float, card: ModelCard) -> int | None:
    """Returns the latest row at or before the moment, unless a gap follows it."""
    ages = moment + _EPSILON - seconds
    ages[~(ages >= 0)] = np.inf
    steps = np.diff(np.unique(seconds[~np.isnan(seconds)]))
    period = float(np.median(steps)) if len(steps) else card.period or 1
    return None if is_gap(ages.min(initial=np.inf), period) else int(ages.argmin())
