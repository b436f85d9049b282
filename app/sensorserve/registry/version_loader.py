"""Reads, compiles and checks one version's file for the service."""

import logging
import math
import time
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from sensorserve.common.backoff import backoff_seconds
from sensorserve.errors import is_out_of_memory
from sensorserve.extension import Extension
from sensorserve.inference.loading.autotune import Autotuner
from sensorserve.inference.loading.plugins import Plugins
from sensorserve.inference.loading.prepare import check_model, compile_model
from sensorserve.inference.loading.verify import WrongAnswerError
from sensorserve.inference.served_model import ServedModel
from sensorserve.model.card import ModelCard
from sensorserve.model.format.file import ModelFileError, read_card, read_model
from sensorserve.registry.compatibility import replaces_in_place

log = logging.getLogger(__name__)

_PAUSE_SECONDS = 0.5, 30  # Before a file is read again: the first, and the longest.


@dataclass(frozen=True)
class VersionState:
    """The state of one version's file. With no model and no problem, it is not loaded yet."""

    stamp: object  # Changes whenever the file does.
    card: ModelCard | None  # The columns that callers expect of this version.
    model: ServedModel | None = None
    problem: str | None = None
    retry_at: float = field(default=math.inf, compare=False)  # Set if the fault is transient.
    retries: int = field(default=0, compare=False)
    is_new: bool = False  # No caller has seen its card yet, so the file may still change freely.

    @property
    def known_card(self) -> ModelCard | None:
        """The card, if callers may rely on it."""
        return None if self.is_new else self.card

    @property
    def is_usable(self) -> bool:
        """Whether the version is loaded, or has no known fault."""
        return self.model is not None or self.problem is None


class VersionLoader:
    """Loads versions, and turns each failure into a state that names it."""

    def __init__(self, kernels: Extension, tuner: Autotuner) -> None:
        self.plugins = Plugins(kernels)
        self.starting = True
        self.wrong: dict[tuple[str, int], ServedModel] = {}  # Failed their start-up check.
        self._kernels, self._tuner = kernels, tuner

    def follow(self, path: Path, last: VersionState) -> VersionState | None:
        """Returns the file's state, reading no more than its card, or None if it must be loaded."""
        if last.stamp == (stamp := stamp_of(path)):
            return last if time.monotonic() < last.retry_at else None
        if last.model is None:
            with suppress(ModelFileError):  # `load` reports it.
                card, known = read_card(path), last.known_card
                if not known or replaces_in_place(known, card):
                    return VersionState(stamp, card, is_new=not known)
        return None

    def load(self, name: str, version: int, path: Path, last: VersionState) -> VersionState:
        """Loads the file. If that fails, the model that was loaded from it before is kept."""
        stamp, label = stamp_of(path), f"{name} version {version}"
        retries = last.retries + 1 if last.stamp == stamp else 0
        pause = backoff_seconds(retries, *_PAUSE_SECONDS)

        def refused(problem: str, *, for_now: bool = False) -> VersionState:
            retry_at = time.monotonic() + pause if for_now else math.inf
            return VersionState(stamp, last.known_card, last.model, problem, retry_at, retries)

        try:
            stored = read_model(path, self.plugins.provide)
        except ModelFileError as error:
            return refused(str(error), for_now=True)
        if last.known_card and not replaces_in_place(last.known_card, stored.card):
            why = "has other columns, labels, units or window than the version that it replaces"
            return refused(f"{path} {why}, so it is not served until a restart.")
        try:
            model = compile_model(name, version, stored, self._kernels)
            if fault := self.plugins.fault_of(model):
                if self.starting:  # It is kept, unserved, to hold back readiness and a rollout.
                    return VersionState(stamp, stored.card, model, f"{label}: {fault}")
                return refused(f"{label}: {fault}")
            if model.device == "cuda":
                model = self._tuner.run(model, stored, self._kernels, starting=self.starting)
            else:
                model = check_model(model, stored)
            log.info("%s matches float64 to %.1e", label, model.report.max_error)
        except WrongAnswerError as error:
            if not self.starting:
                return refused(f"{label} failed its check: {error}")
            self.wrong[name, version] = model
            return refused(f"{label} failed its start-up check: {error}.")
        except Exception as error:
            on_gpu = self.starting and self._kernels.kind == "cuda"
            if on_gpu and isinstance(error, RuntimeError) and not is_out_of_memory(error):
                raise  # The device is at fault, and the CPU may yet serve.
            problem = f"{label} is not a usable model: {error}"
            return refused(problem, for_now=is_out_of_memory(error))
        return VersionState(stamp, stored.card, model)


def stamp_of(path: Path) -> object:
    """Returns a value that changes whenever the file does."""
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
