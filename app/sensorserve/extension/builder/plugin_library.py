"""Builds and loads a plug-in's own C++ and CUDA sources, through the kernel cache."""

import hashlib
import logging
import re
import sysconfig
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import torch

from sensorserve.extension.builder.cache import cached_or_built
from sensorserve.extension.builder.recipe import TORCH, Recipe, Step, nvcc_targets, torch_cuda_stub
from sensorserve.extension.builder.toolchain import BuildError, Toolchain, gpu_architectures

log = logging.getLogger(__name__)

_FLAGS = ("-std=c++20", "-O3")
_INCLUDED = re.compile(rb'^\s*#\s*include\s*"([^"]+)"', re.MULTILINE)

LOADED: dict[str, Recipe] = {}
WITH_CUDA: set[str] = set()  # The names among them that have CUDA sources.


def load(name: str, sources: Sequence[Path]) -> None:
    """Builds the sources unless they are cached, and loads the library once per process."""
    if not re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII):
        raise ValueError(f"name must be the ops' namespace, such as myops, not {name!r}")
    for path in sources:
        if path.suffix not in (".cpp", ".cc", ".cxx", ".cu"):
            raise BuildError(f"{path} is not a .cpp or .cu file. Headers need not be listed.")
    sources = [path.resolve() for path in sources]
    recipe = Recipe(name, _hash(name, sources), partial(_compile_steps, sources), ("-lc10",))
    if name in LOADED:
        if LOADED[name].source_hash != recipe.source_hash:
            raise BuildError(f"{name} is loaded already, from other sources. Restart Python.")
        return
    library = None
    if any(path.suffix == ".cu" for path in sources):
        WITH_CUDA.add(name)
        try:
            if torch.cuda.is_available():
                library, _ = cached_or_built("cuda", gpus=gpu_architectures(), recipe=recipe)
        except BuildError as error:
            log.warning("%s has no CUDA kernels: %s", name, error)
    library = library or cached_or_built("cpu", recipe=recipe)[0]
    try:
        torch.ops.load_library(str(library.path))
    except OSError as error:
        raise BuildError(f"{name} does not load: {error.__cause__ or error}") from error
    LOADED[name] = recipe


def _hash(name: str, sources: Sequence[Path]) -> str:
    """Returns a hash of the sources, and of the headers that they include from beside them."""
    digest, files = hashlib.sha256(repr((name, _FLAGS)).encode()), list(sources)
    for path in files:
        try:
            text = path.read_bytes()
        except OSError as error:
            raise BuildError(f"{path} cannot be read: {error.strerror}") from error
        digest.update(path.name.encode() + hashlib.sha256(text).digest())
        headers = ((path.parent / header.decode()).resolve() for header in _INCLUDED.findall(text))
        files += [header for header in headers if header.is_file() and header not in files]
    return digest.hexdigest()[:16]


def _compile_steps(sources: Sequence[Path], toolchain: Toolchain) -> list[Step]:
    folders = TORCH / "include", TORCH / "include/torch/csrc/api/include"
    flags = [*_FLAGS, *(f"-I{folder}" for folder in (*folders, sysconfig.get_path("include")))]
    cxx, nvcc = [*toolchain.cxx.command, *flags, "-fPIC"], None
    steps = []
    if toolchain.nvcc is not None:
        toolkit = Path(toolchain.nvcc.command[0]).resolve().parents[1]
        cxx += ["-DUSE_CUDA", f"-I{toolkit}/include"]
        nvcc = [*nvcc_targets(toolchain), *flags, "-DUSE_CUDA", "--expt-relaxed-constexpr"]
        nvcc.append("-Xcompiler=-fPIC")
        steps.append(torch_cuda_stub(toolchain))
    for i, path in enumerate(sources):
        if compiler := nvcc if path.suffix == ".cu" else cxx:
            steps.append(Step(path.name, (*compiler, "-c", str(path)), f"{i}.o"))
    return steps
