"""Follows the model folder: reads, compiles and checks each file that is new or has changed."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch

from sensorserve import bundle
from sensorserve.model import SensorRegressor
from sensorserve.model.file import ModelFileError, read_model
from sensorserve.model.predictor import Predictor, Runner
from sensorserve.model.repository import scan
from sensorserve.model.verify import WrongAnswerError, verify
from sensorserve.serving.catalog import SHIPPED_MODEL, ServedModel

log = logging.getLogger(__name__)

_SHIPPED = {SHIPPED_MODEL: {1: bundle.MODELS / SHIPPED_MODEL / "1.safetensors"}}
_QUICK_PRODUCTS = 20_000_000


def find_files(folder: Path) -> tuple[dict[str, dict[int, Path]], list[str]]:
    """The folder's model files or, if it has none, the shipped one."""
    files, problems = scan(folder)
    if not files and not problems:
        log.info("%s holds no model, so the shipped %s model is used", folder, SHIPPED_MODEL)
        return _SHIPPED, []
    return files, problems


@dataclass(frozen=True)
class _Entry:
    stamp: object
    model: ServedModel | None
    problem: str | None


class Loader:
    """Making one loads everything. A wrong answer then is the kernels' fault, and is `failure`."""

    def __init__(
        self, folder: Path, make_runner: Callable[[SensorRegressor], Runner], *, on_gpu: bool
    ) -> None:
        self.failure: str | None = None
        self._folder, self._make_runner, self._on_gpu = folder, make_runner, on_gpu
        self._entries: dict[tuple[str, int], _Entry] = {}
        files, self._passed_over = find_files(folder)
        self._fallback = files if files is _SHIPPED else {}  # It stays, for its callers' sake.
        self._update(files, starting=True)

    @property
    def models(self) -> list[ServedModel]:
        return [entry.model for entry in self._entries.values() if entry.model]

    @property
    def problems(self) -> list[str]:
        return self._passed_over + [e.problem for e in self._entries.values() if e.problem]

    def refresh(self) -> bool:
        """Returns whether anything changed. It blocks, so the service calls it in a thread."""
        before = self._entries, self._passed_over
        files, self._passed_over = scan(self._folder)
        for name, versions in self._fallback.items():
            files[name] = versions | files.get(name, {})
        self._update(files, starting=False)
        if not self.models:  # More likely a lost mount than a wish to serve nothing.
            self._entries |= {key: entry for key, entry in before[0].items() if entry.model}
            self._passed_over.append(
                f"{self._folder} holds no usable model, so the last ones serve"
            )
        return (self._entries, self._passed_over) != before

    def _update(self, files: dict[str, dict[int, Path]], *, starting: bool) -> None:
        entries = {}
        for name, versions in files.items():
            for version, path in versions.items():
                entry, stamp = self._entries.get((name, version)), _stamp(path)
                if entry is None or entry.stamp != stamp:
                    try:
                        entry = _Entry(stamp, self._load(name, version, path, starting), None)
                    except ModelFileError as error:  # An overwritten version keeps its old weights.
                        entry = _Entry(stamp, entry.model if entry else None, str(error))
                entries[name, version] = entry
        self._entries = entries

    def _load(self, name: str, version: int, path: Path, starting: bool) -> ServedModel:
        model, label = read_model(path), f"{name} version {version}"
        try:
            runner = self._make_runner(model.network)
            log.info("%s matches float64 to %.1e", label, verify(model.network, runner))
        except (OverflowError, MemoryError, torch.OutOfMemoryError) as error:
            raise ModelFileError(f"{label} is not a usable model: {error}") from error
        except (WrongAnswerError, RuntimeError) as error:
            if not starting:
                raise ModelFileError(f"{label} failed its check: {error}") from error
            if not isinstance(error, WrongAnswerError):
                raise
            self.failure = self.failure or f"{label} failed its start-up check: {error}."
        # Cleaning a row costs about as much as this many of the network's products.
        products = sum(p.numel() for p in model.network.parameters()) + 500 * len(model.card.inputs)
        quick_rows = 0 if self._on_gpu else _QUICK_PRODUCTS // products
        predictor = Predictor(model.card, runner)
        return ServedModel(name, str(version), model.card, predictor, quick_rows)


def _stamp(path: Path) -> object:
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
