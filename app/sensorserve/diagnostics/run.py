"""Runs an op's checks and benchmark, and assembles the report."""

import platform
from collections.abc import Mapping
from datetime import UTC, datetime

import torch

from sensorserve.common import host
from sensorserve.diagnostics.isolated import Findings
from sensorserve.diagnostics.report import (
    Benchmark,
    Check,
    ExtensionReport,
    HostReport,
    OpReport,
    PluginReport,
    Report,
    Run,
    Status,
)
from sensorserve.extension import Extension
from sensorserve.ops.opinfo.info import OpRecord


def check_op(
    record: OpRecord, extension: Extension, plugin: str | None = None, *, every_rival: bool = True
) -> OpReport:
    """Checks and times the op. Running out of memory is no verdict, so that is raised."""
    # Imported here, so that the server, which only needs make_report, stays small.
    from sensorserve.diagnostics.benchmark import benchmark
    from sensorserve.diagnostics.checks import check_forward, check_gradients, reason_for

    device = extension.kind
    forward = check_forward(record, device)
    gradcheck = None if record.differentiable == 0 else check_gradients(record, device)
    correct = forward.passed and (gradcheck is None or gradcheck.passed)
    try:
        timings = benchmark(record, device, correct=correct, every_rival=every_rival)
    except (
        Exception
    ) as failure:  # A user's reference or samples may be at fault, as the checks say.
        runs = {"custom": Run(skipped=f"it cannot be timed: {reason_for(failure)}")}
        timings = Benchmark([], "float32", 1, None, None, None, runs, None, None)
    return OpReport(device if plugin else extension.backend, forward, gradcheck, timings, plugin)


def failures_of(name: str, op: OpReport) -> list[str]:
    checks = {"forward": op.forward, "gradient": op.gradcheck}
    return [
        f"{name} failed its {n} check ({c.reason})."
        for n, c in checks.items()
        if c and not c.passed
    ]


def cpu_failures(checks: Mapping[str, Check]) -> list[str]:
    failed = {name: check.reason for name, check in checks.items() if not check.passed}
    return [f"{name} failed its forward check on the CPU ({why})." for name, why in failed.items()]


def make_report(
    extension: Extension,
    own: Findings,
    plugins: Mapping[str, Findings],
    fallback: str | None = None,
    on_cpu: Findings | None = None,
) -> Report:
    """`on_cpu` has the forward checks of the CPU kernels that serve beside a GPU."""
    ops, failures, undecided = dict(own.ops), list[str](), list[str]()
    about = {f"The plug-in {module}": findings for module, findings in plugins.items()}
    if on_cpu is not None:
        about["The CPU's diagnostics process"] = on_cpu
        failures += cpu_failures(on_cpu.forward)
    for subject, findings in {"The diagnostics process": own, **about}.items():
        if findings.out_of_memory:
            undecided.append(f"{subject} {findings.error}, so it has no verdict yet.")
        elif findings.error:
            failures.append(f"{subject} {findings.error}")
        for name, op in findings.ops.items():
            if ops.setdefault(name, op).plugin != op.plugin:
                failures.append(f"{subject} registers {name}, and so does {ops[name].plugin}.")
    for name, op in ops.items():
        failures += failures_of(name, op)
    lesser = " ".join(filter(None, [*undecided, fallback]))
    status: Status = "failed" if failures else "degraded" if lesser else "ok"
    return Report(
        status=status,
        reason=" ".join(failures) or lesser or None,
        device=extension.kind,
        checked_at=datetime.now(UTC).isoformat(timespec="seconds"),
        extension=ExtensionReport(
            extension.source, extension.compiler, str(torch.__version__), extension.source_hash
        ),
        host=HostReport(
            cpu=host.cpu_name(),
            cpus=host.available_cpus(),
            architecture=platform.machine(),
            gpu=torch.cuda.get_device_name() if extension.kind == "cuda" else None,
        ),
        ops=ops,
        plugins={module: PluginReport(list(f.ops), f.error) for module, f in plugins.items()},
        models={},
        cpu_ops=on_cpu.forward if on_cpu else {},
    )
