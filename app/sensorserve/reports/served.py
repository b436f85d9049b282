"""Writes the report on what was served, a self-contained HTML file."""

from collections import Counter
from collections.abc import Sequence
from datetime import tzinfo
from functools import partial

import numpy as np

from sensorserve.common.durations import format_duration
from sensorserve.evaluation.served import ServedReport
from sensorserve.evaluation.served_changes import format_time
from sensorserve.evaluation.served_scores import Pair, numbers_of
from sensorserve.reports.html import BLUE, GREY, PALE, data_url, new_axes, render, time_axes
from sensorserve.reports.served_text import format_availability, notes_on, sections_of

_MAX_CHARTED_ASSETS = 20  # Each output's charts take a third of a second.
_MAX_LABEL_PAIRS = 20


def render_served(report: ServedReport, zone: tzinfo) -> str:
    """Returns the HTML of the report on one model's assets, with its times in this zone."""
    charts = {
        (asset, output): _charts(numbers, zone)
        for asset, period in [*report.assets.items()][:_MAX_CHARTED_ASSETS]
        for output, figures in period.outputs.items()
        if (numbers := [pair for pair in figures.pairs if not pair.is_label])
    }
    return render(
        "served_report.html",
        report=report,
        zone=zone,
        notes=notes_on(report, zone),
        charts=charts,
        when=partial(format_time, zone=zone),
        sections_of=partial(sections_of, zone=zone),
        availability=format_availability,
        duration=format_duration,
        labels_of=_count_labels,
    )


def _count_labels(pairs: Sequence[Pair]) -> list[tuple[tuple[object, object], int]]:
    """Returns the commonest pairs of a measured and a served label, with their counts."""
    labels = ((pair.measured, pair.predicted) for pair in pairs if pair.is_label)
    return Counter[tuple[object, object]](labels).most_common(_MAX_LABEL_PAIRS)


def _charts(pairs: Sequence[Pair], zone: tzinfo) -> dict[str, str]:
    local = [pair.time.astimezone(zone).replace(tzinfo=None) for pair in pairs]
    times = np.array(local, "datetime64[ms]")
    measured, predicted, lower, upper = numbers_of(pairs).clip(-1e38, 1e38)
    trend = time_axes(True, "", 13)
    trend.vlines(times, lower, upper, PALE, linewidth=3)
    trend.plot(times, predicted, "_", color=BLUE, label="Served")
    trend.plot(times, measured, ".", color="black", markersize=4, label="Measured")
    trend.legend(loc="lower right", bbox_to_anchor=(1, 1), ncols=2, frameon=False, borderaxespad=0)
    parity = new_axes("Measured", "Served")
    parity.scatter(measured, predicted, s=12, color=BLUE)
    parity.axline((measured[0], measured[0]), slope=1, color=GREY, linewidth=1)
    errors = time_axes(True, "Served minus measured", 4.2)
    errors.axhline(0, color=GREY, linewidth=1)
    errors.scatter(times, predicted - measured, s=12, color=BLUE)
    return {
        "each lab value, with the prediction and its 90% interval": data_url(trend),
        "served against measured": data_url(parity),
        "errors over time": data_url(errors),
    }
