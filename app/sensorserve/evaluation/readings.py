"""Takes a model's readings from a table. It imports no torch, for the sake of `predict --url`."""

import numpy as np

from sensorserve.common.arrays import Float64Array
from sensorserve.model.card import ModelCard
from sensorserve.tables.errors import TableError
from sensorserve.tables.reshape.concat import readings_for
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
