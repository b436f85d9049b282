"""Compares a report's speeds with those of an earlier one."""

from pathlib import Path

import msgspec

from sensorserve.diagnostics.report import OpReport, Run
from sensorserve.errors import SensorserveError


class _Benchmark(msgspec.Struct):
    shape: list[int]
    runs: dict[str, Run]


class _Op(msgspec.Struct):
    benchmark: _Benchmark


class Baseline(msgspec.Struct):
    """As much of a report as every release has written."""

    device: str
    ops: dict[str, _Op]

    @staticmethod
    def read(path: Path) -> "Baseline":
        try:
            return msgspec.json.decode(path.read_bytes(), type=Baseline)
        except OSError as error:
            raise SensorserveError(f"{path} cannot be read: {error.strerror}") from error
        except (msgspec.DecodeError, RecursionError) as error:
            raise SensorserveError(f"{path} is not from `check --json`: {error}") from error

    def covers(self, name: str, op: OpReport) -> bool:
        return name in self.ops and self.ops[name].benchmark.shape == op.benchmark.shape

    def regressions(self, name: str, op: OpReport, allowed: float) -> list[str]:
        """Words each pass whose time has grown by more than the share `allowed`.

        Times count as multiples of PyTorch's in the same run, which a slower host leaves alone.
        """
        found = []
        for direction in ("forward", "backward") if self.covers(name, op) else ():
            before, now = (
                _relative(b.runs, direction) for b in (self.ops[name].benchmark, op.benchmark)
            )
            if before and now and now > before * (1 + allowed):
                found.append(
                    f"{name} is {now / before - 1:.0%} slower {direction} than the baseline."
                )
        return found


def _relative(runs: dict[str, Run], direction: str) -> float | None:
    ours, theirs = (getattr(runs.get(name), direction, None) for name in ("custom", "torch"))
    return ours.median_us / theirs.median_us if ours and theirs and theirs.median_us else None
