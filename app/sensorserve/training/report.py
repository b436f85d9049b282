"""Writes the training report, a self-contained HTML file."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from sensorserve.model.card import Provenance
from sensorserve.training.charts import charts
from sensorserve.training.measure import later_coverage
from sensorserve.training.pages import render
from sensorserve.training.train import Outcome
from sensorserve.training.verdict import choices, rows_back, warnings


def render_report(
    name: str, outcome: Outcome, notes: Sequence[str], cost: str, origin: Provenance
) -> str:
    outputs, truth = range(len(outcome.data.outputs)), outcome.data.truth[outcome.validation]
    return render(
        "report.html",
        name=name,
        outcome=outcome,
        card=outcome.model.card,
        accuracy=outcome.accuracy,
        notes=notes,
        choices=[*choices(outcome), cost],
        warnings=warnings(outcome),
        origin=origin,
        variances=np.nanvar(truth, axis=0),
        charts=[charts(outcome, i) for i in outputs],
        coverage=[later_coverage(each) for each in outcome.relative_residuals.T],
        widths=np.nanquantile(outcome.widths, [0.05, 0.95], axis=0).T,
        response=partial(_response, outcome),
    )


def _response(outcome: Outcome, sensor: int, output: int) -> tuple[str, str]:
    """Returns the points of a small plot of the step response, and when it is half complete."""
    change, rows = outcome.responses[sensor, :, output], np.array(outcome.edges[1:]) - 1
    if not (size := np.abs(change).max()):
        return "0,15 120,15", ""
    xs, ys = 120 * rows / rows[-1], 15 - 14 * change / size
    points = " ".join(f"{x:.1f},{y:.1f}" for x, y in zip(xs, ys, strict=True))
    if abs(change[-1]) < size / 2:
        return f"0,15 {points}", "it fades"
    box = int((change / change[-1] >= 0.5).argmax())
    first = f"{outcome.edges[box]} to " * int(outcome.edges[box] < rows[box])
    return f"0,15 {points}", first + rows_back(outcome, int(rows[box]))
