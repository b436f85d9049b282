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
from sensorserve.serving.catalog import SHIPPED_MODEL, ServedModel, interchangeable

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
        self,
        folder: Path,
        make_runner: Callable[[SensorRegressor], Runner],
        *,
        on_gpu: bool,
        shipped: bool,
    ) -> None:
        """With `shipped`, or an empty folder, the shipped model serves beside whatever comes."""
        self.failure: str | None = None
        self._folder, self._make_runner, self._on_gpu = folder, make_runner, on_gpu
        self._entries: dict[tuple[str, int], _Entry] = {}
        self.shipped = shipped or find_files(folder)[0] is _SHIPPED
        self._update(starting=True)

    @property
    def models(self) -> list[ServedModel]:
        return [entry.model for entry in self._entries.values() if entry.model]

    @property
    def problems(self) -> list[str]:
        return self._passed_over + [e.problem for e in self._entries.values() if e.problem]

    def refresh(self) -> bool:
        """Returns whether anything changed. It blocks, so the service calls it in a thread."""
        before = self._entries, self._passed_over
        self._update(starting=False)
        if not self.models:  # More likely a lost mount than a wish to serve nothing.
            self._entries |= {key: entry for key, entry in before[0].items() if entry.model}
            self._passed_over.append(
                f"{self._folder} holds no usable model, so the last ones serve"
            )
        return (self._entries, self._passed_over) != before

    def _update(self, *, starting: bool) -> None:
        files, self._passed_over = scan(self._folder)
        if self.shipped:
            files[SHIPPED_MODEL] = _SHIPPED[SHIPPED_MODEL] | files.get(SHIPPED_MODEL, {})
        self._entries = {
            (name, version): self._entry(name, version, path, starting)
            for name, versions in files.items()
            for version, path in versions.items()
        }

    def _entry(self, name: str, version: int, path: Path, starting: bool) -> _Entry:
        """A version that is overwritten with something unfit keeps its old weights."""
        entry, stamp = self._entries.get((name, version)), _stamp(path)
        if entry is not None and entry.stamp == stamp:
            return entry
        old = entry.model if entry else None
        try:
            new = self._load(name, version, path, starting)
        except ModelFileError as error:
            return _Entry(stamp, old, str(error))
        if old and not interchangeable(old.card, new.card):
            why = "has other inputs, outputs or units than the version that it replaces"
            return _Entry(stamp, old, f"{path} {why}, so it is not served until a restart.")
        return _Entry(stamp, new, None)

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
        max_inline_rows = 0 if self._on_gpu else _QUICK_PRODUCTS // products
        predictor = Predictor(model.card, runner)
        return ServedModel(name, str(version), model.card, predictor, max_inline_rows)


def _stamp(path: Path) -> object:
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
