"""Gives a lab value the means of its readings, for a model that averages.

They are stored in place of the rows, so a replay costs the same however long the average is.
"""

from dataclasses import replace

import numpy as np

from sensorserve.common.arrays import Float64Array
from sensorserve.feedback.correction.sample_checks import flagged
from sensorserve.feedback.observation import Observation
from sensorserve.inference.predictor import Predictor
from sensorserve.inference.result import FLAG_CODES
from sensorserve.inference.windows import Windows

_MAX_MEAN = float(np.finfo(float).max)


def with_means(
    predictor: Predictor, sample: Observation, rows: Float64Array, *, check_sensors: bool
) -> Observation:
    """Returns the sample with the means of `rows`, which end with its own, as its readings.

    Whatever is wrong with the rows, and would not show in their means, goes into its `source`.
    """
    assert sample.source is not None
    card, running = predictor.card, predictor.running
    windows = Windows([(rows[:-1], rows[-1:])], len(rows), running)
    means, codes = windows.means(card)
    doubt, faults = flagged(predictor.inputs, codes[0]), sample.source.faults
    if check_sensors and predictor.sensors:
        checks = predictor.sensors.without_inconsistent()
        found = zip(predictor.inputs, checks(rows[:-1], rows[-1:]).faults[0].tolist(), strict=True)
        faults = tuple((name, FLAG_CODES[code]) for name, code in found if code)
    if running and running.test(rows).fails.any():
        doubt = "the unit was stopped"
    averaged = {
        column.name: column.shown(mean)
        for column, mean in zip(
            card.inputs, means[0].clip(-_MAX_MEAN, _MAX_MEAN).tolist(), strict=True
        )
        if column.name in sample.features and not column.is_discrete
    }
    source = replace(sample.source, doubt=sample.source.doubt or doubt, faults=faults)
    return replace(sample, features=sample.features | averaged, source=source)
