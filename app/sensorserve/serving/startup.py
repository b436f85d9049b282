"""Chooses the device, then compiles and checks every model on it."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch

from sensorserve import extension, host
from sensorserve.errors import SensorserveError
from sensorserve.model import SensorRegressor
from sensorserve.model.file import Model
from sensorserve.model.predictor import Predictor, Runner
from sensorserve.model.runner import CpuRunner, CudaRunner
from sensorserve.model.verify import WrongAnswerError, verify
from sensorserve.serving.catalog import Catalog, ServedModel, read_models
from sensorserve.settings import Settings

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Deployment:
    extension: extension.Extension
    catalog: Catalog
    fallback: str | None = None  # Why this runs on something slower than the host could offer.
    failure: str | None = None  # Why it must not answer.


def deploy(settings: Settings) -> Deployment:
    torch.set_num_threads(min(torch.get_num_threads(), host.available_cpus()))
    models, problems = read_models(settings.models)
    prepare = partial(_prepare, models, problems, settings.default_model)
    reasons = []
    if settings.device != "cpu":
        try:
            cuda = _cuda_kernels()
            catalog, failure = prepare(partial(CudaRunner, stream=torch.cuda.Stream()))
            if failure is None:
                return Deployment(cuda, catalog)
        except RuntimeError as error:  # How torch and the kernels report CUDA's errors.
            failure = str(error)
        if settings.device == "cuda":
            raise SensorserveError(f"Cannot serve on CUDA. {failure}")
        if host.has_gpu() or torch.cuda.is_available():
            reasons.append(f"The GPU is not in use. {failure}")
        log.log(logging.WARNING if reasons else logging.INFO, "Serving on the CPU. %s", failure)

    cpu = extension.load("cpu")
    if cpu.reason:
        reasons.append(f"The plain PyTorch reference is serving. {cpu.reason}")
    catalog, failure = prepare(CpuRunner)
    return Deployment(cpu, catalog, " ".join(reasons) or None, failure)


def _cuda_kernels() -> extension.Extension:
    if not torch.cuda.is_available():
        if torch.version.cuda is None:
            raise RuntimeError(f"torch {torch.__version__} has no CUDA support.")
        raise RuntimeError(
            f"torch finds no usable GPU. It needs a driver for CUDA {torch.version.cuda} and, "
            "in a container, a GPU reservation."
        )
    cuda = extension.load("cuda")
    if cuda.reason:
        raise RuntimeError(cuda.reason)
    return cuda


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
