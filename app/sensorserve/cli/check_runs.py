"""What `sensorserve check` finds out, without a running service."""

from collections.abc import Sequence
from pathlib import Path

from msgspec.structs import replace

from sensorserve.diagnostics.isolated import EVERY_RIVAL, Findings, run_isolated
from sensorserve.diagnostics.regressions import Baseline
from sensorserve.diagnostics.report import ModelReport, Report
from sensorserve.diagnostics.run import check_op, make_report
from sensorserve.errors import SensorserveError, is_out_of_memory
from sensorserve.extension import Extension
from sensorserve.ops.opinfo.table import OPS
from sensorserve.ops.plugins import plugin_modules
from sensorserve.registry.folder import scan
from sensorserve.registry.watcher import Loader

_ATTEMPTS = 3  # A busy machine can slow one timing, but seldom all of these.


class UnknownOpError(SensorserveError):
    """Neither we nor a plug-in has an op of this name."""


def check_ops(kernels: Extension, names: Sequence[str], fallback: str | None = None) -> Report:
    """Checks the ops that are named, or else all. Each plug-in gets a process of its own."""
    others = [name for name in names if name not in OPS]
    plugins = {
        m: run_isolated(kernels, m, EVERY_RIVAL)
        for m in (plugin_modules() if others or not names else ())
    }
    known = [*OPS, *(name for findings in plugins.values() for name in findings.ops)]
    unknown = [name for name in others if name not in known]
    if unknown and not any(findings.error for findings in plugins.values()):
        raise UnknownOpError(f"there is no op {unknown[0]!r}; the ops are {', '.join(known)}")
    if names and not unknown:
        plugins = {
            module: replace(findings, ops=wanted)
            for module, findings in plugins.items()
            if (wanted := {name: op for name, op in findings.ops.items() if name in names})
        }
    try:
        if any(findings.out_of_memory for findings in plugins.values()):
            raise MemoryError
        own = {name: check_op(OPS[name], kernels) for name in names or OPS if name in OPS}
    except Exception as error:
        if is_out_of_memory(error):
            raise SensorserveError(
                "The checks ran out of memory, so there is no verdict."
            ) from error
        raise
    return make_report(kernels, Findings(ops=own), plugins, fallback)


def check_speed(kernels: Extension, report: Report, old: Baseline, allowed: float) -> list[str]:
    """Words each regression that shows every time that the op is timed."""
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
    every = {(name, str(version)) for name, versions in files.items() for version in versions}
    loader = Loader(folder, kernels, None, wanted=every)
    problems = [*loader.problems, *filter(None, [loader.failure])]
    return {
        name: [*own.loaded.values()][-1].report for name, own in loader.models.items()
    }, problems
