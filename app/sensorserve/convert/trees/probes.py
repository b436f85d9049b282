"""Makes rows that put an ensemble's splits to the test."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from sensorserve.common.arrays import Indices
from sensorserve.convert.trees.ensemble import Ensemble
from sensorserve.convert.trees.source import Source
from sensorserve.model.card import Column

_THRESHOLDS, _MOST_VALUES = 1024, 2**21  # That are tested; in their rows, for each reading tried.
_LARGEST = 1e30  # A threshold beyond it only parts the missing readings from the others.


def probe_rows(source: Source, inputs: list[Column], *, with_nan: bool) -> NDArray[Any]:
    """Returns rows that reach a split with a reading on its threshold, beside it, 0 or missing.

    Between them they also have each label of each category.
    """
    ensemble, random = source.ensemble, np.random.default_rng(0)
    most = max(16, min(_THRESHOLDS, _MOST_VALUES // len(inputs)))
    tested = random.permutation(len(ensemble.thresholds))[:most]
    splits, limits = ensemble.owners[tested], ensemble.thresholds[tested].clip(-_LARGEST, _LARGEST)
    labels = max(len(column.labels or ()) for column in inputs)
    rows = _random_rows(ensemble, inputs, max(len(splits) + 16, labels))
    reaching = _led_to(ensemble, splits, rows[: len(splits)].copy())
    readings = [limits, np.nextafter(limits, -np.inf), np.nextafter(limits, np.inf), 0]
    readings += [np.nan] * with_nan + ([] if source.missing is None else [source.missing])
    tried = np.repeat(reaching[:, None], len(readings), 1)
    for i, reading in enumerate(readings):
        tried[np.arange(len(splits)), i, ensemble.features[splits]] = reading
    gaps = np.where((random.random(rows[:256].shape) < 0.3) & with_nan, np.nan, rows[:256])
    rows = np.concatenate([tried.reshape(-1, len(inputs)), rows, gaps])
    for i, column in enumerate(inputs):
        if column.labels:
            rows[:, i] = np.floor(rows[:, i]).clip(0, len(column.labels) - 1)
    return rows


def thresholds_by_input(ensemble: Ensemble) -> list[NDArray[Any]]:
    """Returns the readings just above each input's thresholds, which are plausible ones."""
    usual = np.abs(ensemble.thresholds) < _LARGEST
    features = ensemble.features[ensemble.owners[usual]]
    order = np.argsort(features, kind="stable")
    starts = features[order].searchsorted(np.arange(1, ensemble.inputs))
    return np.split(np.nextafter(ensemble.thresholds[usual][order], np.inf), starts)


def _random_rows(ensemble: Ensemble, inputs: list[Column], count: int) -> NDArray[Any]:
    rows, random = np.zeros((count, len(inputs)), ensemble.dtype), np.random.default_rng(1)
    for i, (column, readings) in enumerate(zip(inputs, thresholds_by_input(ensemble), strict=True)):
        if column.labels:
            rows[:, i] = random.permutation(count) % len(column.labels)
        elif len(readings):
            rows[:, i] = random.choice(readings, count)
    return rows


def _led_to(ensemble: Ensemble, splits: Indices, rows: NDArray[Any]) -> NDArray[Any]:
    """Changes each row so that it takes the way to its split, at the splits with one threshold."""
    count = len(ensemble.children)
    parents, limits = np.full(count + 1, -1), np.full(count, np.nan, ensemble.dtype)
    reached = ensemble.reached_from(ensemble.roots)
    parents[ensemble.children[reached]] = reached[:, None]
    usual = np.abs(ensemble.thresholds) < _LARGEST
    usual &= np.bincount(ensemble.owners)[ensemble.owners] == 1
    limits[ensemble.owners[usual]] = ensemble.thresholds[usual]
    at, nodes = np.arange(len(rows)), splits
    while (has_parent := parents[nodes] >= 0).any():
        at, below, nodes = at[has_parent], nodes[has_parent], parents[nodes[has_parent]]
        cells, limit = (at, ensemble.features[nodes]), limits[nodes]
        left, right = np.fmin(rows[cells], limit), np.fmax(rows[cells], np.nextafter(limit, np.inf))
        rows[cells] = np.where(ensemble.children[nodes, 0] == below, left, right)
    return rows
