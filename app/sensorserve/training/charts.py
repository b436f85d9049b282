"""Draws the report's charts as images to embed. Users' text stays in the page, out of these."""

import base64
import io

import numpy as np
from matplotlib.axes import Axes
from matplotlib.dates import AutoDateLocator, ConciseDateFormatter
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from sensorserve.model.card import COVERAGE
from sensorserve.training.measure import Values, later_coverage
from sensorserve.training.train import Outcome

_MAX_POINTS = 5000
_BLUE, _GREY = "#1f63b0", "#555555"


def charts(outcome: Outcome, output: int) -> dict[str, str]:
    """Draws one output's charts, and returns each one's data URL under its description."""
    known = np.isfinite(outcome.residuals[:, output])
    rows, residuals = outcome.validation[known], outcome.residuals[known, output]
    shown = slice(None, None, 1 + len(rows) // _MAX_POINTS)
    dots = {"s": 6, "alpha": 0.35, "linewidths": 0, "color": _BLUE}

    against = _axes("Actual", "Predicted")
    truth = outcome.data.truth[rows, output]
    against.scatter(truth[shown], (truth + residuals)[shown], **dots)  # type: ignore[arg-type]
    against.axline((truth[0], truth[0]), slope=1, color=_GREY, linewidth=1)

    seconds, margin = outcome.data.seconds, outcome.margins.complete[output]
    over_time = _axes("Row" if seconds is None else "Time", "Predicted minus actual")
    when = rows + 1 if seconds is None else (seconds[rows] * 1000).astype("datetime64[ms]")
    over_time.axhspan(-margin, margin, color=_GREY, alpha=0.15, linewidth=0)
    over_time.scatter(when[shown], residuals[shown], **dots)  # type: ignore[arg-type]
    if seconds is not None:
        over_time.xaxis.set_major_formatter(ConciseDateFormatter(AutoDateLocator()))

    return {
        "Predicted against actual": _data_url(against),
        "Residuals over time. The band is the 90% interval.": _data_url(over_time),
        "Interval coverage on the later half of the validation rows, "
        "if calibrated on the earlier half alone": _data_url(_coverage_chart(residuals)),
    }


def _coverage_chart(residuals: Values) -> Axes:
    axes, levels = _axes("Promised", "Covered"), np.linspace(0.5, 0.95, 10)
    axes.plot(levels, [later_coverage(residuals, level) for level in levels], "o-", color=_BLUE)
    axes.axline((COVERAGE, COVERAGE), slope=1, color=_GREY, linewidth=1)
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(PercentFormatter(1, decimals=0))
    return axes


def _axes(x: str, y: str) -> Axes:
    figure = Figure(figsize=(4.2, 3.4))
    figure.subplots_adjust(left=0.17, right=0.97, bottom=0.16, top=0.95)
    axes = figure.add_subplot(xlabel=x, ylabel=y)
    axes.spines[["top", "right"]].set_visible(False)
    return axes


def _data_url(axes: Axes) -> str:
    image = io.BytesIO()
    assert isinstance(axes.figure, Figure)
    axes.figure.savefig(image, format="png", dpi=150, metadata={"Software": None})
    return f"data:image/png;base64,{base64.b64encode(image.getvalue()).decode()}"
