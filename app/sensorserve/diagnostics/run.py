"""Runs an op's checks and benchmark, and assembles the report."""

import platform
from collections.abc import Mapping
from datetime import UTC, datetime

import torch

from sensorserve.common import host
from sensorserve.diagnostics import report
from sensorserve.diagnostics.isolated import CheckResults
from sensorserve.diagnostics.report import Benchmark, Check, OpReport, PluginReport, Report, Run
from sensorserve.diagnostics.verdict import reason_for
from sensorserve.extension import Extension
from sensorserve.extension.tf32 import turn_tf32_off
from sensorserve.ops.opinfo.info import OpInfo
from sensorserve.ops.opinfo.table import OPS


def check_op(
    op: OpInfo,
    extension: Extension,
    plugin: str | None = None,
    *,
    every_rival: bool = True,
    forward: Check | None = None,
) -> OpReport:
    """Checks and times the op, or raises NoVerdictError. `forward` is a check already made."""
    # Imported here, so that the server, which only needs make_report, stays small.
    from sensorserve.diagnostics.benchmark import benchmark
    from sensorserve.diagnostics.checks import check_forward, check_gradients

    device = extension.kind
    turn_tf32_off()  # A rival in TF32 would make our kernel look wrong.
    forward = forward or check_forward(op, device)
    gradcheck = None if op.differentiable == 0 else check_gradients(op, device)
    correct = forward.passed and (gradcheck is None or gradcheck.passed)
    try:
        timings = benchmark(op, device, correct=correct, every_rival=every_rival)
    except Exception as failure:  # A user's reference or samples may raise.
        runs = {"custom": Run(skipped=f"it cannot be timed: {reason_for(failure, device)}")}
        timings = Benchmark([], "float32", 1, None, None, None, runs, None, None)
    return OpReport(device if plugin else extension.backend, forward, gradcheck, timings, plugin)


def failure_messages(name: str, op: OpReport) -> list[str]:
    """Returns a message for each check that the op failed."""
    checks = {"forward": op.forward, "gradient": op.gradcheck}
    failed = {kind: check.reason for kind, check in checks.items() if check and not check.passed}
    return [f"{name} failed its {kind} check ({reason})." for kind, reason in failed.items()]


def cpu_failure_messages(checks: Mapping[str, Check]) -> list[str]:
    """Returns a message for each CPU kernel that failed its forward check on a GPU host."""
    failed = {name: check.reason for name, check in checks.items() if not check.passed}
    return [f"{name} failed its forward check on the CPU ({why})." for name, why in failed.items()]


def make_report(
    extension: Extension,
    built_in: CheckResults,
    plugins: Mapping[str, CheckResults],
    fallback: str | None = None,
    on_cpu: CheckResults | None = None,
) -> Report:
    """Combines each process's results. `on_cpu` is for the CPU kernels that serve beside a GPU."""
    ops, failures, undecided = dict(built_in.ops), list[str](), list[str]()
    processes = {f"The plug-in {module}": results for module, results in plugins.items()}
    if on_cpu is not None:
        processes["The CPU's diagnostics process"] = on_cpu
        failures += cpu_failure_messages(on_cpu.forward)
    for subject, results in {"The diagnostics process": built_in, **processes}.items():
        if results.undecided:
            undecided.append(f"{subject} {results.error}, so it has no verdict.")
        elif results.error:
            failures.append(f"{subject} {results.error}")
        for name, op in results.ops.items():
            if ops.setdefault(name, op).plugin != op.plugin:
                failures.append(f"{subject} registers {name}, and so does {ops[name].plugin}.")
    for name, op in ops.items():
        failures += failure_messages(name, op)
    forward_only = {
        name: check
        for results in (built_in, *plugins.values())
        for name, check in results.forward.items()
        if name not in ops
    }
    wrong = {name: check.reason for name, check in forward_only.items() if not check.passed}
    failures += [f"{name} failed its forward check ({why})." for name, why in wrong.items()]
    if undecided:
        undecided.append(_standing(extension, built_in))
    warnings = " ".join(filter(None, [*undecided, fallback]))
    return Report(
        status="failed" if failures else "degraded" if warnings else "ok",
        reason=" ".join([*failures, *undecided]) if failures else warnings or None,
        device=extension.kind,
        checked_at=datetime.now(UTC).isoformat(timespec="seconds"),
        extension=report.ExtensionReport(
            extension.source, extension.compiler, str(torch.__version__), extension.source_hash
        ),
        host=report.HostReport(
            cpu=host.cpu_name(),
            cpus=host.available_cpus(),
            architecture=platform.machine(),
            gpu=torch.cuda.get_device_name() if extension.kind == "cuda" else None,
        ),
        ops=ops,
        plugins={module: PluginReport(list(r.ops), r.error) for module, r in plugins.items()},
        models={},
        cpu_ops=on_cpu.forward if on_cpu else {},
        forward_only=forward_only,
        no_verdict=" ".join(undecided) or None,
    )


def _standing(extension: Extension, built_in: CheckResults) -> str:
    """Says how much is known of the built-in kernels, when some process has no verdict."""
    if not built_in.undecided or built_in.ops.keys() >= OPS.keys():
        return "Earlier verdicts stand."
    passed = [name for name, check in built_in.forward.items() if check.passed]
    if passed and built_in.forward.keys() >= OPS.keys():
        return f"The gradients are unproven on {extension.kind}."
    known = f", but for the forward checks of {', '.join(passed)}" if passed else ""
    return f"The kernels are unproven on {extension.kind}{known}."
