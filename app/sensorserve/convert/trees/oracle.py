"""Compares an ensemble's graph with the library that it came from."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from sensorserve.common.arrays import Float64Array, Mask
from sensorserve.compiler.frontend.export import ignore_warnings
from sensorserve.compiler.graph import Graph
from sensorserve.convert.trees.source import Source
from sensorserve.inference.backends.runners import CpuRunner
from sensorserve.inference.loading.verify import verify
from sensorserve.model.card import ModelCard
from sensorserve.model.format.network import MAX_SAMPLES, Network, measure_shapes

# As shares of an output's largest value. The results are float32 even if the sums are float64.
_TOLERANCES = {"float32": 2e-5, "float64": 2e-7}


def checked_network(source: Source, graph: Graph, card: ModelCard, rows: NDArray[Any]) -> Network:
    """Returns the network, with some of the library's answers, if it gives them for every row."""
    measure_shapes(graph, torch.from_numpy(rows))
    tolerance, runner = _TOLERANCES[card.input_dtype], CpuRunner(graph)
    theirs, near_tie = _library_answers(source, rows, tolerance)
    ours, is_class = runner(rows), np.array([column.is_discrete for column in card.outputs])
    if not np.isfinite(ours).all():
        raise ValueError("it gives NaN, or values that are too large for float32")
    sizes = 1 if source.classes else np.abs(theirs).max(axis=0)
    wrong = ~(np.abs(ours - theirs) <= np.where(is_class, 0, tolerance * sizes))
    wrong[:, is_class] &= ~near_tie
    if wrong.any():
        row, output = np.argwhere(wrong)[0]
        raise ValueError(
            f"{source.library} gives {card.outputs[output].name} = {theirs[row, output]:.7g}, and "
            f"its trees as Treelite reads them give {ours[row, output]:.7g}, for the readings "
            f"{str(rows[row].tolist())[:300]}. It has a setting that is not supported"
        )
    kept = np.argsort(near_tie.any(axis=1), kind="stable")[:MAX_SAMPLES]
    theirs[:, is_class] = np.where(near_tie, ours[:, is_class], theirs[:, is_class])
    network = Network(graph, torch.from_numpy(rows[kept]), torch.from_numpy(theirs[kept]).float())
    verify(network, runner)
    return network


def _library_answers(
    source: Source, rows: NDArray[Any], tolerance: float
) -> tuple[Float64Array, Mask]:
    """Returns the outputs, and for each target the rows whose class rounding may decide."""
    with ignore_warnings():  # Of rows that have no column names.
        y = source.predict(rows.copy())
    y = np.asarray(np.hstack(y) if isinstance(y, list) else y, float).reshape(len(rows), -1)
    if not source.classes:
        return y, np.empty((len(rows), 0), bool)
    counts = [len(labels) for labels in source.classes]
    if y.shape[1] < sum(counts):  # It gives only each second class's probability.
        y = np.stack([1 - y, y], axis=2).reshape(len(rows), -1)
    targets = np.split(y, np.cumsum(counts)[:-1], axis=1)
    ties = [(p >= p.max(axis=1, keepdims=True) - 2 * tolerance).sum(axis=1) > 1 for p in targets]
    columns = [part for p in targets for part in (p, p.argmax(axis=1))]
    return np.column_stack(columns), np.column_stack(ties)
