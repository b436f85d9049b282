"""Defines `sensorserve check`, and prints its report."""

import json
from dataclasses import asdict, replace
from pathlib import Path
from typing import Annotated

from rich.console import Console
from rich.table import Column, Table
from rich.text import Text
from typer import Argument, BadParameter, Exit, Option

from sensorserve.cli.options import CacheDir, DeviceFlag, set_variables
from sensorserve.cli.show import printable
from sensorserve.diagnostics.report import Report, Run, Timing

_MAX_REGRESSION = 0.2
_DTYPES = "float32", "float64", "float16", "bfloat16"


def check(
    ops: Annotated[
        list[str] | None, Argument(metavar="[OP]...", help="The ops to check.", show_default="all")
    ] = None,
    as_json: Annotated[bool, Option("--json", help="Print the report of /health/ops.")] = False,
    device: DeviceFlag = "auto",
    cache_dir: CacheDir = None,
    require_compiled: Annotated[
        bool, Option("--require-compiled", help="Fail if the compiled kernels are not what runs.")
    ] = False,
    baseline: Annotated[
        Path | None, Option(metavar="OLD.json", help="Fail if an op is slower than in this report.")
    ] = None,
    max_regression: Annotated[
        float | None,
        Option(min=0, help="The fraction it may be slower by.", show_default=str(_MAX_REGRESSION)),
    ] = None,
    models: Annotated[
        Path | None, Option(metavar="DIR", help="Also load and check every model in this folder.")
    ] = None,
) -> None:
    """Check and time the ops on this machine. The exit status is 1 if a check fails."""
    if max_regression is not None and not (baseline and max_regression >= 0):
        raise BadParameter("it needs --baseline, and a number", param_hint="--max-regression")
    set_variables(cache_dir=cache_dir)
    from sensorserve.cli.check_runs import check_models, check_ops, check_speed
    from sensorserve.diagnostics.regressions import Baseline
    from sensorserve.inference.backends.device import on_best_device

    reference = Baseline.read(baseline) if baseline else None
    kernels, fallback = on_best_device(device, lambda extension: extension)
    report = check_ops(kernels, ops or [], fallback)
    failures = []
    if require_compiled and fallback:
        failures.append(f"The compiled kernels are required. {fallback}")
    if reference is not None:
        allowed = _MAX_REGRESSION if max_regression is None else max_regression
        failures += check_speed(kernels, report, reference, allowed)
    if models is not None:
        model_reports, problems = check_models(kernels, models)
        report, failures = replace(report, models=model_reports), failures + problems
    if failures:
        earlier = [report.reason or ""] if report.status == "failed" else []
        report = replace(report, status="failed", reason=" ".join(earlier + failures))
    if as_json:
        print(json.dumps(asdict(report), indent=2, allow_nan=False))
    else:
        _show(report)
    raise Exit(report.status == "failed")


def _show(report: Report) -> None:
    console = Console(markup=False, highlight=False)
    if not console.is_terminal:
        console.width = 120
    errors = Table("Op", *_right_aligned(*_DTYPES, "Gradient", "Result"), box=None)
    times = Table("Op", "Against", *_right_aligned(*["Ours", "Theirs", "Speed-up"] * 2), box=None)
    for name, op in report.ops.items():
        passed = op.forward.passed and (op.gradcheck is None or op.gradcheck.passed)
        checks = [*map(op.forward.by_dtype.get, _DTYPES), op.gradcheck]
        errors.add_row(
            name,
            *(_format_error(check.max_error if check else None) for check in checks),
            Text("passed", "green") if passed else Text("FAILED", "bold red"),
        )
        runs = op.benchmark.runs
        for rival, run in runs.items():
            if rival != "custom" and not run.skipped:
                times.add_row(name, rival, *_comparison_cells(runs["custom"], run))
    backend = next((op.backend for op in report.ops.values()), report.device)
    console.print(f"Largest errors against float64, on {backend}", errors, sep="\n")
    heading = "\nMedian µs ± interquartile range, in float32: forward, then backward"
    console.print(heading, times, sep="\n")
    if report.models:
        models = Table("Model", *_right_aligned("Version", "Calls", "Error", "µs"), "Ops", box=None)
        for name, model in report.models.items():
            error, time = _format_error(model.max_error), f"{model.latency_us or 0:,.0f}"
            models.add_row(name, model.version, str(model.calls), error, time, ", ".join(model.ops))
        console.print("\nThe models, with their time for one row", models, sep="\n")
        for name, model in report.models.items():
            if routes := ", ".join(f"{r.path} from {r.from_rows:,}" for r in model.routes):
                console.print(f"{name}, by the rows in a batch: {routes}")
    console.print(printable(f"\n{report.status}{f': {report.reason}' if report.reason else ''}"))


def _format_error(error: float | None) -> str:
    return "n/a" if error is None else f"{error:.1e}"


def _right_aligned(*headers: str) -> list[Column]:
    return [Column(header, justify="right") for header in headers]


def _comparison_cells(custom: Run, rival: Run) -> list[str | Text]:
    """Returns our time, their time and the speed-up, for the forward and then the backward pass."""
    cells: list[str | Text] = []
    for ours, theirs in ((custom.forward, rival.forward), (custom.backward, rival.backward)):
        cells += [_format_timing(ours), _format_timing(theirs), ""]
        if ours and theirs:
            ratio = theirs.median_us / ours.median_us
            cells[-1] = f"{ratio:.2f}" if ratio >= 1 else Text(f"{ratio:.2f} slower", "yellow")
    return cells


def _format_timing(timing: Timing | None) -> str:
    return f"{timing.median_us:,.0f} ± {timing.iqr_us:,.0f}" if timing else "n/a"
