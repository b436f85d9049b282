"""Takes a model's readings from a table. It imports no torch, for the sake of `predict --url`."""

import numpy as np

from sensorserve.common.arrays import Float64Array
from sensorserve.common.durations import format_duration
from sensorserve.common.runs import same_period
from sensorserve.model.card import ModelCard
from sensorserve.tables.errors import TableError
from sensorserve.tables.reshape.concat import History, readings_for
from sensorserve.tables.table import Table


def input_readings(table: Table, card: ModelCard) -> Float64Array:
    """Returns [rows, inputs]. As in a request, a number that its input cannot hold is refused."""
    readings = readings_for(table, card.inputs)
    if card.exact_inputs and (misfits := card.misfits(readings)).any():
        row, i = np.unravel_index(misfits.argmax(), misfits.shape)
        raise TableError(
            f"{table.source}: {card.inputs[i].refusal(readings[row, i])}.",
            hint="Correct it or, if it means no reading, give it to --missing.",
        )
    return readings


def has_slower_rows(history: History, card: ModelCard) -> bool:
    """Returns whether the rows come less often than those that the model averages."""
    if not (card.average and card.period and (period := history.period)):
        return False
    return period > card.period and not same_period(period, card.period)


def refuse_slower_rows(history: History, card: ModelCard) -> None:
    """Raises TableError for such rows. Repeating each until the next would not give the mean."""
    if has_slower_rows(history, card):
        raise TableError(
            f"{history.table.source} has a row every {format_duration(history.period or 0)}, but "
            f"the model averages readings that come every {format_duration(card.period or 0)}.",
            hint="Give it readings at that rate or, if each row holds means over "
            f"{format_duration(card.average)} already, give --average 0.",
        )
