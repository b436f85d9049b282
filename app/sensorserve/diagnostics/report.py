"""Defines the diagnostics report. A figure that is not finite is None."""

from dataclasses import dataclass, field
from typing import Literal

Status = Literal["ok", "degraded", "failed"]


@dataclass(frozen=True)
class Comparison:
    """Gives the largest |result - reference| / (1 + |reference|) in one dtype, against float64."""

    passed: bool
    max_error: float | None
    tolerance: float
    reason: str | None = None


@dataclass(frozen=True)
class Check:
    """Gives the verdict on an op's results or gradients. It passes only if every dtype does."""

    passed: bool
    max_error: float | None
    by_dtype: dict[str, Comparison]
    reason: str | None = None


@dataclass(frozen=True)
class Timing:
    """Gives the median and the interquartile range of one call's time, in microseconds."""

    median_us: float
    iqr_us: float


@dataclass(frozen=True)
class Run:
    """Gives one implementation's timings, or the reason why it was skipped."""

    forward: Timing | None = None
    backward: Timing | None = None
    skipped: str | None = None


@dataclass(frozen=True)
class Benchmark:
    """Compares the forward time with eager PyTorch's. A speedup below 1 is a loss.

    `runs` has custom (our kernel), torch (eager), triton (our Triton kernel) and inductor.
    `gb_per_s` counts each argument and the result once. `gflop_per_s` is for matrix products.
    `replayed` says that the times are of CUDA graphs, and so leave out Python and dispatch.
    """

    shape: list[int]
    dtype: str
    threads: int
    custom_us: float | None
    torch_us: float | None
    speedup: float | None
    runs: dict[str, Run]
    gb_per_s: float | None
    gflop_per_s: float | None
    replayed: bool = False


@dataclass(frozen=True)
class OpReport:
    """Gives one op's checks and timings. `backend` is the code that ran, such as `reference`.

    `plugin` names the package of a user's op. Only such an op can lack a `gradcheck`.
    """

    backend: str
    forward: Check
    gradcheck: Check | None
    benchmark: Benchmark
    plugin: str | None


@dataclass(frozen=True)
class PluginReport:
    """Lists the ops that a plug-in module registers, or says why they were not checked."""

    ops: list[str]
    error: str | None


@dataclass(frozen=True)
class PathReport:
    """Gives one way to run a model: its time by batch size, or why autotuning left it out."""

    max_error: float | None
    batch_us: dict[int, float]
    problem: str | None = None


@dataclass(frozen=True)
class RouteReport:
    """Names the path that serves batches of `from_rows` rows or more."""

    from_rows: int
    path: str


@dataclass(frozen=True)
class ModelReport:
    """Says what a model was compiled to, and its error and latency when it was loaded.

    `max_error` is a share of the outputs' size, and `latency_us` the network's time for one row.
    `rows` counts what each device has served. The fields after it are for a host with a GPU.
    """

    version: str
    ops: list[str]
    calls: int
    max_error: float | None
    latency_us: float | None
    rows: dict[str, int] = field(default_factory=dict)
    paths: dict[str, PathReport] = field(default_factory=dict)
    routes: list[RouteReport] = field(default_factory=list)
    crossover_rows: int | None = None
    same_bits: bool | None = None
    note: str | None = None


@dataclass(frozen=True)
class HostReport:
    """Describes the hardware that the checks ran on."""

    cpu: str
    cpus: int
    architecture: str
    gpu: str | None


@dataclass(frozen=True)
class ExtensionReport:
    """Says where the kernel library came from, and what built it."""

    source: Literal["prebuilt", "cached", "built", "none"]
    compiler: str | None
    torch: str
    source_hash: str


@dataclass(frozen=True)
class OpHealth(OpReport):
    """Gives one op's part of the report, with a status of its own."""

    op: str
    status: Status
    reason: str | None
    device: str
    checked_at: str


@dataclass(frozen=True)
class Report:
    """Gives the whole result. `degraded` means a slower fallback, or checks with no verdict yet."""

    status: Status
    reason: str | None
    device: str
    checked_at: str
    extension: ExtensionReport
    host: HostReport
    ops: dict[str, OpReport]
    plugins: dict[str, PluginReport]
    models: dict[str, ModelReport]
    cpu_ops: dict[str, Check] = field(default_factory=dict)  # Forward checks, beside a GPU.
    forward_only: dict[str, Check] = field(default_factory=dict)  # Of ops that are not in `ops`.
    no_verdict: str | None = None  # Why the latest run could not decide.
