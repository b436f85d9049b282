"""Runs the checks of `sensorserve check`, without a running service."""

from collections.abc import Sequence
from pathlib import Path

from msgspec.structs import replace
from typer import BadParameter

from sensorserve.diagnostics.isolated import EVERY_RIVAL, CheckResults, run_isolated
from sensorserve.diagnostics.regressions import Baseline
from sensorserve.diagnostics.report import ModelReport, Report
from sensorserve.diagnostics.run import check_op, make_report
from sensorserve.diagnostics.verdict import NoVerdictError, device_fault
from sensorserve.errors import SensorserveError
from sensorserve.extension import Extension
from sensorserve.ops.opinfo.table import OPS
from sensorserve.ops.plugins import plugin_modules
from sensorserve.registry.folder import scan
from sensorserve.registry.watcher import FolderWatcher

_ATTEMPTS = 3  # A busy machine can slow one timing, but seldom all of these.


def check_ops(kernels: Extension, names: Sequence[str], fallback: str | None = None) -> Report:
    """Checks the ops that are named, or else all. Each plug-in gets a process of its own."""
    not_built_in = [name for name in names if name not in OPS]
    modules = plugin_modules() if not_built_in or not names else ()
    plugins = {module: run_isolated(kernels, module, EVERY_RIVAL) for module in modules}
    known = [*OPS, *(name for findings in plugins.values() for name in findings.ops)]
    unknown = [name for name in not_built_in if name not in known]
    if unknown and not any(findings.error for findings in plugins.values()):
        raise BadParameter(f"there is no op {unknown[0]!r}; the ops are {', '.join(known)}")
    if names and not unknown:
        plugins = {
            module: replace(findings, ops=wanted)
            for module, findings in plugins.items()
            if (wanted := {name: op for name, op in findings.ops.items() if name in names})
        }
    try:
        if undecided := [findings.error for findings in plugins.values() if findings.undecided]:
            raise NoVerdictError(undecided[0])
        if fault := device_fault(kernels.kind):
            raise NoVerdictError(f"cannot open {kernels.kind} ({fault})")
        built_in = {name: check_op(OPS[name], kernels) for name in names or OPS if name in OPS}
    except NoVerdictError as cause:
        raise SensorserveError(f"The checks {cause}, so there is no verdict.") from cause
    return make_report(kernels, CheckResults(ops=built_in), plugins, fallback)


def check_speed(kernels: Extension, report: Report, old: Baseline, allowed: float) -> list[str]:
    """Returns a message for each regression that appears every time that the op is timed."""
    if old.device != report.device:
        return [f"The baseline is from the device {old.device[:20]!r}, not {report.device}."]
    if not any(old.covers(name, op) for name, op in report.ops.items()):
        return ["The baseline has none of these ops."]
    suspects = report.ops
    for attempt in range(_ATTEMPTS):
        suspects = check_ops(kernels, list(suspects)).ops if attempt else suspects
        suspects = {n: op for n, op in suspects.items() if old.regressions(n, op, allowed)}
        if not suspects:
            break
    return [text for n, op in suspects.items() for text in old.regressions(n, op, allowed)]


def check_models(kernels: Extension, folder: Path) -> tuple[dict[str, ModelReport], list[str]]:
    """Returns a report on each model's newest version, and the problems of every version."""
    files, problems = scan(folder)
    if not files:
        return {}, [*problems, f"{folder} holds no model."]
    wanted = {(name, str(version)) for name, versions in files.items() for version in versions}
    loader = FolderWatcher(folder, kernels, None, wanted=wanted)
    problems = [*loader.problems, *filter(None, [loader.failure])]
    reports = {name: [*model.loaded.values()][-1].report for name, model in loader.models.items()}
    return reports, problems
