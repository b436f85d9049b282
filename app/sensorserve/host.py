"""Detects the CPUs and the GPU that this machine or container offers."""

import math
import os
import platform
import re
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


def cpu_name() -> str:
    info = Path("/proc/cpuinfo")
    found = re.search(r"^model name\s*: (.+)", info.read_text() if info.exists() else "", re.M)
    return found[1] if found else platform.machine()


def has_gpu() -> bool:
    """Returns whether an NVIDIA GPU is attached, even if PyTorch cannot use it."""
    return any(Path("/dev").glob("nvidia[0-9]*"))
