"""Measures one core's peak of fused multiply-adds, and counts those that each model needs."""

import ctypes
import subprocess
import tempfile
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path

from sensorserve import extension
from sensorserve.extension.builder.recipe import CXX_FLAGS, VARIANT_FLAGS
from sensorserve.extension.variants import CpuVariants


def _recurrent(gates: int, window: int, inputs: int, width: int, layers: int) -> int:
    """The state starts at zero, so the first step needs no product with it."""
    reads = window * (inputs + (layers - 1) * width) + (window - 1) * layers * width
    return gates * width * reads + width * 2


def _encoder_layer(queries: int, window: int = 32, width: int = 32, hidden: int = 64) -> int:
    keys_and_values = window * 2 * width * width
    return keys_and_values + queries * 2 * width * (width + window + hidden)


# The multiply-adds in the matrix products that one window's answer depends on.
NEEDED = {
    "GRU": _recurrent(3, 32, 8, 32, 1),
    "LSTM": _recurrent(4, 32, 8, 64, 2),
    "Wide LSTM": _recurrent(4, 64, 128, 96, 2),
    "TCN": 31 * 8 * 32 + (15 + 7 + 3 + 1) * 3 * 32 * 32 + 32 * 2,
    "CNN": 32 * 5 * 8 * 32 + 16 * 3 * 32 * 32 + 32 * 2,
    "Encoder": 32 * 8 * 32 + _encoder_layer(queries=32) + _encoder_layer(queries=1) + 32 * 2,
    "Embedded": 16 * 64 + 64 * 64 + 64 * 2,
}


@cache
def peak_loop() -> Callable[[], int]:
    """Compiles the loop for this CPU's best variant. A call returns its count of multiply-adds."""
    variant = CpuVariants(str(extension.load("cpu").path)).supported()[-1]
    source = Path(__file__).with_suffix(".cpp")
    flags = [*CXX_FLAGS, *VARIANT_FLAGS[variant], f"-DSENSORSERVE_VARIANT={variant}"]
    flags += ["-fvisibility=default", f"-I{source.parents[1] / 'csrc'}", "-shared"]
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run(["c++", *flags, source, "-o", f"{folder}/peak.so"], check=True)
        loop = ctypes.CDLL(f"{folder}/peak.so").multiply_add
    loop.restype = ctypes.c_int64
    return partial(loop, ctypes.c_int64(500_000), ctypes.c_float(0.5), (ctypes.c_float * 1)())
