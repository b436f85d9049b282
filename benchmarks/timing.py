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
    """The median of each rival's `turns`."""
    times = turns(rivals, rounds=rounds, seconds=seconds, settle=settle)
    return {name: statistics.median(each) for name, each in times.items()}


def turns(
    rivals: Mapping[str, Call], *, rounds: int, seconds: float, settle: float = 0.0
) -> dict[str, list[float]]:
    """The microseconds per call of each rival, in each of `rounds` turns of about `seconds`.

    `settle` is a pause before each turn, in which the last rival's threads stop spinning.
    """
    counts = {}
    for name, call in rivals.items():
        repeats = 3 if _time(call, 1) < seconds else 1
        counts[name] = max(1, round(seconds / min(_time(call, repeats) for _ in range(repeats))))
    times: dict[str, list[float]] = {name: [] for name in rivals}
    gc.collect()
    gc.disable()
    try:
        for _ in range(rounds):
            for name, call in rivals.items():
                time.sleep(settle)
                if counts[name] > 1:  # Wakes its threads and fills the caches.
                    _time(call, 1 + counts[name] // 10)
                times[name].append(_time(call, counts[name]) * 1e6)
    finally:
        gc.enable()
    return times


def ratio(theirs: list[float], ours: list[float]) -> float:
    """How many times as fast we are: the median over the rounds, each compared within itself."""
    return statistics.median(_ratios(theirs, ours))


def ratio_with_spread(theirs: list[float], ours: list[float]) -> str:
    """The `ratio`, then the lowest and the highest round's."""
    ratios = _ratios(theirs, ours)
    return f"{ratio(theirs, ours):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"


def _ratios(theirs: list[float], ours: list[float]) -> list[float]:
    return [their / our for their, our in zip(theirs, ours, strict=True)]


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
