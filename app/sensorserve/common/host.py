"""Detects the CPUs, the memory and the GPU that this machine or container offers."""

import contextlib
import math
import os
import platform
import re
import resource
from pathlib import Path


def available_cpus(cgroup: Path = Path("/sys/fs/cgroup")) -> int:
    """Returns how many CPUs this process may use, given its affinity and its container's quota."""
    cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for names in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):  # v2, v1
        try:
            quota, period = map(int, " ".join((cgroup / n).read_text() for n in names).split())
        except (OSError, ValueError):  # No such controller, or the quota is "max".
            continue
        if quota > 0:
            return min(cpus, math.ceil(quota / period))
    return cpus


def memory_bytes(cgroup: Path = Path("/sys/fs/cgroup")) -> int:
    """Returns how much memory this process may use, given its own and its container's limit."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    limits += [resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA)]
    for name in ("memory.max", "memory/memory.limit_in_bytes"):  # v2, v1
        with contextlib.suppress(OSError, ValueError):
            limits.append(int((cgroup / name).read_text()))
    return min(limit for limit in limits if limit > 0)


def cpu_name() -> str:
    """Returns the processor's model name."""
    info = Path("/proc/cpuinfo")
    match = re.search(r"^model name\s*: (.+)", info.read_text() if info.exists() else "", re.M)
    return match[1] if match else platform.machine()


def has_gpu() -> bool:
    """Returns whether an NVIDIA GPU is attached, even if PyTorch cannot use it."""
    return any(Path("/dev").glob("nvidia[0-9]*"))
