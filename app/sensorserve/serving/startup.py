"""Compiles and checks every model, on the best device that passes."""

from dataclasses import dataclass, replace

from sensorserve.errors import SensorserveError
from sensorserve.extension import Extension
from sensorserve.model.runner import CpuRunner, CudaRunner
from sensorserve.serving.catalog import Catalog, Choices
from sensorserve.serving.devices import on_best_device
from sensorserve.serving.loader import Loader
from sensorserve.settings import Settings


@dataclass(frozen=True)
class Deployment:
    extension: Extension
    loader: Loader
    catalog: Catalog
    failure: str | None  # Why it must not answer.
    fallback: str | None  # Why it runs on something slower than the host could offer.


def deploy(settings: Settings, earlier: Choices | None = None) -> Deployment:
    choices = earlier or Choices()

    def attempt(kernels: Extension) -> tuple[Extension, Loader]:
        on_gpu = kernels.kind == "cuda"
        loader = Loader(
            settings.models,
            CudaRunner if on_gpu else CpuRunner,
            on_gpu=on_gpu,
            shipped=choices.shipped,
        )
        if on_gpu and loader.failure:
            raise RuntimeError(loader.failure)
        return kernels, loader

    (kernels, loader), fallback = on_best_device(settings.device, attempt)
    choices = replace(choices, shipped=loader.shipped)
    catalog = Catalog(loader.models, settings.default_model, loader.problems, choices)
    problems = "; ".join(catalog.problems)
    if not catalog.versions:
        raise SensorserveError(f"There is no model to serve. {problems}")
    if earlier is None and catalog.default and catalog.default not in catalog.versions:
        raise SensorserveError(
            f"The default model {catalog.default!r} is not among those that loaded: "
            f"{', '.join(catalog.versions)}. {problems}".strip()
        )
    return Deployment(kernels, loader, catalog, loader.failure, fallback)
