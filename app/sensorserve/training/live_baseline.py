"""Measures the version in service on the rows that validate a new one."""

from dataclasses import dataclass

import numpy as np

from sensorserve.common.arrays import Float64Array
from sensorserve.common.missing import mark_missing, sentinel_values
from sensorserve.evaluation.compare import (
    Answers,
    answers_in_order,
    common_outputs,
    compare_answers,
)
from sensorserve.inference.predictor import Predictor
from sensorserve.tables.reshape.concat import History
from sensorserve.training.data.dataset import Dataset
from sensorserve.training.train import Outcome

_MUCH_WORSE = 1.5  # The version in service may have been fitted to these rows, so 1 is too strict.
_FAR_WORSE = 5  # It needs no test, which a few wild rows would fail.


@dataclass(frozen=True)
class LiveModelBaseline:
    """What the version in service makes of the training files."""

    version: str
    predictor: Predictor
    answers: dict[str, Float64Array]  # For each of the files' rows.
    forgotten: list[float]  # Its sentinels that the new model will take for real values.

    @staticmethod
    def of(
        version: str, predictor: Predictor, history: History, data: Dataset
    ) -> "LiveModelBaseline":
        answers = answers_in_order(history, predictor, margins=False)
        forgotten = [
            each
            for each in predictor.card.missing_values
            if any(np.isin(v, sentinel_values([each])).any() for v in (data.readings, data.truth))
        ]
        return LiveModelBaseline(
            version, predictor, {k: a.predictions for k, a in answers.items()}, forgotten
        )

    def judge(self, outcome: Outcome) -> tuple[list[str], list[str]]:
        """Returns a line on each output, and the warnings."""
        data, card, label = outcome.data, self.predictor.card, f"version {self.version}"
        order = outcome.validation.argsort()
        rows, residuals = outcome.validation[order], outcome.residuals[order]
        lines, warnings = [], []
        for column in common_outputs(data.outputs, card.outputs):
            truth = data.truth[rows, i := data.outputs.index(column)]
            theirs = Answers(self.answers[column.name][data.places[data.rows[rows]]])
            ours = Answers(truth + residuals[:, i])
            if found := compare_answers(mark_missing(truth, card.missing_values), theirs, ours):
                old, new = found.first.mae or 0, found.second.mae or 0
                lines.append(
                    f"For {column.name}, {label}, which is in service, has an MAE of {old:.4g} on "
                    f"{found.rows:,} of those rows, against {new:.4g}."
                )
                if new > old * (_MUCH_WORSE if found.mae_difference.is_clear else _FAR_WORSE):
                    warnings.append(
                        f"For {column.name} the new model is MUCH WORSE than {label}, which is in "
                        f"service: its MAE is {new:.4g}, against {old:.4g}."
                    )
        warnings += [
            f"The data holds {each:.10g}, which {label} takes for a missing value and the new "
            f"model does not. Train again with --missing {each:.10g}."
            for each in self.forgotten
        ]
        if not lines:
            lines = [f"It has no output or row in common with {label}, so they were not compared."]
        return lines, warnings
