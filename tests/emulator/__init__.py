"""Runs the shipped CUDA kernels and their launch code on the CPU. It needs GCC."""

import contextlib
import ctypes
import itertools
import os
from dataclasses import dataclass
from pathlib import Path
from queue import SimpleQueue
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from sensorserve.common import bundle
from sensorserve.extension.bindings import device_code
from sensorserve.extension.builder.compile import run_steps
from sensorserve.extension.builder.recipe import ABI_FLAGS, TORCH, Step, folder_step
from tests.support.ops import registered_ops

HERE = Path(__file__).parent
_CXX = ("g++", "-std=c++17", "-O1", "-fPIC", "-fvisibility=hidden", "-ffp-contract=off")
_CXX += ("-DUSE_CUDA", *ABI_FLAGS, f"-I{HERE / 'include'}", f"-I{bundle.CSRC}")
_CXX += ("-isystem", str(TORCH / "include"))
# Calls the hooks in memory.cpp before every access, and leaves no loop to become a memset.
_CHECKED = ("-xc++", "-fsanitize=thread,alignment", "-fno-tree-loop-distribute-patterns")
_CHECKED += ("--param=tsan-instrument-func-entry-exit=0", "-fno-strict-aliasing")
_CHECKED += ("-fno-tree-sra",)  # A pack stays one access, as on a GPU.
_WRAPPED = (
    "aoti_torch_library_init_impl",
    "torch_get_const_data_ptr",
    "torch_get_mutable_data_ptr",
)
_numbers = itertools.count()


@dataclass(frozen=True)
class Gpu:
    multiprocessors: int
    shared_bytes: int
    reverse: bool = False  # Runs the last block and the last thread first.


# With two multiprocessors, small inputs reach the tall tiles and the grid-stride loops.
TINY = Gpu(2, 64 * 1024)
TINY_REVERSED = Gpu(2, 64 * 1024, reverse=True)
LARGE = Gpu(132, 227 * 1024)


def compile_sources(sources, folder):
    """The object file of each source, by the source's path. Headers in `folder` come first."""
    steps = []
    for source in sources:
        flags = (*_CHECKED, f"-iquote{folder}") if source.suffix == ".cu" else ()
        output = f"{source.name}.{next(_numbers)}.o"
        steps.append(Step(source.name, (*_CXX, *flags, "-c", str(source)), output))
    run_steps(steps, folder)
    return {source: folder / step.output for source, step in zip(sources, steps, strict=True)}


def compile_everything(folder):
    """In link order: the host code first, so that shared inline functions carry no hooks."""
    run_steps([ops := folder_step("ops", _CXX)], folder)
    sources = [
        bundle.CSRC / "host/scaling.cpp",
        *sorted(HERE.glob("*.cpp")),
        *sorted(bundle.CSRC.glob("cuda/*.cu")),
        HERE / "faults.cu",
    ]
    return {"ops": folder / ops.output} | compile_sources(sources, folder)


class Emulator(TorchDispatchMode):
    """Inside `with emulator.on(gpu):`, every sensorserve op runs its CUDA kernel, emulated."""

    def __init__(self, objects, folder):
        super().__init__()
        name = f"emulated_{next(_numbers)}"
        link = ("g++", "-shared", *map(str, objects), f"-L{TORCH / 'lib'}", "-ltorch_cpu")
        link += ("-Wl,-Bsymbolic,--no-undefined", *(f"-Wl,--wrap={each}" for each in _WRAPPED))
        run_steps([Step("link", link, f"{name}.so")], folder)
        self.path = str(folder / f"{name}.so")
        self._schemas = torch.library.Library(name, "DEF")
        self._schemas.define("faulty_sum(Tensor x, int fault) -> Tensor")
        for op in registered_ops().values():
            self._schemas.define(str(op._schema).removeprefix("sensorserve::"))
        with mock.patch.dict(os.environ, EMULATOR_NAMESPACE=name):
            self._library = ctypes.CDLL(self.path)
        self._library.emulator_lane.restype = ctypes.c_void_p
        self._ops = getattr(torch.ops, name)

    def on(self, gpu):
        self._library.emulator_configure(gpu.multiprocessors, gpu.shared_bytes, gpu.reverse)
        return self

    @property
    def launches(self):
        return self._library.emulator_launches()

    @property
    def last_launch(self):
        """Its blocks, and the bytes of shared memory of each."""
        return self._library.emulator_last_blocks(), self._library.emulator_last_shared_bytes()

    @property
    def overlaps(self):
        return self._library.emulator_overlaps()

    def bank_conflicts(self, work):
        self._library.emulator_count_conflicts(True)
        try:
            work()
        finally:
            conflicts = self._library.emulator_count_conflicts(False)
        return conflicts

    @contextlib.contextmanager
    def as_device(self, lane_bytes=1 << 20):
        """Inside, a DevicePlan that is made on `path` runs its batches here."""
        host, device = torch.empty(2, 2, lane_bytes, dtype=torch.uint8)
        free, call = SimpleQueue(), device_code.DevicePlan._call
        streams = [self._library.emulator_lane(i) for i in range(2)]

        def checked(plan, *arguments):
            lanes.reserve(plan._workspace_bytes)
            for tensor in (device.fill_(255), lanes.workspace.fill_(255), *plan.tensors):
                span = ctypes.c_void_p(tensor.data_ptr()), ctypes.c_size_t(tensor.nbytes)
                self._library.emulator_allow(*span, tensor.dtype == torch.uint8)
            try:
                return call(plan, *arguments)
            finally:
                self._library.emulator_end_op()

        with (
            mock.patch.multiple(device_code, DEVICE="cpu", free_lanes=lambda: free),
            mock.patch.object(device_code.DevicePlan, "_call", checked),
        ):
            free.put(lanes := device_code.Lanes(streams, host, device))
            yield

    def call(self, name, *args, **kwargs):
        try:
            return getattr(self._ops, name)(*args, **kwargs)
        finally:
            self._library.emulator_end_op()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.namespace == "sensorserve" and args[0].is_cpu:
            return self.call(func._opname, *args, **(kwargs or {}))
        return func(*args, **(kwargs or {}))
