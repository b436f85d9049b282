"""Writes the training report: a self-contained HTML page, whose findings `train` also prints."""

from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np
from matplotlib.ticker import PercentFormatter

from sensorserve.common.durations import format_duration
from sensorserve.evaluation.metrics import later_coverage
from sensorserve.model.card import COVERAGE
from sensorserve.reports.html import BLUE, GREY, PALE, data_url, new_axes, render, time_axes
from sensorserve.training.calibration.intervals import errors_grew
from sensorserve.training.publish import PublishedVersion
from sensorserve.training.train import TrainingResult

_MAX_POINTS, _TREND_ROWS = 5000, 500
_FEW_ROWS = 100
_MIN_GAIN_TO_ADVISE_LAGS, _MAX_SHORT_HISTORY_SHARE = 0.1, 0.2


def render_report(
    name: str, version: PublishedVersion, notes: Sequence[str], verdict: Sequence[str]
) -> str:
    """Returns the report's HTML.

    `notes` says how the files were read, and `verdict` why the version did not go live.
    """
    result = version.result
    return render(
        "report.html",
        name=name,
        result=result,
        card=result.model.card,
        accuracy=result.accuracy,
        notes=notes,
        verdict=verdict,
        comparisons=version.comparisons,
        description=[*describe_model(result), describe_cost(version)],
        warnings=find_warnings(result),
        variances=np.nanvar(result.data.truth[result.validation], axis=0),
        charts=[_draw_charts(result, output) for output in range(len(result.data.outputs))],
        coverage=[later_coverage(output) for output in result.relative_residuals.T],
        widths=np.nanquantile(result.half_widths, [0.05, 0.95], axis=0).T,
        sparkline=partial(_step_response_sparkline, result),
    )


def describe_model(result: TrainingResult) -> list[str]:
    """Returns sentences on the model that the search chose, and the history that it needs."""
    lines, outputs = ["Chose a blend of:"], result.accuracy.outputs
    for candidate, shares in result.shares.items():
        parts = (f"{s:.0%} of {name}" for name, s in zip(outputs, shares, strict=True) if s)
        lines.append(f"- {candidate}: {', '.join(parts)}")
    if len(result.shares) == 1:
        lines = [f"Chose {next(iter(result.shares))}."]
    if lags := result.lag_choice.lags:
        lines.append(
            f"Each prediction needs {_rows(result, lags)} before it, as `history`. "
            f"{result.short_history_share:.1%} of the rows had fewer, and were not trained on."
        )
    elif result.lag_choice.is_automatic:
        tried = max(result.lag_choice.errors, default=0)
        lines.append(
            f"Up to {_rows(result, tried)} of history brought no clear gain, so it uses none."
            if tried
            else "Too few rows are consecutive to try any history, so it uses none."
        )
    return lines


def describe_cost(version: PublishedVersion) -> str:
    """Returns a sentence on the model's size, and its latency as measured on this machine."""
    compiled, weights = version.compiled, version.result.weight_count
    calls = "one fused call" if compiled.calls == 1 else f"{compiled.calls} calls"
    return (
        f"It has {weights:,} weight{'s' * (weights != 1)} and is served in {calls}, which took "
        f"{compiled.latency_us:.0f} µs for one row here."
    )


def find_warnings(result: TrainingResult) -> list[str]:
    """Returns a warning for each weakness in the data, the model or the search."""
    warnings = []
    if (short := result.short_history_share) > _MAX_SHORT_HISTORY_SHARE:
        warnings.append(
            f"{short:.0%} of the rows with a target have too little history, and were not trained "
            "on. History ends at a gap, a removed row, or a change in the logging rate."
        )
    lags, errors = result.lag_choice.advised, result.lag_choice.errors
    if lags and (gain := 1 - errors[lags] / errors[0]) > _MIN_GAIN_TO_ADVISE_LAGS:
        warnings.append(
            f"History would help: in a quick test, {_rows(result, lags)} of it cut the error by "
            f"{gain:.0%}. Give --lags auto, if requests can carry `history`."
        )
    warnings += _output_warnings(result)
    if (rows := result.accuracy.rows) < _FEW_ROWS:
        warnings.append(f"Only {rows} rows validate it, so its errors and intervals are rough.")
    if result.ran_out_of_time:
        warnings.append(
            "The time budget ran out before the search was complete, so another run may choose "
            "differently. Raise --time-budget."
        )
    return warnings


