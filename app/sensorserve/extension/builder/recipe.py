"""Lists the commands that build a library, and computes the hashes that identify one."""

import hashlib
import platform
from collections.abc import Callable
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path

import torch

from sensorserve.common import bundle
from sensorserve.extension.builder.toolchain import DeviceType, Toolchain

# No fast-math flag, so that NaN and infinity behave. No contraction, so that only an explicit fma()
# fuses, and a row rounds alike in every kernel.
CXX_FLAGS = ("-std=c++17", "-O2", "-fPIC", "-fvisibility=hidden", "-ffp-contract=off")
NVCC_FLAGS = ("-std=c++17", "-O3", "--fmad=false", "-Xcompiler=-fPIC,-fvisibility=hidden")
# The stable ABI of torch 2.11: one library loads in that release and in every later one.
ABI_FLAGS = ("-DTORCH_TARGET_VERSION=0x020b000000000000",)
# In the order of cpu::Variant, which is also the link order: where variants share an inline
# function of the standard library, the linker keeps the first and plainest copy.
VARIANT_FLAGS = {
    "portable": (),
    "avx2": ("-mavx2", "-mfma", "-mf16c"),
    "avx512": ("-mavx512f", "-mavx512dq", "-mavx512vl", "-mavx512bw", "-mfma"),
}
# Its AVX2 and portable scanners are enough, and each further one lengthens the build.
_SIMDJSON_FLAGS = ("-DSIMDJSON_IMPLEMENTATION_ICELAKE=0", "-DSIMDJSON_IMPLEMENTATION_WESTMERE=0")

_OWN_NAME = "sensorserve"
TORCH = Path(torch.__file__).parent


@dataclass(frozen=True)
class Step:
    """Describes one compiler or linker command."""

    label: str
    command: tuple[str, ...]
    output: str  # Relative to the folder that the command runs in.
    is_long: bool = False  # Long steps start first, so that the cores finish together.


@dataclass(frozen=True)
class Recipe:
    """Says how to build sensorserve's library, or a plug-in's."""

    name: str
    source_hash: str
    compile_steps: Callable[[Toolchain], list[Step]]
    libraries: tuple[str, ...] = ()  # Linker flags for any that it needs besides torch_cpu.


def own_recipe() -> Recipe:
    """Returns the recipe for sensorserve's own kernels."""
    return Recipe(_OWN_NAME, source_hash(), _compile_steps)


def library_name(kind: DeviceType, name: str = _OWN_NAME) -> str:
    """Returns the file name of the library for this device type."""
    return f"lib{name}_{kind}.so"


def source_hash() -> str:
    """Returns a hash of the sources and headers in csrc, and of the compiler flags."""
    flags = CXX_FLAGS, NVCC_FLAGS, ABI_FLAGS, VARIANT_FLAGS, _SIMDJSON_FLAGS
    digest = hashlib.sha256(repr(flags).encode())
    for path in sorted(bundle.CSRC.rglob("*")):
        if path.suffix in {".h", ".cpp", ".cuh", ".cu"}:
            digest.update(path.relative_to(bundle.CSRC).as_posix().encode())
            digest.update(hashlib.sha256(path.read_bytes()).digest())
    return digest.hexdigest()[:16]


def toolchain_hash(toolchain: Toolchain) -> str:
    """Returns a hash of everything else that goes into a library."""
    identity = (toolchain, torch.__version__, platform.machine(), platform.libc_ver())
    parser = source.read_bytes() if (source := simdjson_source()) else b""
    return hashlib.sha256(repr(identity).encode() + parser).hexdigest()[:16]


def simdjson_source() -> Path | None:
    """Returns simdjson.cpp from the pysimdjson package. The kernels also build without it."""
    package = find_spec("simdjson")
    source = Path(package.origin).with_name("simdjson.cpp") if package and package.origin else None
    return source if source and source.exists() else None


