"""Chooses the device and the number of threads."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import TypeVar

import torch

from sensorserve import extension
from sensorserve.common import host
from sensorserve.errors import SensorserveError
from sensorserve.extension import Extension

log = logging.getLogger(__name__)

Result = TypeVar("Result")


def on_best_device(
    device: str, attempt: Callable[[Extension], Result]
) -> tuple[Result, str | None]:
    """Calls `attempt` with the CUDA kernels and, if that raises RuntimeError, with the CPU's.

    Also returns why the result runs on something slower than the host could offer, if it does.
    """
    torch.set_num_threads(min(torch.get_num_threads(), host.available_cpus()))
    reasons = []
    if device != "cpu":
        try:
            return attempt(_cuda_kernels()), None
        except RuntimeError as error:  # How torch and the kernels report CUDA's errors.
            if device == "cuda":
                raise SensorserveError(f"Cannot run on CUDA. {error}") from error
            if host.has_gpu() or torch.cuda.is_available():
                reasons.append(f"The GPU is not in use. {error}")
            level = logging.WARNING if reasons else logging.INFO
            log.log(level, "Running on the CPU. %s", str(error))
    cpu = extension.load("cpu")
    if cpu.reason:
        reasons.append(f"The plain PyTorch reference is running. {cpu.reason}")
    return attempt(cpu), " ".join(reasons) or None


def _cuda_kernels() -> Extension:
    if not torch.cuda.is_available():
        if torch.version.cuda is None:
            raise RuntimeError(f"torch {torch.__version__} has no CUDA support.")
        raise RuntimeError(
            f"torch finds no usable GPU. It needs a driver for CUDA {torch.version.cuda} and, "
            "in a container, a GPU reservation."
        )
    cuda = extension.load("cuda")
    if cuda.reason:
        raise RuntimeError(cuda.reason)
    return cuda


def use_threads(count: int) -> None:
    """Sets how many cores torch gives to the calling thread's work."""
    torch.get_num_threads()  # A thread's first call resets its count, so that must come before.
    torch.set_num_threads(count)


@contextmanager
def using_threads(count: int) -> Iterator[None]:
    """Sets the calling thread's cores for the length of a block."""
    before = torch.get_num_threads()
    use_threads(count)
    try:
        yield
    finally:
        use_threads(before)


@cache
def cpu_kernels() -> Extension:
    """Returns the CPU's kernels. Commands use them: files take longer to read than to score."""
    return on_best_device("cpu", lambda kernels: kernels)[0]
