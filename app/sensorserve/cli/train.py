"""Defines `sensorserve train`, which reads the files and hands them to `training.publish`."""

import math
import re
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from rich.console import Console
from rich.progress import Progress
from typer import Argument, BadParameter, Option

from sensorserve.cli.options import Activation, Description, Device, DeviceFlag, Models, Name
from sensorserve.cli.reading import reads_files
from sensorserve.cli.release import Stage
from sensorserve.cli.selecting import parse_lab_flags, read_rows, selects_rows
from sensorserve.cli.show import printable
from sensorserve.common.units import column_key
from sensorserve.tables.options import ReadOptions, Selection

if TYPE_CHECKING:
    from sensorserve.extension import Extension
    from sensorserve.tables.reshape.concat import History
    from sensorserve.training.data.dataset import Dataset

_MAX_LAGS = 4095
_Split = Literal["time", "random"]


def _finite(value: float | None) -> float | None:
    if value is not None and not math.isfinite(value):
        raise BadParameter("it must be a finite number")
    return value


def _parse_lags(text: str | None) -> int | Literal["auto"] | None:
    if text is None or text == "auto":
        return "auto" if text else None
    if not re.fullmatch("[0-9]{1,9}", text) or int(text) > _MAX_LAGS:
        raise BadParameter(f"give auto, or 0 to {_MAX_LAGS:,} rows", param_hint="--lags")
    return int(text)


def _hyperparameter(text: str, **limits: Any) -> Any:
    return Option(help=text, rich_help_panel="Hyperparameters, searched unless given", **limits)


@reads_files
@selects_rows
def train(
    options: ReadOptions,
    selection: Selection,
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
    keep_stopped: Annotated[
        bool,
        Option(
            "--keep-stopped",
            help="Train on rows that look like a stopped plant, or a frozen logger or sensor.",
            rich_help_panel="Choosing the rows",
        ),
    ] = False,
    lags: Annotated[
        str | None,
        Option(
            metavar="auto|N", help="Also predict from this many earlier rows.", show_default="0"
        ),
    ] = None,
    split: Annotated[_Split, Option(help="Validate on the latest or random rows.")] = "time",
    seed: Annotated[int, Option(min=0, max=2**32 - 1, help="Seeds the training.")] = 0,
    time_budget: Annotated[
        float, Option(min=1, callback=_finite, help="Seconds for the search and the refit.")
    ] = 60,
    device: DeviceFlag = "auto",
    hidden_features: Annotated[int | None, _hyperparameter("Layer width.", min=1, max=4096)] = None,
    hidden_layers: Annotated[int | None, _hyperparameter("Hidden layers.", min=1, max=64)] = None,
    activation: Annotated[Activation | None, _hyperparameter("The activation.")] = None,
    noise: Annotated[
        float | None,
        _hyperparameter("Input noise, in standard deviations.", min=0, max=10, callback=_finite),
    ] = None,
    weight_decay: Annotated[
        float | None, _hyperparameter("AdamW's weight decay.", min=0, max=50, callback=_finite)
    ] = None,
    steps: Annotated[int | None, _hyperparameter("Steps of 256 rows in a fit.", min=1)] = None,
) -> None:
    """Train a model, and write it with a report to the model folder as its next version."""
    wanted_lags = _parse_lags(lags)
    history, data, notes, reader_notes = _read(
        files,
        options,
        selection,
        target,
        inputs or [],
        lagged=bool(wanted_lags),
        keep_stopped=keep_stopped,
    )

    import torch

    from sensorserve.cli.train_summary import report_version
    from sensorserve.registry.folder import check_writable
    from sensorserve.registry.release_record import read_release
    from sensorserve.training.live_baseline import load_live_baseline
    from sensorserve.training.options import TrainingOptions
    from sensorserve.training.publish import TrainingJob

    check_writable(models, name)
    read_release(models, name)  # A damaged release record is refused now, not after the training.
    print(printable("\n".join(notes)), flush=True)
    baseline = load_live_baseline(models, name, history)
    data = baseline.in_live_order(data) if baseline and not inputs else data
    del history  # The whole table is no longer needed.
    options = _with_lab_sentinels(options, selection, [column.name for column in data.outputs])
    job = TrainingJob(models, name, files, options, selection, description, stage)
    hyperparameters = {
        "hidden_features": hidden_features,
        "hidden_layers": hidden_layers,
        "activation": activation,
        "noise": noise,
        "weight_decay": weight_decay,
        "steps": steps,
    }
    kernels = _choose_kernels(device)
    torch.set_num_threads(1)  # A batch is too small to share, so the trials run side by side.
    console = Console(stderr=True)
    with Progress(console=console, transient=True, disable=not console.is_terminal) as progress:
        task = progress.add_task("Training", total=1)
        training = TrainingOptions(
            kernels=kernels,
            shuffle=split == "random",
            seed=seed,
            seconds=time_budget,
            lags=wanted_lags,
            fixed={key: value for key, value in hyperparameters.items() if value is not None},
            on_progress=lambda share: progress.advance(task, share),
        )
        version = job.run(data, training, baseline)
    report_version(name, version, notes + reader_notes)


