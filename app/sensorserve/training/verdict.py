"""Words the findings about a trained model, for both the terminal and the report."""

import numpy as np

from sensorserve.diagnostics.report import ModelReport
from sensorserve.tables.durations import write_duration
from sensorserve.training.measure import later_coverage
from sensorserve.training.train import Outcome

_CLEAR_GAIN = 0.1
_FEW_ROWS = 100
_MANY_LOST = 0.2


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
