"""What the prediction routes of both protocols share."""

from collections.abc import Awaitable

import numpy as np
from numpy.typing import NDArray

from sensorserve.api.body import LARGE_BYTES, Exchange
from sensorserve.model.answers import Answers
from sensorserve.serving.catalog import ServedModel


def score(
    exchange: Exchange, model: ServedModel, readings: NDArray[np.float64]
) -> Awaitable[Answers]:
    exchange.service.require_ready()
    if len(readings) <= model.quick_rows:
        return exchange.service.batcher.submit(model, readings)
    exchange.hold(readings.nbytes)
    return exchange.unless_gone(exchange.service.batcher.submit(model, readings))


def is_large(answers: Answers) -> bool:
    """Whether its JSON would be. A flag takes about four times the room of a number."""
    flags = 0 if answers.doubts is None else np.count_nonzero(answers.doubts)
    return bool(answers.predictions.size + 4 * flags > LARGE_BYTES // 16)
