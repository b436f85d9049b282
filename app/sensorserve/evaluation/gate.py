"""Decides whether a comparison lets a candidate through, for `compare --fail-if-worse`."""

from collections.abc import Mapping
from datetime import UTC, datetime

import numpy as np

from sensorserve.evaluation.compare import Comparison, common_outputs
from sensorserve.model.card import ModelCard
from sensorserve.tables.reshape.concat import History

_MAX_LOST_SHARE = 0.1  # Of the rows that the first version answers.


def reasons_to_fail(
    results: Mapping[str, Comparison], history: History, first: ModelCard, second: ModelCard
) -> list[str]:
    """Returns a sentence for each output in which the second version is, or may be, worse.

    An output of which the file has no true value passes, as long as the second version has it.
    """
    reasons, shared = [], common_outputs(first.outputs, second.outputs)
    for column in first.outputs:
        name, field = column.name, history.table.get(column.name)
        if column not in shared:
            reasons.append(f"It has no output {name} of the same unit and type.")
        elif result := results.get(name):
            reasons += _judge(name, result)
        elif field and field.values.filter(history.kept).count():
            reasons.append(f"For {name}, there is no row that both versions answer.")
    return reasons


def _judge(name: str, result: Comparison) -> list[str]:
    reasons, test = [], result.mae_difference
    if test.p_value is None:
        reasons.append(f"For {name}, {result.rows:,} rows are too few to tell.")
    elif test.is_clear and test.mean > 0:
        reasons.append(f"For {name}, it is clearly worse.")
    old, new = (result.rows + lost for lost in reversed(result.unanswered))
    if new < (1 - _MAX_LOST_SHARE) * old:
        reasons.append(
            f"For {name}, it answers {new:,} rows and the other {old:,}. If the unit was stopped "
            "in the rest, leave them out with --where."
        )
    return reasons


def is_in_training_span(history: History, card: ModelCard) -> bool | None:
    """Returns whether some true value is from the time that the version was trained on.

    It returns None if the times cannot tell.
    """
    origin, seconds, timeline = card.provenance, history.seconds, history.table.timeline
    if not (origin and origin.first and origin.last and timeline) or seconds is None:
        return None
    first, last = map(datetime.fromisoformat, (origin.first, origin.last))
    if bool(first.tzinfo) != timeline.zoned:
        return None
    start, end = (time.replace(tzinfo=UTC).timestamp() for time in (first, last))
    times = seconds if history.sampled is None else history.sampled - card.lab_delay
    fields = filter(None, (history.table.get(column.name) for column in card.outputs))
    measured = np.any([field.measured().values.is_not_null() for field in fields], axis=0)
    return bool(np.any(history.kept & measured & (start <= times) & (times <= end)))
