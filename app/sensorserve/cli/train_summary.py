"""Prints the results of `sensorserve train`, and writes its report."""

import logging

from sensorserve.cli.release import announce
from sensorserve.cli.show import format_number, print_table, printable
from sensorserve.reports.html import write_page
from sensorserve.reports.training import describe_cost, describe_model, find_warnings, render_report
from sensorserve.training.publish import PublishedVersion

log = logging.getLogger(__name__)


def report_version(name: str, version: PublishedVersion, notes: list[str]) -> None:
    """Prints the summary, says whether the version goes live, and writes the report beside it."""
    _print_summary(version)
    verdict = announce(version.path, is_candidate=version.is_candidate)
    try:
        html = render_report(name, version, notes, verdict)
        write_page(page := version.path.with_suffix(".html"), html)
        print(f"Wrote {page}")
    except OSError as error:
        log.warning("The report could not be written: %s", error.strerror)


def _print_summary(version: PublishedVersion) -> None:
    result, accuracy = version.result, version.result.accuracy
    lines = [*describe_model(result), describe_cost(version), accuracy.method]
    print(printable("\n".join(["", *lines, ""])))
    rows = []
    for output, margin in zip(accuracy.outputs, result.margins.complete, strict=True):
        for method, errors, interval in (
            ("network", accuracy.outputs[output], f"± {format_number(margin)}"),
            ("linear model", accuracy.baselines["linear"][output], ""),
            ("training mean", accuracy.baselines["mean"][output], ""),
        ):
            figures = map(format_number, (errors.mae, errors.rmse, errors.bias))
            rows.append([output, method, *figures, interval])
    print_table(["Output", "Method", "MAE", "RMSE", "Bias", "90% interval"], rows, left=(0, 1))
    print()
    rows = [
        [name, *(format_number(e.mae) for e in es.values())]
        for name, es in accuracy.without.items()
    ]
    print_table(["MAE without", *accuracy.outputs], rows, left=(0,))
    if findings := [*version.comparisons, *find_warnings(result)]:
        print(printable("\n".join(["", *findings])))
    print()
