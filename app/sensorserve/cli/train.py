"""`sensorserve train`."""

import logging
import math
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from rich.console import Console
from rich.progress import Progress
from typer import Argument, BadParameter, Option

from sensorserve.cli import selecting
from sensorserve.cli.options import Activation, Description, Device, DeviceFlag, Models, Name
from sensorserve.cli.reading import reads_files
from sensorserve.cli.show import figure, print_table, printable
from sensorserve.tables.options import ReadOptions, Selection

if TYPE_CHECKING:
    from sensorserve.training.dataset import Dataset
    from sensorserve.training.train import Outcome

log = logging.getLogger(__name__)


class Split(StrEnum):
    time = "time"
    random = "random"


def _finite(value: float | None) -> float | None:
    if value is not None and not math.isfinite(value):
        raise BadParameter("it must be a finite number")
    return value


def _hyperparameter(text: str, **limits: Any) -> Any:
    return Option(
        help=text, rich_help_panel="Chosen on the validation rows, unless given", **limits
    )


@reads_files
def train(
    options: ReadOptions,
    files: Annotated[list[Path], Argument(help="Text, Excel or Parquet files, oldest first.")],
    target: Annotated[list[str], Option(help="A column to predict. Repeatable.")],
    name: Name,
    models: Models = Path("models"),
    inputs: Annotated[
        list[str] | None,
        Option("--input", help="A column to predict from.", show_default="every usable one"),
    ] = None,
    description: Description = "",
    where: selecting.Where = None,
    exclude_period: selecting.ExcludePeriod = None,
    lab: selecting.Lab = None,
    lab_flags: selecting.LabFlags = "",
    lab_delay: selecting.LabDelay = "0",
    average: selecting.Average = "0",
    split: Annotated[Split, Option(help="Validate on the latest rows, or on any.")] = Split.time,
    seed: Annotated[int, Option(min=0, max=2**32 - 1, help="Seeds the training.")] = 0,
    time_budget: Annotated[
        float, Option(min=1, callback=_finite, help="Seconds for the search and the refit.")
    ] = 60,
    device: DeviceFlag = Device.auto,
    hidden_features: Annotated[
        int | None, _hyperparameter("Units a layer.", min=1, max=4096)
    ] = None,
    hidden_layers: Annotated[int | None, _hyperparameter("Hidden layers.", min=1, max=64)] = None,
    activation: Annotated[Activation | None, _hyperparameter("The activation.")] = None,
    noise: Annotated[
        float | None,
        _hyperparameter("Input noise, in deviations.", min=0, max=10, callback=_finite),
    ] = None,
    weight_decay: Annotated[
        float | None, _hyperparameter("AdamW's weight decay.", min=0, max=50, callback=_finite)
    ] = None,
    steps: Annotated[int | None, _hyperparameter("Steps of 256 rows in a fit.", min=1)] = None,
) -> None:
    """Train a model, and write it with a report to the model folder as its next version."""
    from sensorserve.model.repository import add_version, check_writable
    from sensorserve.tables.fields import sentinels

    check_writable(models, name)
    selection = selecting.parse_selection(where, exclude_period, lab, lab_flags, lab_delay, average)
    data, notes = _read_dataset(files, options, selection, target, inputs or [])

    import torch

    from sensorserve.serving.devices import on_best_device
    from sensorserve.serving.offline import warn_if_not_current
    from sensorserve.training import train as training
    from sensorserve.training.report import render_report, write_report
    from sensorserve.training.search import Plan

    given = {
        "hidden_features": hidden_features,
        "hidden_layers": hidden_layers,
        "activation": activation and activation.value,
        "noise": noise,
        "weight_decay": weight_decay,
        "steps": steps,
    }
    kernels, _ = on_best_device(device.value, lambda kernels: kernels)
    torch.set_num_threads(1)  # A batch is too small to share, so the trials run side by side.
    console = Console(stderr=True)
    with Progress(console=console, transient=True, disable=not console.is_terminal) as progress:
        task = progress.add_task("Training", total=1)
        plan = Plan(
            shuffle=split == Split.random,
            seed=seed,
            seconds=time_budget,
            device=kernels.kind,
            fixed={key: value for key, value in given.items() if value is not None},
            advance=lambda share: progress.advance(task, share),
        )
        outcome = training.train(data, plan, description, sentinels(options.missing))
    path = add_version(models, name, outcome.model)
    _show(outcome)
    print(f"\nWrote {path}")
    warn_if_not_current(path, outcome.model.card)
    try:
        write_report(path.with_suffix(".html"), render_report(name, outcome, notes))
        print(f"Wrote {path.with_suffix('.html')}")
    except OSError as error:
        log.warning("The report could not be written: %s", error.strerror)


def _read_dataset(
    files: list[Path],
    options: ReadOptions,
    selection: Selection,
    targets: list[str],
    inputs: list[str],
) -> "tuple[Dataset, list[str]]":
    from sensorserve.tables.summary import remarks
    from sensorserve.training.dataset import make_dataset

    history, choices, logged = selecting.read_rows(files, options, selection, lambda _: targets)
    data = make_dataset(history, targets, inputs)
    notes = [
        f"{len(data.truth):,} rows. The inputs are {', '.join(c.name for c in data.inputs)}.",
        *history.table.notes,
        *choices,
        *(f"Left out {name!r}: {why}." for name, why in data.dropped.items()),
    ]
    if data.unusable_rows:
        notes.append(f"Left out {data.unusable_rows:,} rows with no target or no reading.")
    notes += remarks(history.table.find(c.name) for c in data.inputs + data.outputs)
    print(printable("\n".join(notes)), flush=True)
    return data, notes + logged


def _show(outcome: "Outcome") -> None:
    from sensorserve.training.verdict import warnings

    accuracy = outcome.accuracy
    print(f"\nChose {outcome.recipe}.\n{accuracy.method}\n")
    methods = {
        "network": accuracy.outputs,
        "linear model": accuracy.baselines["linear"],
        "training mean": accuracy.baselines["mean"],
    }
    rows = []
    for output, margin in zip(accuracy.outputs, outcome.margins.complete, strict=True):
        for method, errors in methods.items():
            each = errors[output]
            interval = f"± {figure(margin)}" if method == "network" else ""
            rows.append([output, method, *map(figure, (each.mae, each.rmse, each.bias)), interval])
    print_table(["Output", "Method", "MAE", "RMSE", "Bias", "90% interval"], rows, left=(0, 1))
    print()
    rows = [
        [name, *(figure(e.mae) for e in each.values())] for name, each in accuracy.without.items()
    ]
    print_table(["MAE without", *accuracy.outputs], rows, left=(0,))
    if found := warnings(outcome):
        print(printable("\n".join(["", *found])))
