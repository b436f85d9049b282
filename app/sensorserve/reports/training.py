"""Writes the training report, a self-contained HTML file.

Draws the report's charts as images to embed. Users' text stays in the page, out of these.

Words the findings about a trained model, for both the terminal and the report.
"""

from collections.abc import Sequence
from functools import partial

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import PercentFormatter

from sensorserve.common.durations import write_duration
from sensorserve.diagnostics.report import ModelReport
from sensorserve.evaluation.metrics import Values, later_coverage
from sensorserve.model.card import COVERAGE, Provenance
from sensorserve.reports.html import BLUE, GREY, PALE, data_url, new_axes, render, time_axes
from sensorserve.training.train import Outcome

_MAX_POINTS, _TREND_ROWS = 5000, 500

_CLEAR_GAIN = 0.1
_FEW_ROWS = 100
_MANY_LOST = 0.2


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


def rows_back(outcome: Outcome, rows: int) -> str:
    period = outcome.data.period
    time = f" ({write_duration(rows * period)})" if period and rows else ""
    return f"{rows} row{'s' * (rows != 1)}{time}"


def choices(outcome: Outcome) -> list[str]:
    found = [f"Chose {outcome.recipe or 'the linear model: no network was clearly better'}."]
    for output, share in zip(outcome.accuracy.outputs, outcome.shares, strict=True):
        if outcome.recipe and share < 1:
            found.append(
                f"For {output} it goes {share:.0%} of the way from the linear model to that."
                if share
                else f"For {output} it is the linear model alone."
            )
    if lags := outcome.model.card.window - 1:
        found.append(f"Each answer needs {rows_back(outcome, lags)} before it, as `history`.")
        found[-1] += f" {outcome.short_share:.1%} of the rows had too few to be learnt from."
    elif outcome.history and not outcome.history.lags and outcome.sought_lags:
        tried = max(outcome.history.errors, default=0)
        found.append(
            f"Up to {rows_back(outcome, tried)} of history brought no clear gain, so it uses none."
            if tried
            else "Too few rows are consecutive to try any history, so it uses none."
        )
    return found


def serving_cost(report: ModelReport, weights: int) -> str:
    calls = "one fused call" if report.calls == 1 else f"{report.calls} calls"
    return (
        f"It has {weights:,} weight{'s' * (weights != 1)} and is served in {calls}, which took "
        f"{report.latency_us:.0f} µs for one row here."
    )


def warnings(outcome: Outcome) -> list[str]:
    accuracy, found = outcome.accuracy, list(outcome.data.wild)
    if outcome.short_share > _MANY_LOST:
        found.append(
            f"{outcome.short_share:.0%} of the rows with a target have too little history, and "
            "were not learnt from. Gaps, removed rows and assets logged at another rate cut it."
        )
    if (history := outcome.history) and not outcome.sought_lags and history.gain > _CLEAR_GAIN:
        found.append(
            f"History would help: in a quick test, {rows_back(outcome, history.lags)} of it cut "
            f"the error by {history.gain:.0%}. Give --lags auto, if requests can carry `history`."
        )
    for (output, ours), misses in zip(
        accuracy.outputs.items(), outcome.relative_residuals.T, strict=True
    ):
        if (mean := accuracy.baselines["mean"][output].mae) <= ours.mae:
            found.append(
                f"For {output} the network loses to the training mean: its mean absolute error is "
                f"{ours.mae:.4g}, against {mean:.4g}."
            )
        elif ours.mae > 0.98 * mean:
            found.append(f"For {output} it is hardly better than the training mean.")
        if (linear := accuracy.baselines["linear"][output].mae) < ours.mae:
            found.append(
                f"For {output} the network loses to a linear model: its mean absolute error is "
                f"{ours.mae:.4g}, against {linear:.4g}. Leave its size to the search."
            )
        if abs(ours.bias) > ours.rmse / 2:
            found.append(
                f"For {output} the network is {abs(ours.bias):.4g} too "
                f"{'high' if ours.bias > 0 else 'low'} on average in the validation rows, so the "
                "process may have moved since the earlier ones."
            )
        if (count := int(np.isfinite(misses).sum())) < _FEW_ROWS <= accuracy.rows:
            found.append(f"Only {count} rows validate {output}, so its figures are rough.")
        if count >= _FEW_ROWS and (covered := later_coverage(misses)) < 0.7:
            found.append(
                f"For {output} the errors grew during the validation rows: 90% intervals from "
                f"their first half cover {covered:.0%} of the second. Expect more drift."
            )
    if accuracy.rows < _FEW_ROWS:
        found.append(
            f"Only {accuracy.rows} rows validate it, so its errors and intervals are rough."
        )
    if outcome.cut_short:
        found.append(
            "The time budget ran out before every setting was tried, so another run may choose "
            "differently. Raise --time-budget."
        )
    return found
