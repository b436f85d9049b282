"""Reads the plan's sm_90 code: registers, and the share of FMAs in its inner loop.

It needs nvcc but no GPU. The disassembler is the one that Triton brings.
"""

import re
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

from triton import knobs

from sensorserve.common import bundle
from sensorserve.extension.builder.recipe import NVCC_FLAGS
from sensorserve.extension.builder.toolchain import find_nvcc

_INSTRUCTION = re.compile(r"/\*([0-9a-f]{4,})\*/\s+(?:@\S+ )?([A-Z0-9]+)([^;]*);")


@dataclass(frozen=True)
class Kernel:
    registers: int
    fmas: int  # In one turn of the 8 x 8 patch's loop.
    instructions: int


def _output(*command: str | Path) -> str:
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


def compile_plan(folder: Path) -> Path:
    flags = (*NVCC_FLAGS, f"-I{bundle.CSRC}", "-arch=sm_90", "--cubin", "-o", folder / "out.cubin")
    _output(*find_nvcc().command, *flags, bundle.CSRC / "cuda/plan.cu")
    return folder / "out.cubin"


def read_kernel(cubin: Path) -> Kernel:
    usage = _output(knobs.nvidia.cuobjdump.path, "--dump-resource-usage", cubin)
    ((symbol, registers),) = re.findall(r"Function (\S*plan_kernelIf\S*):\s+REG:(\d+)", usage)
    listing = _output(knobs.nvidia.cuobjdump.path, "--dump-sass", "--function", symbol, cubin)
    code = [(int(at, 16), op, rest) for at, op, rest in _INSTRUCTION.findall(listing)]
    jumps = [(int(rest.split()[-1], 16), at) for at, op, rest in code if op == "BRA"]
    loops = [[op for at, op, _ in code if first <= at <= last] for first, last in jumps]
    # The steady loop has no branch but its own.
    loop = max((ops for ops in loops if ops.count("BRA") == 1), key=lambda ops: ops.count("FFMA"))
    return Kernel(int(registers), loop.count("FFMA"), len(loop))


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        kernel = read_kernel(compile_plan(Path(folder)))
    print(
        f"{kernel.registers} registers. {kernel.fmas} of the inner loop's {kernel.instructions} "
        f"instructions are FMAs, {kernel.fmas / kernel.instructions:.0%}."
    )


if __name__ == "__main__":
    main()
