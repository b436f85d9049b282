"""`sensorserve train`."""

from pathlib import Path
from typing import Annotated

from rich.console import Console
from rich.progress import Progress
from typer import Argument, BadParameter, Option


def train(
    files: Annotated[list[Path], Argument(help="CSV files with a header line, in time order.")],
    target: Annotated[list[str], Option(help="A column to predict. Repeat it for several.")],
    name: Annotated[str, Option(help="The model's name.")],
    models: Annotated[Path, Option(envvar="SENSORSERVE_MODELS", help="The model folder.")] = Path(
        "models"
    ),
    inputs: Annotated[
        list[str] | None,
        Option("--input", help="A column to predict from.", show_default="all the others"),
    ] = None,
    unit: Annotated[
        list[str] | None, Option(metavar="COLUMN=UNIT", help="A column's unit, for /models.")
    ] = None,
    description: Annotated[str, Option(help="A note for /models, such as the data's credit.")] = "",
    seed: Annotated[int, Option(min=0, max=2**32 - 1, help="Seeds the training.")] = 0,
) -> None:
    """Train a model, and write it to the model folder as its next version."""
    units = {}
    for pair in unit or []:
        column, _, text = pair.rpartition("=")
        if not column:
            raise BadParameter(f"{pair!r} is not COLUMN=UNIT", param_hint="--unit")
        units[column] = text
    named = [*(inputs or []), *target]
    if repeated := [column for column in named if named.count(column) > 1]:
        raise BadParameter(f"{repeated[0]!r} is named twice", param_hint="--target and --input")

    import torch

    from sensorserve import extension
    from sensorserve.model.repository import add_version, check_name
    from sensorserve.tables.read import read_tables
    from sensorserve.training import train as training

    check_name(name)
    torch.set_num_threads(1)  # A batch is too small to gain from a second.
    table = read_tables(files, named if inputs else None)
    extension.load("cpu")  # Any build logs before the progress bar starts.
    console = Console(stderr=True)
    with Progress(console=console, transient=True, disable=not console.is_terminal) as progress:
        task = progress.add_task("Training", total=training.TOTAL_STEPS)
        model = training.train(
            table,
            target,
            units=units,
            description=description,
            seed=seed,
            on_step=lambda: progress.advance(task),
        )
    print(f"Wrote {add_version(models, name, model)}")
    if accuracy := model.card.accuracy:
        print(f"Errors on the last {accuracy.rows:,} rows, before the refit to all rows:")
        for output, errors in accuracy.outputs.items():
            print(
                f"  {output}: MAE {errors.mae:.4g}, RMSE {errors.rmse:.4g}, bias {errors.bias:+.4g}"
            )
