"""Compares a newly trained model with the live version, on the new model's validation rows."""

import logging
from pathlib import Path

import numpy as np

from sensorserve.common.missing import mark_missing, sentinel_values
from sensorserve.errors import SensorserveError
from sensorserve.evaluation.compare import (
    Answers,
    answers_by_output,
    common_outputs,
    compare_answers,
)
from sensorserve.inference.served_model import ServedModel
from sensorserve.registry.folder import scan
from sensorserve.registry.open import open_live
from sensorserve.tables.options import Selection
from sensorserve.tables.reshape.concat import History
from sensorserve.training.data.dataset import Dataset
from sensorserve.training.provenance import describe_join_mismatch
from sensorserve.training.train import TrainingResult

log = logging.getLogger(__name__)

# Ratios of the new model's MAE to the live version's, above which the new one is much worse.
_MUCH_WORSE = 1.5  # The live version may have been fitted to these rows, so 1 is too strict.
_FAR_WORSE = 5  # This one needs no significance test, which a few outliers would defeat.


class LiveModelBaseline:
    """Holds the live version's predictions for every row of the training files."""

    def __init__(self, live: ServedModel, history: History, data: Dataset) -> None:
        self._label, self._card = f"version {live.version}", live.card
        self._answers = answers_by_output(history, live.predictor, margins=False)
        self._lost_sentinels = [
            value
            for value in live.card.missing_values
            if any(np.isin(v, sentinel_values([value])).any() for v in (data.readings, data.truth))
        ]

    def compare(self, result: TrainingResult) -> tuple[list[str], list[str]]:
        """Returns a line on each output that both have, and warnings where the new one is worse."""
        data, card, label = result.data, self._card, self._label
        order = result.validation.argsort()
        rows, residuals = result.validation[order], result.residuals[order]
        file_rows = data.file_rows[data.target_rows[rows]]
        lines, warnings = [], []
        for column in common_outputs(data.outputs, card.outputs):
            truth = data.truth[rows, i := data.outputs.index(column)]
            live = Answers(self._answers[column.name].predictions[file_rows])
            trained = Answers(truth + residuals[:, i])
            known = mark_missing(truth, card.missing_values)
            if compared := compare_answers(column, known, live, trained):
                old, new = compared.first.mae or 0, compared.second.mae or 0
                lines.append(
                    f"For {column.name}, {label}, which is live, has an MAE of {old:.4g} on "
                    f"{compared.rows:,} of the validation rows, against {new:.4g}."
                )
                if new > old * (_MUCH_WORSE if compared.mae_difference.is_clear else _FAR_WORSE):
                    warnings.append(
                        f"For {column.name} the new model is MUCH WORSE than {label}, which is "
                        f"live: its MAE is {new:.4g}, against {old:.4g}."
                    )
        warnings += [
            f"The data holds {sentinel:.10g}, which {label} treats as a missing value and the new "
            f"model does not. Train again with --missing {sentinel:.10g}."
            for sentinel in self._lost_sentinels
        ]
        if not lines:
            lines = [f"It has no output or row in common with {label}, so they were not compared."]
        return lines, warnings


def load_live_baseline(
    folder: Path, name: str, history: History, data: Dataset, selection: Selection
) -> LiveModelBaseline | None:
    """Runs the live version on the rows. Returns None if there is none, or it cannot take them."""
    if name not in scan(folder)[0] or (live := open_live(folder, name)) is None:
        return None
    if why := describe_join_mismatch(live.card, selection):
        log.warning("Version %s %s, so comparing them may be unfair to it.", live.version, why)
    try:
        return LiveModelBaseline(live, history, data)
    except SensorserveError as error:
        reason = error.with_hint()
        log.warning("The new model cannot be compared with version %s. %s", live.version, reason)
        return None
