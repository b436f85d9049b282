"""Finds the compilers."""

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

from sensorserve.errors import SensorserveError

Kind = Literal["cpu", "cuda"]

CUDA_ARCHITECTURES = ("75", "80", "86", "89", "90", "100", "120")


class BuildError(SensorserveError):
    """A library cannot be built."""


@dataclass(frozen=True)
class Compiler:
    command: tuple[str, ...]
    version: str


@dataclass(frozen=True)
class Toolchain:
    cxx: Compiler
    nvcc: Compiler | None = None
    architectures: tuple[str, ...] = ()

    def only_for(self, gpus: Iterable[str]) -> "Toolchain":
        """Returns a toolchain that targets only the newest architecture that each GPU can run.

        A GPU may run it as machine code or as PTX. With no GPUs, or one that can run none, the
        toolchain is unchanged.
        """
        runs = [[a for a in self.architectures if int(a) <= int(gpu)] for gpu in gpus]
        if not runs or not all(runs):
            return self
        return replace(self, architectures=tuple(sorted({each[-1] for each in runs}, key=int)))

    def describe(self) -> str:
        return self.cxx.version if self.nvcc is None else f"{self.nvcc.version}; {self.cxx.version}"


def find_toolchain(kind: Kind) -> Toolchain:
    if kind == "cpu":
        return Toolchain(find_cxx())
    nvcc = find_nvcc()
    return Toolchain(find_cxx(), nvcc, _architectures(nvcc))


def find_cxx() -> Compiler:
    chosen = shlex.split(os.environ.get("CXX", ""))
    for name, *flags in [chosen] if chosen else [["c++"], ["g++"], ["clang++"]]:
        if path := shutil.which(name):
            return Compiler(
                (path, *flags), _compiler_output(path, *flags, "--version").partition("\n")[0]
            )
    cause = f"CXX names {chosen[0]!r}, which" if chosen else "A C++ compiler"
    raise BuildError(
        f"{cause} was not found. Install one (apt-get install g++) or set CXX, "
        "or install a wheel with prebuilt libraries."
    )


def find_nvcc() -> Compiler:
    if home := os.environ.get("CUDA_HOME"):
        places = [f"{home}/bin/nvcc"]
    else:
        from_pip = Path(sysconfig.get_path("purelib"), "nvidia/cu13/bin/nvcc")
        places = ["nvcc", "/usr/local/cuda/bin/nvcc", str(from_pip)]
    for place in places:
        if path := shutil.which(place):
            version = re.search(r"V(\d[\d.]*)", _compiler_output(path, "--version"))
            return Compiler((path,), f"nvcc {version[1] if version else 'of unknown version'}")
    raise BuildError(
        f"nvcc was not found{f' under CUDA_HOME ({home})' if home else ''}. Install the CUDA "
        "toolkit or set CUDA_HOME, or install a wheel with prebuilt libraries."
    )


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
        done = subprocess.run(command, capture_output=True, text=True, check=True, timeout=60)
    except (OSError, subprocess.SubprocessError) as error:
        raise BuildError(
            f"The compiler does not run: {error} Repair it, or set CXX or CUDA_HOME."
        ) from error
    return done.stdout
