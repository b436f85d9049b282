"""Draws the report's charts as images to embed. Users' text stays in the page, out of these."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import PercentFormatter

from sensorserve.model.card import COVERAGE
from sensorserve.training.drawing import BLUE, GREY, PALE, data_url, new_axes, time_axes
from sensorserve.training.measure import Values, later_coverage
from sensorserve.training.train import Outcome

_MAX_POINTS, _TREND_ROWS = 5000, 500


def charts(outcome: Outcome, output: int) -> dict[str, str]:
    """Draws one output's charts, and returns each one's data URL under its description."""
    known = np.isfinite(outcome.residuals[:, output])
    rows, residuals = outcome.validation[known], outcome.residuals[known, output]
    shown = slice(None, None, 1 + len(rows) // _MAX_POINTS)
    dots = {"s": 6, "alpha": 0.35, "linewidths": 0, "color": BLUE}

    against = new_axes("Actual", "Predicted")
    truth = outcome.data.truth[rows, output]
    against.scatter(truth[shown], (truth + residuals)[shown], **dots)  # type: ignore[arg-type]
    against.axline((truth[0], truth[0]), slope=1, color=GREY, linewidth=1)

    seconds, widths = outcome.data.seconds, outcome.widths[known, output]
    when = rows + 1 if seconds is None else (seconds[rows] * 1000).astype("datetime64[ms]")
    order = rows.argsort()
    over_time = time_axes(seconds is not None, "Predicted minus actual", 4.2)
    over_time.axhline(0, color=GREY, linewidth=1)
    over_time.scatter(when[shown], residuals[shown], **dots)  # type: ignore[arg-type]

    trend, last = time_axes(seconds is not None, "", 13), order[-_TREND_ROWS:]
    predicted = (truth + residuals)[last]
    trend.vlines(when[last], predicted - widths[last], predicted + widths[last], PALE)
    trend.plot(when[last], predicted, color=BLUE, linewidth=1, label="Predicted")
    trend.plot(when[last], truth[last], ".", color="black", markersize=3, label="Measured")
    trend.legend(loc="lower right", bbox_to_anchor=(1, 1), ncols=2, frameon=False, borderaxespad=0)

    return {
        f"The last {len(last)} validation rows, with their 90% intervals": data_url(trend),
        "Predicted against actual": data_url(against),
        "Residuals over time": data_url(over_time),
        "Interval coverage on the later half of the validation rows, if calibrated on the earlier "
        "half alone": data_url(_coverage_chart(outcome.relative_residuals[known, output])),
    }


def _coverage_chart(residuals: Values) -> Axes:
    axes, levels = new_axes("Promised", "Covered"), np.linspace(0.5, 0.95, 10)
    axes.plot(levels, [later_coverage(residuals, level) for level in levels], "o-", color=BLUE)
    axes.axline((COVERAGE, COVERAGE), slope=1, color=GREY, linewidth=1)
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(PercentFormatter(1, decimals=0))
    return axes
