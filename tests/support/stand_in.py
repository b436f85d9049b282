"""Lets the CPU take the GPU's place, in this process.

The service then races, routes and counts as it does on a GPU host. Only the calls into CUDA are
replaced, so this proves nothing about them.
"""

import time
from dataclasses import replace

import numpy as np
import torch

from sensorserve import extension
from sensorserve.diagnostics import isolated
from sensorserve.extension.bindings import cuda_graph, device_code
from sensorserve.extension.bindings.host_code import ScalingKernels
from sensorserve.inference.backends import device as devices
from sensorserve.inference.predictor import Predictor
from sensorserve.ops.plan.op import PLAN


def install(
    patch=setattr,
    *,
    gpu_seconds=0.0,
    cpu_row_seconds=0.0,
    spoil=lambda y: y,
    exclusive=False,
    capability=(9, 0),
):
    """Adds `gpu_seconds` to each of the GPU's batches, and passes its results through `spoil`.

    `cpu_row_seconds` slows the CPU's paths, so that the stand-in can win. With `exclusive`,
    the diagnostics process is sent to CUDA itself, which it cannot open.
    """
    cpu, command, predict = extension.load("cpu"), isolated._command, Predictor.__call__

    class DevicePlan:
        def __init__(self, path, constants, code, *tables):
            self._plan, self._scaling = (constants, code), tables and ScalingKernels(path, *tables)

        def run(self, x):
            time.sleep(gpu_seconds)
            x = torch.from_numpy(np.ascontiguousarray(x)).flatten(1)
            return spoil(PLAN(x, *self._plan).numpy())

        def predict(self, readings):
            scaled, flags, quality, _ = self._scaling.preprocess(readings)
            return self._scaling.postprocess(self.run(scaled), quality), quality, flags

    def slowly(predictor, readings, history=None):
        if predictor.fused_call and len(readings) > 1:
            time.sleep(cpu_row_seconds * len(readings))
        return predict(predictor, readings, history)

    def capture(call, _):
        result = call()
        return lambda: result.copy_(call()), result

    patch(devices, "_cuda_kernels", lambda: replace(cpu, kind="cuda"))
    patch(device_code, "DEVICE", "cpu")
    patch(device_code, "DevicePlan", DevicePlan)
    patch(cuda_graph, "capture", capture)
    patch(isolated, "_command", lambda own, words: command(own if exclusive else cpu, words))
    patch(torch.cuda, "get_device_name", lambda: "the CPU, standing in")
    patch(torch.cuda, "get_device_capability", lambda _=None: capability)
    if cpu_row_seconds:
        patch(Predictor, "__call__", slowly)


def command(arguments="", first=""):
    """A `command` for Server. `arguments` are those of `install`, as source code."""
    from tests.support.needs import ROOT
    from tests.support.server import altered

    code = f"import sys; sys.path.append({str(ROOT)!r})\n{first}\n"
    return altered(f"{code}from tests.support.stand_in import install; install({arguments})")


if __name__ == "__main__":
    from sensorserve.cli import main

    install()
    main()
