"""Compiles and checks every model, on the best device that passes."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import torch

from sensorserve.extension import Extension
from sensorserve.model import SensorRegressor
from sensorserve.model.file import Model
from sensorserve.model.predictor import Predictor, Runner
from sensorserve.model.runner import CpuRunner, CudaRunner
from sensorserve.model.verify import WrongAnswerError, verify
from sensorserve.serving.catalog import Catalog, ServedModel, read_models
from sensorserve.serving.devices import on_best_device
from sensorserve.settings import Settings

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Deployment:
    extension: Extension
    catalog: Catalog
    failure: str | None = None  # Why it must not answer.
    fallback: str | None = None  # Why it runs on something slower than the host could offer.


def deploy(settings: Settings) -> Deployment:
    models, problems = read_models(settings.models)
    prepare = partial(_prepare, models, problems, settings.default_model)

    def attempt(kernels: Extension) -> Deployment:
        if kernels.kind == "cpu":
            return Deployment(kernels, *prepare(CpuRunner))
        catalog, failure = prepare(partial(CudaRunner, stream=torch.cuda.Stream()))
        if failure:
            raise RuntimeError(failure)
        return Deployment(kernels, catalog)

    deployment, fallback = on_best_device(settings.device, attempt)
    return replace(deployment, fallback=fallback)


def _prepare(
    models: dict[tuple[str, str], Model],
    problems: list[str],
    default: str | None,
    make_runner: Callable[[SensorRegressor], Runner],
) -> tuple[Catalog, str | None]:
    """The catalog, and the first wrong answer."""
    served, problems, failure = [], list(problems), None
    for (name, version), model in models.items():
        runner = make_runner(model.network)
        try:
            error = verify(model.network, runner)
            log.info("%s version %s matches float64 to %.1e", name, version, error)
        except OverflowError as broken:
            problems.append(f"{name} version {version} is not a usable model: {broken}")
            continue
        except WrongAnswerError as wrong:
            failure = failure or f"{name} version {version} failed its start-up check: {wrong}."
        served.append(ServedModel(name, version, model.card, Predictor(model.card, runner)))
    return Catalog(served, default, problems), failure
