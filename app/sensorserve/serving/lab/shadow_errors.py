"""Compares a live version and its shadow on the same lab values."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from sensorserve.feedback.correction.replay import AssetState


@dataclass(frozen=True)
class LabErrors:
    """Mean absolute errors on the same lab values: after each one's own offsets, and before."""

    values: int
    live_mae: float
    shadow_mae: float
    live_raw_mae: float
    shadow_raw_mae: float


def lab_errors(
    live: dict[str, AssetState], candidate: dict[str, AssetState]
) -> dict[str, LabErrors]:
    """Uses each asset's latest values. One counts unless both versions found it implausible."""
    sizes: dict[str, list[Sequence[float]]] = {}
    for asset, state in live.copy().items():
        theirs = other.misses if (other := candidate.get(asset)) else {}
        for output in state.misses.keys() & theirs.keys():
            ours = state.misses[output]
            pairs = [(a, b) for key, a in ours.items() if (b := theirs[output].get(key))]
            sizes.setdefault(output, []).extend(
                (a.miss, b.miss, a.residual, b.residual)
                for a, b in pairs
                if not (a.refusal and b.refusal)
            )
    return {
        output: LabErrors(len(found), *np.abs(found).mean(axis=0).tolist())
        for output, found in sizes.items()
        if found
    }
