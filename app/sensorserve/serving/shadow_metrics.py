"""Counts how far a shadow disagrees with the live version, and reads the totals back."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from prometheus_client import CollectorRegistry, Counter, Gauge
from prometheus_client.core import Metric

from sensorserve.serving.catalog import ServedModel

_PAIR = ["model", "version", "shadow"]
_RESULTS = "scored", "dropped", "skipped", "failed"
_PREFIX = "sensorserve_shadow_"


@dataclass(frozen=True)
class Disagreement:
    """The shadow's own prediction minus the live version's, over the scored rows."""

    mean: float
    mean_absolute: float
    rms: float
    largest: float


class ShadowMetrics:
    def __init__(self, registry: CollectorRegistry) -> None:
        self._rows = Counter(
            f"{_PREFIX}rows", "Rows offered to a shadow.", [*_PAIR, "result"], registry=registry
        )
        self._sums = Counter(
            f"{_PREFIX}difference",
            "Summed distances of a shadow's predictions, above and below the live version's.",
            [*_PAIR, "output", "side"],
            registry=registry,
        )
        self._squares = Counter(
            f"{_PREFIX}squared_difference",
            "Summed squares of those distances.",
            [*_PAIR, "output"],
            registry=registry,
        )
        self._largest = Gauge(
            f"{_PREFIX}largest_difference",
            "The largest of those distances.",
            [*_PAIR, "output"],
            multiprocess_mode="max",
            registry=registry,
        )
        self._records = defaultdict[tuple[str, ...], float](float)

    def count(
        self,
        live: ServedModel,
        shadow: ServedModel,
        rows: Mapping[str, int],
        differences: Mapping[str, NDArray[np.float64]],
    ) -> None:
        pair = live.name, live.version, shadow.version
        for output, values in differences.items():
            key = *pair, output
            self._sums.labels(*key, "above").inc(float(values.clip(min=0).sum()))
            self._sums.labels(*key, "below").inc(-float(values.clip(max=0).sum()))
            self._squares.labels(*key).inc(float(np.square(values).sum()))
            self._records[key] = max(self._records[key], float(np.abs(values).max()))
            self._largest.labels(*key).set(self._records[key])
        for result, count in rows.items():
            self._rows.labels(*pair, result).inc(count)


def shadow_totals(
    families: Iterable[Metric], live: ServedModel, shadow: ServedModel
) -> tuple[dict[str, int], dict[str, Disagreement]]:
    """Returns the rows by result, and each output's disagreement, from all the workers' metrics."""
    pair, totals = [live.name, live.version, shadow.version], defaultdict[object, float](float)
    for family in (each for each in families if each.name.startswith(_PREFIX)):
        for name, labels, value, *_ in family.samples:
            if [*map(labels.get, _PAIR)] == pair and not name.endswith("_created"):
                kind = labels.get("result") or labels.get("side") or family.name[len(_PREFIX) :]
                totals[kind, labels.get("output")] = value
    rows, outputs = {result: int(totals[result, None]) for result in _RESULTS}, {}
    for name in live.predictor.outputs:
        if (count := rows["scored"]) and name in shadow.predictor.outputs:
            above, below = totals["above", name] / count, totals["below", name] / count
            rms = math.sqrt(totals["squared_difference", name] / count)
            largest = totals["largest_difference", name]
            outputs[name] = Disagreement(above - below, above + below, rms, largest)
    return rows, outputs
