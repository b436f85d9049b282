"""Times rivals in turn, so that a noisy machine slows them all alike."""

import gc
import platform
import statistics
import time
from collections.abc import Callable, Mapping
from pathlib import Path

import torch

Call = Callable[[], object]


def interleaved(
    rivals: Mapping[str, Call], *, rounds: int, seconds: float, settle: float = 0.0
) -> dict[str, float]:
    """The median microseconds per call of each rival, over `rounds` turns of about `seconds`.

    `settle` is a pause before each turn, in which the last rival's threads stop spinning.
    """
    counts = {}
    for name, call in rivals.items():
        _time(call, 3)
        counts[name] = max(1, round(seconds / _time(call, 3)))
    times: dict[str, list[float]] = {name: [] for name in rivals}
    gc.collect()
    gc.disable()
    try:
        for _ in range(rounds):
            for name, call in rivals.items():
                time.sleep(settle)
                _time(call, 1 + counts[name] // 10)  # Wakes its threads and fills the caches.
                times[name].append(_time(call, counts[name]))
    finally:
        gc.enable()
    return {name: statistics.median(each) * 1e6 for name, each in times.items()}


def hardware(device: str) -> str:
    if device == "cuda":
        return torch.cuda.get_device_name()
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    names = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    return names[0] if names else platform.machine()


def _time(call: Call, count: int) -> float:
    _synchronise()
    started = time.perf_counter()
    for _ in range(count):
        call()
    _synchronise()
    return (time.perf_counter() - started) / count


def _synchronise() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