def _compile_steps(toolchain: Toolchain) -> list[Step]:
    """Returns steps that are independent of each other, in link order."""
    cxx = (*toolchain.cxx.command, *CXX_FLAGS, f"-I{bundle.CSRC}")
    with_torch = (*cxx, *ABI_FLAGS, "-isystem", str(TORCH / "include"))
    if toolchain.nvcc is not None:
        nvcc, sources = _nvcc_command(toolchain), sorted(bundle.CSRC.glob("cuda/*.cu"))
        steps = [Step(f"cuda/{p.name}", (*nvcc, "-c", str(p)), f"{p.name}.o") for p in sources]
        steps.append(folder_step("ops", (*with_torch, "-DUSE_CUDA")))
        return [*steps, *_host_steps(cxx), torch_cuda_stub(toolchain)]
    steps = [folder_step("ops", with_torch), *_host_steps(cxx)]
    for variant in VARIANT_FLAGS if platform.machine() == "x86_64" else ["portable"]:
        flags = (*VARIANT_FLAGS[variant], f"-DSENSORSERVE_VARIANT={variant}")
        steps.append(replace(folder_step("cpu", (*cxx, *flags), f"-{variant}"), is_long=True))
    return steps


def torch_cuda_stub(toolchain: Toolchain) -> Step:
    """Makes an empty libtorch_cuda.so to link against, since a CPU build of torch has none.

    At run time the name resolves to the real one, which torch has loaded.
    """
    stub = (*toolchain.cxx.command, "-shared", "-Wl,-soname,libtorch_cuda.so", "-xc++")
    return Step("link stub", (*stub, "/dev/null"), "libtorch_cuda.so")


def _host_steps(cxx: tuple[str, ...]) -> list[Step]:
    """Returns the steps for `csrc/host`, which both libraries hold."""
    if (source := simdjson_source()) is None:
        return [folder_step("host", cxx)]
    cxx = (*cxx, *_SIMDJSON_FLAGS, "-isystem", str(source.parent))
    parser = Step("simdjson", (*cxx, "-c", str(source)), "simdjson.o")
    return [folder_step("host", (*cxx, "-DSENSORSERVE_SIMDJSON")), parser]


def link_step(recipe: Recipe, toolchain: Toolchain, compiled: list[Step]) -> Step:
    """Returns the step that links the compiled objects."""
    objects = [step.output for step in compiled if step.output.endswith(".o")]
    # No run path: `import torch` has loaded these libraries, wherever it is installed.
    libraries = ["-L.", f"-L{TORCH / 'lib'}", "-ltorch_cpu", *recipe.libraries]
    if toolchain.nvcc is None:
        command = (*toolchain.cxx.command, "-shared", *objects, *libraries)
        return Step("link", command, library_name("cpu", recipe.name))
    # The CUDA runtime is linked in and kept private, so the library needs only the driver.
    toolkit = Path(toolchain.nvcc.command[0]).resolve().parents[1]
    libraries += ["-Xlinker=--no-as-needed,--exclude-libs=ALL", "-ltorch_cuda", f"-L{toolkit}/lib"]
    command = (*_nvcc_command(toolchain), "-shared", "--cudart=static", *objects, *libraries)
    return Step("link", command, library_name("cuda", recipe.name))


def _nvcc_command(toolchain: Toolchain) -> tuple[str, ...]:
    """Returns nvcc with the flags for sensorserve's own sources."""
    return (*nvcc_targets(toolchain), *NVCC_FLAGS, f"-I{bundle.CSRC}")


def nvcc_targets(toolchain: Toolchain) -> tuple[str, ...]:
    """Returns nvcc, with its host compiler and the GPUs to build for."""
    assert toolchain.nvcc is not None
    targets = [f"-gencode=arch=compute_{a},code=sm_{a}" for a in toolchain.architectures]
    newest = toolchain.architectures[-1]  # Its PTX runs on GPUs that do not exist yet.
    targets.append(f"-gencode=arch=compute_{newest},code=compute_{newest}")
    host = f"-ccbin={toolchain.cxx.command[0]}"
    return (*toolchain.nvcc.command, host, *targets)


def folder_step(folder: str, compiler: tuple[str, ...], suffix: str = "") -> Step:
    """Compiles a folder's files as one unit. Parsing the headers once nearly halves the build."""
    sources = sorted(bundle.CSRC.glob(f"{folder}/*.cpp"))
    includes = [word for path in sources for word in ("-include", str(path))]
    command = (*compiler, *includes, "-c", "-xc++", "/dev/null")
    return Step(folder + suffix, command, f"{folder}{suffix}.o")
