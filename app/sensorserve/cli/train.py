"""`sensorserve train`."""

import logging
import math
import re
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from rich.console import Console
from rich.progress import Progress
from typer import Argument, BadParameter, Option

from sensorserve.cli import selecting
from sensorserve.cli.options import Activation, Description, Device, DeviceFlag, Models, Name
from sensorserve.cli.reading import reads_files
from sensorserve.cli.release import Stage, announce
from sensorserve.cli.show import printable
from sensorserve.errors import SensorserveError
from sensorserve.tables.options import ReadOptions, Selection

if TYPE_CHECKING:
    from sensorserve.extension import Extension
    from sensorserve.tables.reshape.concat import History
    from sensorserve.training.data.dataset import Dataset
    from sensorserve.training.live_baseline import LiveModelBaseline

log = logging.getLogger(__name__)

_MAX_LAGS = 4095


class Split(StrEnum):
    time = "time"
    random = "random"


def _finite(value: float | None) -> float | None:
    if value is not None and not math.isfinite(value):
        raise BadParameter("it must be a finite number")
    return value


def _parse_lags(text: str | None) -> int | Literal["auto"] | None:
    if text is None:
        return None
    if text == "auto":
        return "auto"
    if not re.fullmatch("[0-9]{1,9}", text) or int(text) > _MAX_LAGS:
        raise BadParameter(f"give auto, or 0 to {_MAX_LAGS:,} rows", param_hint="--lags")
    return int(text)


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
    stage: Stage = False,
    lags: Annotated[
        str | None,
        Option(
            metavar="auto|N", help="Also predict from this many earlier rows.", show_default="0"
        ),
    ] = None,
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
    from sensorserve.registry.folder import check_writable
    from sensorserve.registry.release_record import read_release
    from sensorserve.tables.columns.parse import sentinels

    check_writable(models, name)
    read_release(models, name)  # A damaged record is refused now, not after the training.
    selection = selecting.parse_selection(where, exclude_period, lab, lab_flags, lab_delay, average)
    history = _parse_lags(lags)
    data, notes, rows = _read_dataset(
        files, options, selection, target, inputs or [], bool(history)
    )
    rival = _rival(models, name, rows, data, selection)
    del rows

    import torch

    from sensorserve.cli.train_summary import show_outcome
    from sensorserve.inference.prepare import checked
    from sensorserve.registry.promotion import publish
    from sensorserve.reports.html import write_page
    from sensorserve.reports.training import render_report, serving_cost
    from sensorserve.training import train as training
    from sensorserve.training.provenance import provenance, with_recipe
    from sensorserve.training.search.trials import Plan

    origin = provenance(files, selection, data, seed)
    given = {
        "hidden_features": hidden_features,
        "hidden_layers": hidden_layers,
        "activation": activation and activation.value,
        "noise": noise,
        "weight_decay": weight_decay,
        "steps": steps,
    }
    kernels = _kernels(device)
    torch.set_num_threads(1)  # A batch is too small to share, so the trials run side by side.
    console = Console(stderr=True)
    with Progress(console=console, transient=True, disable=not console.is_terminal) as progress:
        task = progress.add_task("Training", total=1)
        plan = Plan(
            shuffle=split == Split.random,
            seed=seed,
            seconds=time_budget,
            kernels=kernels,
            lags=history,
            fixed={key: value for key, value in given.items() if value is not None},
            advance=lambda share: progress.advance(task, share),
        )
        outcome = training.train(data, plan, description, sentinels(options.missing))
    model = with_recipe(outcome.model, origin, selection, options.time_zone)
    cost = serving_cost(checked(name, 0, model).report, outcome.weights)
    compared, alarms = rival.judge(outcome) if rival else ([], [])
    path, is_candidate = publish(models, name, model, stage=stage)
    show_outcome(outcome, cost, compared)
    is_live = announce(path, is_candidate=is_candidate)
    notes += alarms + compared
    try:
        write_page(path.with_suffix(".html"), render_report(name, outcome, notes, cost, origin))
        print(f"Wrote {path.with_suffix('.html')}")
    except OSError as error:
        log.warning("The report could not be written: %s", error.strerror)
    if alarms and is_live:
        alarms.append(
            f"It GOES LIVE all the same. To undo that, run `sensorserve rollback {name}`."
        )
    for alarm in alarms:
        log.warning("%s", printable(alarm))


def _rival(
    models: Path, name: str, rows: "History", data: "Dataset", selection: Selection
) -> "LiveModelBaseline | None":
    from sensorserve.registry.folder import scan
    from sensorserve.registry.open import open_live
    from sensorserve.training.live_baseline import LiveModelBaseline
    from sensorserve.training.provenance import other_join

    if name not in scan(models)[0] or (live := open_live(models, name)) is None:
        return None
    if why := other_join(live.card, selection):
        log.warning("Version %s %s, so comparing them may be unfair to it.", live.version, why)
    try:
        return LiveModelBaseline.of(live.version, live.predictor, rows, data)
    except SensorserveError as error:
        log.warning("It cannot be compared with version %s, in service. %s", live.version, error)
        return None


def _kernels(device: Device) -> "Extension":
    """The CPU's fused step takes less time than a GPU takes to launch an unfused one."""
    from sensorserve.inference.backends.device import cpu_kernels, on_best_device

    if device != Device.cuda and ((cpu := cpu_kernels()).path or device == Device.cpu):
        return cpu
    return on_best_device(device.value, lambda kernels: kernels)[0]


def _read_dataset(
    files: list[Path],
    options: ReadOptions,
    selection: Selection,
    targets: list[str],
    inputs: list[str],
    lagged: bool,
) -> "tuple[Dataset, list[str], History]":
    from sensorserve.tables.columns.summary import remarks
    from sensorserve.training.data.dataset import make_dataset

    window = 1 if selection.average and not lagged else 2  # With 1, only a lab's samples are kept.
    history, choices, logged = selecting.read_rows(
        files, options, selection, lambda _: targets, window
    )
    data = make_dataset(history, targets, inputs, lagged=lagged)
    notes = [
        f"{len(data.truth):,} rows. The inputs are {', '.join(c.name for c in data.inputs)}.",
        *history.table.notes,
        *choices,
        *(f"Left out {name!r}: {why}." for name, why in data.dropped.items()),
    ]
    if data.unusable_rows and not selection.lab:
        but = ", except as history" * lagged
        notes.append(f"Left out {data.unusable_rows:,} rows with no target or no reading{but}.")
    notes += remarks(history.table.find(c.name) for c in data.inputs + data.outputs)
    print(printable("\n".join(notes)), flush=True)
    return data, notes + logged, history
