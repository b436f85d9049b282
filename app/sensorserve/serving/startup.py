"""Start-up: loads the models on the best device that passes, unless a signal cuts it short."""

import asyncio
import os
import signal
import threading
from collections.abc import Coroutine, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from sensorserve import extension
from sensorserve.errors import SensorserveError
from sensorserve.extension import Extension
from sensorserve.inference.backends.device import on_best_device
from sensorserve.inference.loading.autotune import Autotuner
from sensorserve.registry.catalog import Catalog, PinnedVersions
from sensorserve.registry.watcher import FolderWatcher
from sensorserve.serving.worker import Worker
from sensorserve.settings import Settings

PINNED_FILE = "pinned.json"  # Among the workers' shared files.
_PLUGIN_SECONDS = 60  # Then the service starts without that plug-in's models, which go on loading.


@dataclass(frozen=True)
class Deployment:
    """The kernels and the models that start-up loaded."""

    extension: Extension
    watcher: FolderWatcher
    catalog: Catalog
    failure: str | None  # Why it must not answer.
    fallback: str | None  # Why it runs on something slower than the host could offer.


@contextmanager
def _ended_by_signals() -> Iterator[None]:
    """Makes SIGINT and SIGTERM end the block, where they would otherwise wait or be ignored.

    A server's handler only notes the signal, and a container's first process has no default one.
    """
    previous = dict[int, Any]()

    def stop(number: int, frame: Any) -> None:
        if callable(handler := previous[number]):
            handler(number, frame)
        raise SystemExit(128 + number)

    if threading.current_thread() is threading.main_thread():
        for number in (signal.SIGINT, signal.SIGTERM):
            if callable(signal.getsignal(number)) or os.getpid() == 1:
                previous[number] = signal.signal(number, stop)
    try:
        yield
    finally:
        while previous:
            signal.signal(*previous.popitem())


@_ended_by_signals()
def deploy(
    settings: Settings, pinned: PinnedVersions | None = None, worker: Worker | None = None
) -> Deployment:
    """Loads the kernels and models. A replacement worker keeps to the `pinned` versions."""

    def attempt(kernels: Extension) -> tuple[Extension, FolderWatcher]:
        fast = settings.math == "fast"
        tuner = Autotuner(fast, worker.agree) if worker else Autotuner(fast)
        watcher = FolderWatcher(settings.models, kernels, pinned, tuner, (), _PLUGIN_SECONDS)
        if kernels.kind == "cuda" and watcher.failure:
            raise RuntimeError(watcher.failure)
        return kernels, watcher

    (kernels, watcher), fallback = on_best_device(settings.device, attempt)
    if kernels.kind == "cuda" and (reason := extension.load("cpu").reason):
        fallback = f"The CPU has only the plain PyTorch reference. {reason}"
    earlier, loading = pinned or PinnedVersions(), {load.name for load in watcher.loading}
    if loading and (not watcher.models or settings.default_model in loading):
        watcher.refresh(earlier)  # It cannot start without them, so it waits to the end.
    catalog = Catalog(
        watcher.models, settings.default_model, watcher.problems, earlier, watcher.loading
    )
    loading = {load.name for load in catalog.loading}
    problems = "; ".join(catalog.problems)
    if not catalog.versions:
        raise SensorserveError(f"There is no model to serve in {settings.models}. {problems}")
    if pinned is None and catalog.default and catalog.default not in {*catalog.versions, *loading}:
        raise SensorserveError(
            f"The default model {catalog.default!r} is not among those that loaded: "
            f"{', '.join(catalog.versions)}. {problems}".strip()
        )
    default = None if catalog.default in loading else catalog.versions.get(catalog.default or "")
    # Having no live version is an error, unless none has been promoted yet.
    if pinned is None and default and not default.live and not default.awaits_promotion:
        raise SensorserveError(f"{catalog.default} has no live version. {problems}")
    return Deployment(kernels, watcher, catalog, watcher.failure, fallback)


async def unless_stopped(work: Coroutine[Any, Any, None]) -> bool:
    """Runs the work, or returns False if SIGINT or SIGTERM cancels it. Their handlers still run."""
    task, previous = asyncio.create_task(work), dict[signal.Signals, Any]()

    def restore() -> None:
        while previous:
            signal.signal(*previous.popitem())

    def stop(number: int, _: object) -> None:
        restore()
        task.get_loop().call_soon_threadsafe(task.cancel)
        signal.raise_signal(number)

    if threading.current_thread() is threading.main_thread():
        previous |= {n: signal.signal(n, stop) for n in (signal.SIGINT, signal.SIGTERM)}
    try:
        await asyncio.wait([task])
    finally:
        task.cancel()
        restore()
    if not task.cancelled():
        task.result()
    return not task.cancelled()
