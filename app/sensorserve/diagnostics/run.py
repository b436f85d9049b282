"""Runs each op's checks and benchmark, and assembles the report."""

from collections.abc import Iterable
from datetime import UTC, datetime

import torch

from sensorserve.diagnostics.report import ExtensionReport, OpReport, Report, Status
from sensorserve.extension import Extension
from sensorserve.ops.records import OPS


def diagnose(
    extension: Extension, names: Iterable[str] = OPS, fallback: str | None = None
) -> Report:
    # Imported here, so that the server, which only needs make_report, stays small.
    from sensorserve.diagnostics.benchmark import benchmark
    from sensorserve.diagnostics.checks import check_forward, check_gradients

    ops = {}
    for name in names:
        record, device = OPS[name], extension.kind
        forward, gradcheck = check_forward(record, device), check_gradients(record, device)
        timings = benchmark(record, device, correct=forward.passed and gradcheck.passed)
        ops[name] = OpReport(extension.backend, forward, gradcheck, timings)
    return make_report(extension, ops, fallback=fallback)


def failures_of(name: str, op: OpReport) -> list[str]:
    checks = {"forward": op.forward, "gradient": op.gradcheck}
    return [f"{name} failed its {n} check ({c.reason})." for n, c in checks.items() if not c.passed]


def make_report(
    extension: Extension,
    ops: dict[str, OpReport],
    failure: str | None = None,
    fallback: str | None = None,
) -> Report:
    failures = [failure] if failure else []
    for name, op in ops.items():
        failures += failures_of(name, op)
    status: Status = "failed" if failures else "degraded" if fallback else "ok"
    return Report(
        status=status,
        reason=" ".join(failures) or fallback,
        device=extension.kind,
        checked_at=datetime.now(UTC).isoformat(timespec="seconds"),
        extension=ExtensionReport(
            extension.source, extension.compiler, str(torch.__version__), extension.source_hash
        ),
        ops=ops,
    )
