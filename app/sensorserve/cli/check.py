"""`sensorserve check`."""

import json
from dataclasses import asdict
from typing import Annotated

from rich.console import Console
from rich.table import Column, Table
from rich.text import Text
from typer import Argument, BadParameter, Exit, Option

from sensorserve.cli.options import CacheDir, Device, DeviceFlag, export
from sensorserve.diagnostics.report import Report, Run, Timing


def check(
    ops: Annotated[
        list[str] | None, Argument(metavar="[OP]...", help="The ops to check.", show_default="all")
    ] = None,
    as_json: Annotated[bool, Option("--json", help="Print the report of /health/ops.")] = False,
    device: DeviceFlag = Device.auto,
    cache_dir: CacheDir = None,
) -> None:
    """Check and time the ops on this machine. The exit status is 1 if a check fails."""
    export(cache_dir=cache_dir)
    from sensorserve.diagnostics.run import diagnose
    from sensorserve.ops.records import OPS
    from sensorserve.serving.devices import on_best_device

    if unknown := [name for name in ops or [] if name not in OPS]:
        raise BadParameter(f"there is no op {unknown[0]!r}; the ops are {', '.join(OPS)}")
    extension, fallback = on_best_device(device.value, lambda extension: extension)
    report = diagnose(extension, ops or OPS, fallback)
    if as_json:
        print(json.dumps(asdict(report), indent=2, allow_nan=False))
    else:
        _show(report)
    raise Exit(report.status == "failed")


def _show(report: Report) -> None:
    console = Console(markup=False, highlight=False)
    if not console.is_terminal:
        console.width = 120
    errors = Table(
        "Op",
        *_right_aligned("float32", "float64", "float16", "bfloat16", "Gradient", "Result"),
        box=None,
    )
    times = Table(
        "Op",
        "Against",
        *_right_aligned("Ours", "Theirs", "Speed-up", "Ours", "Theirs", "Speed-up"),
        box=None,
    )
    for name, op in report.ops.items():
        passed = op.forward.passed and op.gradcheck.passed
        figures = [each.max_error for each in op.forward.by_dtype.values()]
        errors.add_row(
            name,
            *("n/a" if e is None else f"{e:.1e}" for e in (*figures, op.gradcheck.max_error)),
            Text("passed", "green") if passed else Text("FAILED", "bold red"),
        )
        runs = op.benchmark.runs
        for rival, run in runs.items():
            if rival != "custom" and not run.skipped:
                times.add_row(name, rival, *_comparison_cells(runs["custom"], run))
    backend = next(iter(report.ops.values())).backend
    console.print(f"Largest errors against float64, on {backend}", errors, sep="\n")
    console.print(
        "\nMedian µs ± interquartile range, in float32: forward, then backward", times, sep="\n"
    )
    console.print(f"\n{report.status}{f': {report.reason}' if report.reason else ''}")


def _right_aligned(*headers: str) -> list[Column]:
    return [Column(header, justify="right") for header in headers]


def _comparison_cells(ours: Run, theirs: Run) -> list[str | Text]:
    """Returns our time, their time and the speed-up, for the forward and then the backward pass."""
    cells: list[str | Text] = []
    for mine, other in ((ours.forward, theirs.forward), (ours.backward, theirs.backward)):
        cells += [_format_timing(mine), _format_timing(other), ""]
        if mine and other:
            ratio = other.median_us / mine.median_us
            cells[-1] = f"{ratio:.2f}" if ratio >= 1 else Text(f"{ratio:.2f} slower", "yellow")
    return cells


def _format_timing(timing: Timing | None) -> str:
    return f"{timing.median_us:,.0f} ± {timing.iqr_us:,.0f}" if timing else "n/a"
