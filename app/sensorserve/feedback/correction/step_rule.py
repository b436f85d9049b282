"""How far lab values may move an output's correction without an operator."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from sensorserve.feedback.observation import Step
from sensorserve.model.card import ModelCard

_FAR_DEVIATIONS = 3  # Of the output in training.
_SLIP = 5


def may_have_slipped(measured: float, residual: float) -> bool:
    """Returns whether a value and its prediction differ as by a decimal point, or more."""
    smaller, larger = sorted([abs(measured), abs(measured - residual)])
    return larger > _SLIP * smaller


@dataclass(frozen=True)
class StepRule:
    """One output's range and deviation in training, and the steps that were confirmed for it."""

    low: float = -math.inf
    high: float = math.inf
    deviation: float | None = None  # None if the model was never measured on data.
    confirmed: Sequence[Step] = ()
    starts_midway: bool = False  # Whether earlier values are too old to be replayed.

    @staticmethod
    def of(card: ModelCard, output: int, confirmed: Sequence[Step] = ()) -> "StepRule":
        """Reads it from the card. `confirmed` may have other outputs' steps too."""
        column = card.outputs[output]
        own = [step for step in confirmed if step.output == column.name]
        if not card.accuracy or column.min is None or column.max is None:
            return StepRule(confirmed=own)
        of_mean = card.accuracy.baselines.get("mean", {}).get(column.name)
        return StepRule(column.min, column.max, of_mean.rmse if of_mean else column.scale, own)

    @property
    def default_limit(self) -> float:
        """The width of the training range, on top of any confirmed step."""
        confirmed = max((abs(step.offset) for step in self.confirmed), default=0)
        return (self.high - self.low or math.inf) + confirmed

    def is_far(self, measured: float, residual: float, offset: float) -> bool:
        """Returns whether a value is too far from the prediction to be believed unasked.

        One that is near the model's own prediction never is, so a correction can always end.
        """
        corrected = measured - residual + offset
        if measured == 0:  # What an analyser gives while it is off.
            return True
        distance = min(abs(residual - offset), abs(residual))
        if self.deviation is None:
            return distance > abs(corrected) / 2
        outside = max(self.low - measured, measured - self.high) > self.deviation
        is_large = distance > _FAR_DEVIATIONS * self.deviation
        return distance > self.high - self.low or (outside and is_large)

    def is_confirmed(self, time: float, residual: float, *, is_first: bool) -> bool:
        """Returns whether the sample belongs to a step that an operator has confirmed.

        Once the step's own samples are too old to be replayed, the first at its level stand in.
        """
        return any(
            time >= step.start.timestamp()
            and (
                time <= step.end.timestamp()
                or (is_first and abs(residual - step.offset) < abs(step.offset) / 2)
            )
            for step in self.confirmed
        )
