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
    """Holds the parts of an earlier report that speeds are compared with."""

    device: str
    ops: dict[str, _Op]

    @staticmethod
    def read(path: Path) -> "Baseline":
        """Reads a report that `check --json` wrote."""
        try:
            return msgspec.json.decode(path.read_bytes(), type=Baseline)
        except OSError as error:
            raise SensorserveError(f"{path} cannot be read: {error.strerror}") from error
        except (msgspec.DecodeError, RecursionError) as error:
            raise SensorserveError(f"{path} is not from `check --json`: {error}") from error

    def covers(self, name: str, op: OpReport) -> bool:
        """Returns whether the baseline timed this op at the same shape."""
        return name in self.ops and self.ops[name].benchmark.shape == op.benchmark.shape

    def regressions(self, name: str, op: OpReport, allowed: float) -> list[str]:
        """Returns a message for each pass whose time has grown by more than the fraction `allowed`.

        Times count as multiples of PyTorch's in the same run, so a slower host changes nothing.
        """
        messages = []
        for direction in ("forward", "backward") if self.covers(name, op) else ():
            before = _relative_time(self.ops[name].benchmark.runs, direction)
            now = _relative_time(op.benchmark.runs, direction)
            if before and now and (growth := now / before - 1) > allowed:
                messages.append(f"{name} is {growth:.0%} slower {direction} than the baseline.")
        return messages


def _relative_time(runs: dict[str, Run], direction: str) -> float | None:
    custom, eager = (getattr(runs.get(name), direction, None) for name in ("custom", "torch"))
    return custom.median_us / eager.median_us if custom and eager and eager.median_us else None
