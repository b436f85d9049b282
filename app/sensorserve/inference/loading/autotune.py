"""Autotuning on a GPU host. A path is one way to run a model, such as `cpu` or `cuda`."""

import logging
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
import torch

from sensorserve import extension
from sensorserve.compiler.lowering.fuse import has_sequence_layers
from sensorserve.diagnostics.report import PathReport, RouteReport
from sensorserve.errors import is_out_of_memory
from sensorserve.extension import Extension
from sensorserve.extension.bindings import device_code
from sensorserve.inference.backends.device import using_threads
from sensorserve.inference.backends.runners import fast_runners
from sensorserve.inference.backends.timing import Timings, choose_routes, time_paths
from sensorserve.inference.loading.prepare import check_model, compile_model
from sensorserve.inference.loading.verify import WrongAnswerError, have_same_bits
from sensorserve.inference.predictor import Predictor, Runner
from sensorserve.inference.served_model import Route, ServedModel
from sensorserve.model.format.file import Model
from sensorserve.ops.plugins import REGISTERED

log = logging.getLogger(__name__)

# These give the same bits on both devices by design. For any other op, a check could pass by luck.
_EXACT_OPS = {"row_program", "plan", "tree_ensemble", "aten.reshape", "aten.cat", "aten.narrow"}
_PYTORCHS_PRODUCTS = {"aten.bmm", "aten.scaled_dot_product_attention"}


class Autotuner:
    """Checks and times each way to run a model, and routes each batch size to the fastest.

    `agree` takes a key and this process's choice, and returns the choice of the first worker.
    """

    def __init__(
        self, fast_math: bool = False, agree: Callable[[str, str], str] = lambda _, choice: choice
    ) -> None:
        self._fast_math, self._agree = fast_math, agree
        self._threads = torch.get_num_threads()  # What a served batch gets. A reload has only one.

    def run(
        self, on_gpu: ServedModel, stored: Model, kernels: Extension, starting: bool
    ) -> ServedModel:
        """Returns the checked model with its routes. A path that fails its check is left out.

        The fault is raised if no path is left, or if the GPU alone fails while `starting`.
        """
        passed, faults = self._check_paths(on_gpu, stored, kernels, starting)
        with using_threads(self._threads):
            timings = _time(passed, stored)
        inline = passed["cpu"].max_inline_rows if "cpu" in passed else 0
        routes, note = choose_routes(timings, inline), None
        same_bits = _devices_match(passed, stored)
        if not self._fast_math:
            fastest, allowed = routes, _allowed_paths(passed)
            routes = choose_routes({name: timings[name] for name in allowed}, inline)
            if not same_bits and len(passed) > 1:
                routes = {1: self._one_path(on_gpu, routes, allowed)}
                note = (
                    f"Its paths may round it differently, so it keeps to {routes[1]}. "
                    "--math fast lets it use any."
                )
            elif "cudnn" in fastest.values() and "cudnn" not in allowed:
                note = (
                    "cudnn is faster for some batches, but its bits depend on the batch. "
                    "--math fast lets it serve."
                )
        model = _routed(passed, routes, timings, faults)
        chosen = ", ".join(f"{path} from {rows:,}" for rows, path in routes.items())
        log.info("%s version %s, by rows in a batch: %s", model.name, model.version, chosen)
        return replace(model, report=replace(model.report, same_bits=same_bits, note=note))

    def _check_paths(
        self, on_gpu: ServedModel, stored: Model, kernels: Extension, starting: bool
    ) -> tuple[dict[str, ServedModel], dict[str, Exception]]:
        passed, faults = {}, {}
        for name, make in self._path_builders(on_gpu, stored, kernels).items():
            try:
                passed[name] = check_model(make(), stored)
            except Exception as error:
                if name == "cuda" and is_out_of_memory(error):
                    raise
                torch.get_device_module(device_code.DEVICE).synchronize()  # Raises if it is lost.
                log.warning("%s: the path %s is left out: %s", on_gpu.name, name, error)
                faults[name] = error
        if not passed and isinstance(faults.get("cpu"), WrongAnswerError):
            raise ValueError(f"it fails its check on both devices: {faults['cpu']}")
        if not passed or (
            starting and isinstance(faults.get("cuda"), WrongAnswerError | RuntimeError)
        ):
            raise faults["cuda"]
        return passed, faults

    def _path_builders(
        self, on_gpu: ServedModel, stored: Model, kernels: Extension
    ) -> dict[str, Callable[[], ServedModel]]:
        def with_runner(make: Callable[[], Runner]) -> ServedModel:
            predictor = Predictor(stored.card, make(), on_gpu.predictor.scaling)
            return replace(on_gpu, predictor=predictor)

        compile_with = partial(compile_model, on_gpu.name, int(on_gpu.version), stored)
        builders: dict[str, Callable[[], ServedModel]] = {"cuda": lambda: on_gpu}
        if not any(map(on_gpu.uses, REGISTERED)):  # A plug-in's op is proved on the GPU alone.
            builders["cpu"] = partial(compile_with, extension.load("cpu"))
        if on_gpu.uses("plan") and has_sequence_layers(stored.network.graph):
            builders["cudnn"] = partial(compile_with, kernels, sequence_layers=False)
        if _PYTORCHS_PRODUCTS & set(on_gpu.report.ops):
            builders["cuda-own"] = partial(compile_with, kernels, own_products=True)
        if self._fast_math and on_gpu.plan:
            makers = fast_runners(stored.network.graph, on_gpu.plan)
            builders |= {name: partial(with_runner, make) for name, make in makers.items()}
        return builders

    def _one_path(self, model: ServedModel, routes: dict[int, str], allowed: list[str]) -> str:
        """Returns the CPU if it ever wins, and else the winner of the largest batches.

        All workers follow the first to decide, if that path has passed their own checks.
        """
        choice = "cpu" if "cpu" in routes.values() else routes[max(routes)]
        agreed = self._agree(f"path-{model.name}-{model.version}", choice)
        return agreed if agreed in allowed else choice


