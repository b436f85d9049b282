"""Follows the model folder: reads, compiles and checks each file that is new or has changed."""

import logging
import math
import os
import time
from dataclasses import dataclass, field
from pathlib import Path

from sensorserve import bundle
from sensorserve.errors import is_out_of_memory
from sensorserve.extension import Extension
from sensorserve.model.file import ModelFileError, read_model
from sensorserve.model.repository import scan
from sensorserve.model.verify import WrongAnswerError
from sensorserve.serving.catalog import SHIPPED_MODEL, Choices, ServedModel, interchangeable
from sensorserve.serving.plugins import Plugins
from sensorserve.serving.prepare import check_model, compile_model
from sensorserve.serving.race import Race

log = logging.getLogger(__name__)

_SHIPPED = {SHIPPED_MODEL: {1: bundle.MODELS / SHIPPED_MODEL / "1.safetensors"}}
_LONGEST_PAUSE_SECONDS = 30


def find_files(folder: Path) -> tuple[dict[str, dict[int, Path]], list[str]]:
    """Returns the folder's model files or, if it has none, the shipped one; and any problems."""
    files, problems = scan(folder)
    if not files and not problems:
        log.info("%s holds no model, so the shipped %s model is used", folder, SHIPPED_MODEL)
        return _SHIPPED, []
    return files, problems


@dataclass(frozen=True)
class _Entry:
    """What came of one version's file."""

    stamp: object
    model: ServedModel | None
    problem: str | None = None
    retry_at: float = field(default=math.inf, compare=False)  # For a fault that may pass.
    pause: float = field(default=0.5, compare=False)


class Loader:
    """Loads every model as it is made, and again on each `refresh`.

    If the start-up check finds wrong answers and no right ones, the kernels are at fault. Then the
    models are kept, so that the service can describe them, and `failure` says why none may serve.
    """

    def __init__(
        self, folder: Path, kernels: Extension, earlier: Choices | None, race: Race | None = None
    ) -> None:
        """Loads the folder. A replacement worker keeps to `earlier`, which the others serve."""
        self.failure: str | None = None
        # An empty folder at the start means the shipped model, beside whatever comes later.
        self.shipped = earlier.shipped if earlier else find_files(folder)[0] is _SHIPPED
        self.uses_folder = bool(earlier and earlier.uses_folder)
        self.plugins = Plugins(kernels)
        self._folder, self._kernels, self._race = folder, kernels, race or Race()
        self._cards = dict(earlier.version_cards) if earlier else {}
        self._entries: dict[tuple[str, int], _Entry] = {}
        self._wrong: dict[tuple[str, int], ServedModel] | None = {}  # None after the start.
        self._update()
        if self._wrong and (kernels.kind == "cuda" or not self.models):
            self.failure = self._entries[next(iter(self._wrong))].problem
            for key, model in self._wrong.items():
                self._entries[key] = _Entry(self._entries[key].stamp, model)
        self._wrong = None

    @property
    def models(self) -> list[ServedModel]:
        return [entry.model for entry in self._entries.values() if entry.model]

    @property
    def problems(self) -> list[str]:
        return self._passed_over + [e.problem for e in self._entries.values() if e.problem]

    def refresh(self) -> bool:
        """Returns whether anything changed. It blocks, so the service calls it in a thread."""
        before = self._entries, self._passed_over
        self._update()
        if not self.models:  # More likely a lost mount than a wish to serve nothing.
            self._entries |= {key: entry for key, entry in before[0].items() if entry.model}
            self._passed_over.append(
                f"{self._folder} holds no usable model, so the last ones serve"
            )
        return (self._entries, self._passed_over) != before

    def _update(self) -> None:
        files, self._passed_over = scan(self._folder)
        lost = self.uses_folder and not files and not os.access(self._folder, os.R_OK)
        self.uses_folder = lost or bool(files)
        if self.shipped and not lost:
            files[SHIPPED_MODEL] = _SHIPPED[SHIPPED_MODEL] | files.get(SHIPPED_MODEL, {})
        self._entries = {
            (name, version): self._entry(name, version, path)
            for name, versions in files.items()
            for version, path in versions.items()
        }
        present = {f"{name}/{version}" for name, version in self._entries}
        self._cards = {key: card for key, card in self._cards.items() if key in present}

    def _entry(self, name: str, version: int, path: Path) -> _Entry:
        """Loads the file if need be. A version overwritten with something unfit is kept."""
        last, stamp = self._entries.get((name, version), _Entry(object(), None)), _stamp(path)
        if last.stamp == stamp and time.monotonic() < last.retry_at:
            return last
        pause = min(2 * last.pause, _LONGEST_PAUSE_SECONDS) if last.stamp == stamp else 0.5
        label, retry = f"{name} version {version}", (time.monotonic() + pause, pause)
        try:
            stored = read_model(path, self.plugins.provide)
        except ModelFileError as error:
            return _Entry(stamp, last.model, str(error), *retry)
        served = last.model.card if last.model else self._cards.get(f"{name}/{version}")
        if served and not interchangeable(served, stored.card):
            why = "has other inputs, outputs, units or window than the version that it replaces"
            return _Entry(stamp, last.model, f"{path} {why}, so it is not served until a restart.")
        try:
            model = compile_model(name, version, stored, self._kernels)
            if fault := self.plugins.fault_of(model):
                # At the start it is kept, unserved, so that it holds back readiness and a rollout.
                return _Entry(
                    stamp, last.model if self._wrong is None else model, f"{label}: {fault}"
                )
            if model.device == "cuda":
                model = self._race.run(
                    model, stored, self._kernels, starting=self._wrong is not None
                )
            else:
                model = check_model(model, stored)
            log.info("%s matches float64 to %.1e", label, model.report.max_error)
        except WrongAnswerError as error:
            if self._wrong is None:
                return _Entry(stamp, last.model, f"{label} failed its check: {error}")
            self._wrong[name, version] = model
            return _Entry(stamp, None, f"{label} failed its start-up check: {error}.")
        except Exception as error:
            problem = f"{label} is not a usable model: {error}"
            if is_out_of_memory(error):
                return _Entry(stamp, last.model, problem, *retry)
            starting_on_gpu = self._wrong is not None and self._kernels.kind == "cuda"
            if starting_on_gpu and isinstance(error, RuntimeError):
                raise  # The device is at fault, and the CPU may yet serve.
            return _Entry(stamp, last.model, problem)
        return _Entry(stamp, model)


def _stamp(path: Path) -> object:
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