def _choose_kernels(device: Device) -> "Extension":
    """Prefers the CPU, whose fused step takes less time than a GPU needs to launch its kernels."""
    from sensorserve.inference.backends.device import cpu_kernels, on_best_device

    if device != "cuda" and ((cpu := cpu_kernels()).path or device == "cpu"):
        return cpu
    return on_best_device(device, lambda kernels: kernels)[0]


def _with_lab_sentinels(
    options: ReadOptions, selection: Selection, targets: list[str]
) -> ReadOptions:
    """Returns the options with each --missing of --lab-flags, which holds for the targets alone."""
    lab = parse_lab_flags(selection.lab_flags)
    keys = set(map(column_key, targets))
    own = [(name, value) for name, value in lab.missing_by_column() if column_key(name) in keys]
    own += [(target, value) for target in targets for value in lab.missing]
    return replace(options, model_sentinels=(*options.model_sentinels, *own))


def _read(
    files: list[Path],
    options: ReadOptions,
    selection: Selection,
    targets: list[str],
    inputs: list[str],
    *,
    lagged: bool,
    keep_stopped: bool,
) -> "tuple[History, Dataset, list[str], list[str]]":
    """Reads and screens the files. Returns the rows, the dataset, its notes and the readers'."""
    from sensorserve.tables.columns.summary import missing_value_notes
    from sensorserve.training.data.dataset import choose_fields, make_dataset
    from sensorserve.training.data.screening import screen, without_held_targets

    if selection.average and lagged:
        raise BadParameter("a model cannot take both averages and --lags", param_hint="--average")
    options = replace(options, model_outputs=tuple(targets), has_lags=lagged)
    history, selection_notes, reader_notes = read_rows(files, options, selection, lambda _: targets)
    x_fields, y_fields, _ = choose_fields(history.only_kept().table, targets, inputs)
    used = [field.name for field in x_fields], [field.name for field in y_fields]
    screen(
        history, *used, _with_lab_sentinels(options, selection, used[1]), keep_stopped=keep_stopped
    )
    if not selection.keep_held:  # Only now, since a held target is a sign of a stop.
        history, held_notes = without_held_targets(history, targets, keep_stuck=keep_stopped)
        selection_notes += held_notes
    data = make_dataset(history, targets, inputs, lagged=lagged, selection=selection)
    notes = [
        f"{len(data.truth):,} rows. The inputs are {', '.join(c.name for c in data.inputs)}.",
        *history.table.notes,
        *selection_notes,
        *(f"Left out {name!r}: {why}." for name, why in data.dropped.items()),
    ]
    if (unused := len(data.readings) - len(data.truth)) and not selection.lab:
        exception = ", except as history" * lagged
        notes.append(f"Left out {unused:,} rows with no target or no reading{exception}.")
    notes += missing_value_notes(history.table.find(c.name) for c in data.inputs + data.outputs)
    return history, data, notes, reader_notes
