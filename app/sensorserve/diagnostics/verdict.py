"""Tells a check that failed from one that could not be made, which says nothing of the op."""

import re

import torch

from sensorserve.errors import SensorserveError, is_out_of_memory

# cuBLAS and cuDNN need memory of their own to start, and do not say that they lacked it.
_LIBRARY_DID_NOT_START = re.compile("CU(BLAS|DNN)_STATUS_NOT_INITIALIZED")


class NoVerdictError(SensorserveError):
    """A check could not be made. Its message is a phrase, such as "ran out of memory"."""


def first_line(error: BaseException) -> str:
    """Returns the start of an error's message, or else the name of its type."""
    return str(error).strip().partition("\n")[0] or type(error).__name__


def device_fault(device: str) -> str | None:
    """Runs one of PyTorch's own kernels on the device, and returns the error if that fails."""
    try:
        torch.ones(1, device=device).item()
    except Exception as error:  # A torch without CUDA raises AssertionError.
        return first_line(error)
    return None


def reason_for(failure: Exception, device: str) -> str:
    """Returns why a check failed, or raises NoVerdictError if the device or memory is to blame.

    CUDA gives every later call the error that ended its context, whichever op made that call.
    """
    if isinstance(failure, NoVerdictError):
        raise failure
    if is_out_of_memory(failure):
        raise NoVerdictError("ran out of memory") from failure
    if _LIBRARY_DID_NOT_START.search(reason := first_line(failure)):
        raise NoVerdictError(f"could not start a library ({reason})") from failure
    if fault := device_fault(device):
        raise NoVerdictError(f"lost the device ({fault})") from failure
    return reason