def _output_warnings(result: TrainingResult) -> Iterator[str]:
    accuracy = result.accuracy
    for output, residuals in zip(accuracy.outputs, result.relative_residuals.T, strict=True):
        errors = accuracy.outputs[output]
        mean, linear = (accuracy.baselines[name][output].mae for name in ("mean", "linear"))
        loses = f"For {output} the network, with an MAE of {errors.mae:.4g}, loses to"
        if errors.mae >= mean:
            yield f"{loses} the training mean, with {mean:.4g}."
        elif errors.mae > 0.98 * mean:
            yield f"For {output} the network is hardly better than the training mean."
        if errors.mae > linear:
            yield f"{loses} a linear model, with {linear:.4g}. Leave its size to the search."
        if abs(errors.bias) > errors.rmse / 2:
            yield (
                f"For {output} the network is {abs(errors.bias):.4g} too "
                f"{'high' if errors.bias > 0 else 'low'} on average in the validation rows, so the "
                "process may have drifted since the earlier ones."
            )
        if (count := int(np.isfinite(residuals).sum())) < _FEW_ROWS <= accuracy.rows:
            yield f"Only {count} rows validate {output}, so its figures are rough."
        if errors_grew(residuals):
            covered = later_coverage(residuals)
            yield (
                f"For {output} the errors grew: intervals from the first half of the validation "
                f"rows cover {covered:.0%} of the second. So they are calibrated on the second."
            )


def _rows(result: TrainingResult, count: int) -> str:
    """Writes a number of rows with the time that they span, such as "8 rows (8m)"."""
    period = result.data.period
    duration = f" ({format_duration(count * period)})" if period and count else ""
    return f"{count} row{'s' * (count != 1)}{duration}"


def _step_response_sparkline(result: TrainingResult, sensor: int, output: int) -> tuple[str, str]:
    """Returns the SVG points of a step response, and the time that it takes to reach 50%."""
    response = result.step_responses[sensor, :, output]
    last_lags = np.array(result.lag_edges[1:]) - 1
    if not (peak := np.abs(response).max()):
        return "0,15 120,15", ""
    xs, ys = 120 * last_lags / last_lags[-1], 15 - 14 * response / peak
    points = "0,15 " + " ".join(f"{x:.1f},{y:.1f}" for x, y in zip(xs, ys, strict=True))
    if abs(response[-1]) < peak / 2:
        return points, "it fades"
    group = int((response / response[-1] >= 0.5).argmax())
    first, last = result.lag_edges[group], int(last_lags[group])
    return points, f"{first} to " * (first < last) + _rows(result, last)


def _draw_charts(result: TrainingResult, output: int) -> dict[str, str]:
    """Returns one output's charts as data URLs, by caption. No user's text is drawn in them."""
    known, seconds = np.isfinite(result.residuals[:, output]), result.data.seconds
    rows, residuals = result.validation[known], result.residuals[known, output]
    truth, half_widths = result.data.truth[rows, output], result.half_widths[known, output]
    when = rows + 1 if seconds is None else (seconds[rows] * 1000).astype("datetime64[ms]")
    predicted, shown = truth + residuals, slice(None, None, 1 + len(rows) // _MAX_POINTS)
    dots = {"s": 6, "alpha": 0.35, "linewidths": 0, "color": BLUE}

    trend, last = time_axes(seconds is not None, "", 13), rows.argsort()[-_TREND_ROWS:]
    trend.vlines(when[last], (predicted - half_widths)[last], (predicted + half_widths)[last], PALE)
    trend.plot(when[last], predicted[last], color=BLUE, linewidth=1, label="Predicted")
    trend.plot(when[last], truth[last], ".", color="black", markersize=3, label="Measured")
    trend.legend(loc="lower right", bbox_to_anchor=(1, 1), ncols=2, frameon=False, borderaxespad=0)

    parity = new_axes("Actual", "Predicted")
    parity.scatter(truth[shown], predicted[shown], **dots)  # type: ignore[arg-type]
    parity.axline((truth[0], truth[0]), slope=1, color=GREY, linewidth=1)

    over_time = time_axes(seconds is not None, "Predicted minus actual", 4.2)
    over_time.axhline(0, color=GREY, linewidth=1)
    over_time.scatter(when[shown], residuals[shown], **dots)  # type: ignore[arg-type]

    coverage, levels = new_axes("Nominal coverage", "Actual coverage"), np.linspace(0.5, 0.95, 10)
    relative = result.relative_residuals[known, output]
    coverage.plot(levels, [later_coverage(relative, level) for level in levels], "o-", color=BLUE)
    coverage.axline((COVERAGE, COVERAGE), slope=1, color=GREY, linewidth=1)
    for axis in (coverage.xaxis, coverage.yaxis):
        axis.set_major_formatter(PercentFormatter(1, decimals=0))

    return {
        f"The last {len(last)} validation rows, with their 90% intervals": data_url(trend),
        "Predicted against actual": data_url(parity),
        "Residuals over time": data_url(over_time),
        "Interval coverage on the later half of the validation rows, if calibrated on the earlier "
        "half alone": data_url(coverage),
    }
