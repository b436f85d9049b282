"""The models being served, by name and version."""

import logging
from dataclasses import dataclass
from pathlib import Path

from sensorserve import bundle
from sensorserve.errors import SensorserveError
from sensorserve.model.card import ModelCard
from sensorserve.model.file import Model, ModelFileError, read_model
from sensorserve.model.predictor import Predictor
from sensorserve.model.repository import scan

log = logging.getLogger(__name__)

SHIPPED_MODEL = "turbine"


class NotFoundError(SensorserveError):
    """No such model, version or op."""


@dataclass(frozen=True)
class ServedModel:
    name: str
    version: str
    card: ModelCard
    predictor: Predictor


def find_files(folder: Path) -> tuple[dict[str, dict[int, Path]], list[str]]:
    """The folder's model files or, if it has none, the shipped one."""
    files, problems = scan(folder)
    if not files and not problems:
        log.info("%s holds no model, so the shipped %s model is used", folder, SHIPPED_MODEL)
        files = {SHIPPED_MODEL: {1: bundle.MODELS / SHIPPED_MODEL / "1.safetensors"}}
    return files, problems


def read_models(folder: Path) -> tuple[dict[tuple[str, str], Model], list[str]]:
    """Every readable model by name and version, oldest first, and what was wrong with the rest."""
    files, problems = find_files(folder)
    models = {}
    for name, versions in files.items():
        for version, path in versions.items():
            try:
                models[name, str(version)] = read_model(path)
            except ModelFileError as error:
                problems.append(str(error))
    return models, problems


class Catalog:
    def __init__(self, models: list[ServedModel], default: str | None, problems: list[str]) -> None:
        """`models` has each name's versions oldest first."""
        self.problems = problems
        self.versions: dict[str, dict[str, ServedModel]] = {}
        for model in models:
            self.versions.setdefault(model.name, {})[model.version] = model
        self._newest = {model.name: model for model in models}
        if not models:
            raise SensorserveError(f"There is no model to serve. {'; '.join(problems)}")
        if default is not None and default not in self.versions:
            raise SensorserveError(
                f"The default model {default!r} is not among those that loaded: "
                f"{', '.join(self.versions)}. {'; '.join(problems)}".strip()
            )
        # Never the first of several: adding a model would then change what /predict means.
        only = models[0].name if len(self.versions) == 1 else None
        self.default = default or (SHIPPED_MODEL if SHIPPED_MODEL in self.versions else only)

    def find(self, name: str | None = None, version: str | None = None) -> ServedModel:
        name = name or self.default
        if name is None:
            raise NotFoundError(
                f"There is no default among the models {', '.join(self.versions)}. "
                "Post to /models/{name}/predict, or start the service with --default-model."
            )
        if name not in self.versions:
            raise NotFoundError(
                f"There is no model {name[:64]!r}. The models are {', '.join(self.versions)}."
            )
        if version is None:
            return self._newest[name]
        if version not in self.versions[name]:
            raise NotFoundError(
                f"{name} has no version {version[:64]!r}. It has {', '.join(self.versions[name])}."
            )
        return self.versions[name][version]
