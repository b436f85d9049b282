"""What the prediction routes of both protocols share."""

from collections.abc import Awaitable

import numpy as np
from numpy.typing import NDArray

from sensorserve.api.context import LARGE_BYTES, RequestContext
from sensorserve.model.result import InferenceResult
from sensorserve.serving.catalog import ServedModel


def score(
    exchange: RequestContext, model: ServedModel, readings: NDArray[np.float64]
) -> Awaitable[InferenceResult]:
    exchange.service.require_ready()
    if len(readings) <= model.max_inline_rows:
        return exchange.service.batcher.submit(model, readings)
    exchange.hold(readings.nbytes)
    return exchange.cancel_on_disconnect(exchange.service.batcher.submit(model, readings))


def is_large(answers: InferenceResult) -> bool:
    """Whether its JSON would be. A flag takes about four times the room of a number."""
    flags = 0 if answers.input_flags is None else np.count_nonzero(answers.input_flags)
    return bool(answers.predictions.size + 4 * flags > LARGE_BYTES // 16)