def _allowed_paths(passed: dict[str, ServedModel]) -> list[str]:
    """Returns the paths that may serve under exact math. `cudnn` never displaces an exact one."""
    return [name for name in passed if name != "cudnn" or not _exact_paths(passed)]


def _exact_paths(passed: dict[str, ServedModel]) -> list[str]:
    """Returns the paths on which a row has the same bits in any batch."""
    return [name for name, model in passed.items() if set(model.report.ops) <= _EXACT_OPS]


def _time(passed: dict[str, ServedModel], stored: Model) -> dict[str, Timings]:
    predictors = {name: model.predictor for name, model in passed.items()}
    samples = stored.network.inputs.numpy()
    if stored.card.window > 1:  # Its ops may refuse any window but its own samples.
        return time_paths({name: predictor.run for name, predictor in predictors.items()}, samples)
    mean, scale, low, high, *_ = next(iter(predictors.values())).scaling.inputs
    with np.errstate(over="ignore"):
        readings = (mean + scale * samples).clip(low, high)
    return time_paths(predictors, readings)


def _devices_match(passed: dict[str, ServedModel], stored: Model) -> bool | None:
    """Returns whether the CPU and the GPU give the same bits, or None if only one is left."""
    if len({model.device for model in passed.values()}) == 1:
        return None
    return {"cpu", "cuda"} <= set(_exact_paths(passed)) and have_same_bits(
        stored.network, passed["cpu"].predictor.run, passed["cuda"].predictor.run
    )


def _routed(
    passed: dict[str, ServedModel],
    routes: dict[int, str],
    timings: dict[str, Timings],
    faults: dict[str, Exception],
) -> ServedModel:
    """Returns the model of the smallest batches, with the others as its further routes."""
    first = passed[routes[1]]
    models = ((rows, passed[path]) for rows, path in routes.items())
    _, *later = (Route(rows, m.device, m.predictor, m.cost) for rows, m in models)
    paths = {name: PathReport(m.report.max_error, timings[name]) for name, m in passed.items()}
    for name, error in faults.items():
        paths[name] = PathReport(None, {}, str(error).partition("\n")[0][:300] or repr(error))
    report = replace(
        first.report,
        ops=list(dict.fromkeys(op for path in routes.values() for op in passed[path].report.ops)),
        max_error=max(passed[path].report.max_error or 0 for path in routes.values()),
        paths=paths,
        routes=[RouteReport(rows, path) for rows, path in routes.items()],
        crossover_rows=next((rows for rows, path in routes.items() if path != "cpu"), None),
    )
    inline = min([first.max_inline_rows, *(route.from_rows - 1 for route in later)])
    return replace(first, later_routes=tuple(later), max_inline_rows=inline, report=report)
