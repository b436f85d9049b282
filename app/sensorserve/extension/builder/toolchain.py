"""Finds the compilers, and the GPU architectures to build for."""

import os
import re
import shlex
import shutil
import subprocess
import sysconfig
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

import torch

from sensorserve.errors import SensorserveError

DeviceType = Literal["cpu", "cuda"]

CUDA_ARCHITECTURES = ("75", "80", "86", "89", "90", "100", "120")


class BuildError(SensorserveError):
    """A library cannot be built."""


@dataclass(frozen=True)
class Compiler:
    """Holds a compiler's command line and its version."""

    command: tuple[str, ...]
    version: str


@dataclass(frozen=True)
class Toolchain:
    """Holds the compilers for one library and, for CUDA, the architectures to build for."""

    cxx: Compiler
    nvcc: Compiler | None = None
    architectures: tuple[str, ...] = ()

    def only_for(self, gpus: Iterable[str]) -> "Toolchain":
        """Returns a toolchain that targets only the newest architecture that each GPU can run.

        A GPU may run it as machine code or as PTX. With no GPUs, or one that can run none, the
        toolchain is unchanged.
        """
        usable = [[a for a in self.architectures if int(a) <= int(gpu)] for gpu in gpus]
        if not usable or not all(usable):
            return self
        return replace(self, architectures=tuple(sorted({archs[-1] for archs in usable}, key=int)))

    def describe(self) -> str:
        """Returns the compilers' versions, for logs and reports."""
        return self.cxx.version if self.nvcc is None else f"{self.nvcc.version}; {self.cxx.version}"


def find_toolchain(kind: DeviceType) -> Toolchain:
    """Returns the compilers for this device type, or raises BuildError."""
    if kind == "cpu":
        return Toolchain(_find_cxx())
    nvcc = find_nvcc()
    return Toolchain(_find_cxx(), nvcc, _architectures(nvcc))


def _find_cxx() -> Compiler:
    chosen = shlex.split(os.environ.get("CXX", ""))
    for name, *flags in [chosen] if chosen else [["c++"], ["g++"], ["clang++"]]:
        if path := shutil.which(name):
            version = _compiler_output(path, *flags, "--version").partition("\n")[0]
            return Compiler((path, *flags), version)
    cause = f"CXX names {chosen[0]!r}, which" if chosen else "A C++ compiler"
    raise BuildError(
        f"{cause} was not found. Install one (apt-get install g++) or set CXX, "
        "or install a wheel with prebuilt libraries."
    )


def find_nvcc() -> Compiler:
    """Returns nvcc from CUDA_HOME, the PATH, /usr/local/cuda or pip, or raises BuildError."""
    if home := os.environ.get("CUDA_HOME"):
        candidates = [f"{home}/bin/nvcc"]
    else:
        from_pip = Path(sysconfig.get_path("purelib"), "nvidia/cu13/bin/nvcc")
        candidates = ["nvcc", "/usr/local/cuda/bin/nvcc", str(from_pip)]
    for candidate in candidates:
        if path := shutil.which(candidate):
            version = re.search(r"V(\d[\d.]*)", _compiler_output(path, "--version"))
            return Compiler((path,), f"nvcc {version[1] if version else 'of unknown version'}")
    raise BuildError(
        f"nvcc was not found{f' under CUDA_HOME ({home})' if home else ''}. Install the CUDA "
        "toolkit or set CUDA_HOME, or install a wheel with prebuilt libraries."
    )


def gpu_architectures() -> list[str]:
    """Returns each GPU's compute capability, such as "90" for an H100."""
    capabilities = map(torch.cuda.get_device_capability, range(torch.cuda.device_count()))
    return [f"{major}{minor}" for major, minor in capabilities]


def _architectures(nvcc: Compiler) -> tuple[str, ...]:
    known = re.findall(r"sm_(\d+)", _compiler_output(*nvcc.command, "--list-gpu-code"))
    chosen = os.environ.get("SENSORSERVE_CUDA_ARCHS", "").replace(",", " ").split()
    if unknown := [name for name in chosen if name not in known]:
        raise BuildError(
            f"SENSORSERVE_CUDA_ARCHS names {unknown[0]!r}, but {nvcc.version} "
            f"builds for {', '.join(known)}."
        )
    return tuple(sorted(set(chosen) or set(CUDA_ARCHITECTURES) & set(known), key=int))


def _compiler_output(*command: str) -> str:
    try:
        process = subprocess.run(command, capture_output=True, text=True, check=True, timeout=60)
    except (OSError, subprocess.SubprocessError) as error:
        raise BuildError(
            f"The compiler does not run: {error} Repair it, or set CXX or CUDA_HOME."
        ) from error
    return process.stdout
