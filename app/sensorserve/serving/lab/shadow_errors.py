"""Compares a live version and its shadow on the same lab values."""

from dataclasses import dataclass

import numpy as np

from sensorserve.evaluation.metrics import score
from sensorserve.feedback.correction.replay import AssetState


@dataclass(frozen=True)
class LabErrors:
    """Both versions' mean absolute errors: after their own corrections, and raw."""

    values: int
    live_mae: float
    shadow_mae: float
    live_raw_mae: float
    shadow_raw_mae: float


def lab_errors(live: dict[str, AssetState], shadow: dict[str, AssetState]) -> dict[str, LabErrors]:
    """Returns each output's errors on all assets' latest values, except those both refused."""
    errors: dict[str, list[tuple[float, ...]]] = {}
    for asset, state in live.copy().items():
        shadow_errors = other.recent_errors if (other := shadow.get(asset)) else {}
        for output, by_id in state.recent_errors.items():
            for key, a in by_id.items():
                if (b := shadow_errors.get(output, {}).get(key)) and not (a.refusal and b.refusal):
                    row = a.forecast_error, b.forecast_error, a.residual, b.residual
                    errors.setdefault(output, []).append(row)
    return {
        output: LabErrors(len(rows), *(score(column).mae or 0.0 for column in np.transpose(rows)))
        for output, rows in errors.items()
    }
