"""`sensorserve predict`: scores a file's rows, with the model folder or with a service."""

import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, BadParameter, Option

from sensorserve.cli.options import ModelName, Models, Version
from sensorserve.cli.reading import duration_flag, read_files, reads_files
from sensorserve.cli.selecting import for_scoring
from sensorserve.common.durations import format_duration
from sensorserve.tables.options import ReadOptions

if TYPE_CHECKING:
    from sensorserve.client.batch import Batch
    from sensorserve.model.card import ModelCard
    from sensorserve.tables.table import Table

_PRINTED_ROWS = 65536  # Independent rows are scored and printed so many at a time.


@reads_files
def predict(
    options: ReadOptions,
    name: ModelName,
    file: Annotated[Path, Argument(help="A text, Excel or Parquet file with the inputs.")],
    models: Models = Path("models"),
    url: Annotated[str | None, Option(help="Ask this service, not the model folder.")] = None,
    version: Version = None,
    asset: Annotated[str | None, Option(help="With --url: whose lab values apply.")] = None,
    check_sensors: Annotated[
        bool, Option("--check-sensors", help="Flag frozen, spiking and inconsistent sensors.")
    ] = False,
    average: Annotated[
        str | None,
        Option(metavar="TIME", help="0 if the rows are means already.", show_default="the model's"),
    ] = None,
) -> None:
    """Print CSV with each row's timestamps, predictions, intervals and quality."""
    if asset is not None and url is None:
        raise BadParameter("only a service has lab values, so give --url", param_hint="--asset")
    seconds = duration_flag(average, "--average")

    from sensorserve.cli.fleets import refuse_other_assets
    from sensorserve.client import Client
    from sensorserve.reports.csv import lab_times, result_csv, timestamps

    with ExitStack() as stack:
        if url is None:
            from sensorserve import local
            from sensorserve.registry.open import open_model

            model = open_model(models, name, version)
            card, rows_back = model.card, model.card.rows_back(checked=check_sensors)
        else:
            client = stack.enter_context(Client(url, os.environ.get("SENSORSERVE_API_KEY")))
            remote = client.run((service := client.conversations).find(name, version))
            card, rows_back = remote.card, remote.rows_back(checked=check_sensors)
        if are_means := _rows_are_means(card, seconds, check_sensors):
            rows_back = 0
        options = for_scoring(options, card, in_series=bool(rows_back))
        (table,) = read_files([file], options)
        if asset is not None:
            refuse_other_assets(table, card, options, asset)
        times, corrects_each = timestamps(table, card), url is not None and asset is None
        later = lab_times(table, card)
        batches = _batches(table, card, rows_back, options, corrects_each)
        if are_means:
            batches = _batches_of_means(table, card, corrects_each)
        for rows, batch in batches:
            if url is None:
                result = local.score(model, batch, card.margins is not None, check_sensors)
            else:
                scoring = service.score(remote, batch, asset, remote.has_intervals, check_sensors)
                service.warnings.log_note((result := client.run(scoring)).note)
            before, after = ([column[rows] for column in part] for part in (times, later))
            sys.stdout.buffer.write(result_csv(card, before, result, after, header=not rows.start))
        sys.stdout.buffer.flush()


def _rows_are_means(card: "ModelCard", average: float | None, check_sensors: bool) -> bool:
    """Returns whether --average says that the rows are averaged already, or refuses its value."""
    if average is None or average == card.average:
        return False
    if average:
        why = f"the model takes means over {format_duration(card.average)}, so give that or 0"
        raise BadParameter(
            why if card.average else "the model takes no means", param_hint="--average"
        )
    if check_sensors:
        raise BadParameter("the checks need raw readings, not means", param_hint="--check-sensors")
    return True


def _batches_of_means(
    table: "Table", card: "ModelCard", corrects_each: bool
) -> "Iterator[tuple[slice, Batch]]":
    """Yields the rows in parts, each repeated to fill a window whose mean is then that row."""
    from sensorserve.client.batch import Batch
    from sensorserve.evaluation.readings import input_readings
    from sensorserve.inference.windows import Fleet

    readings, assets = input_readings(table, card), table.assets if corrects_each else None
    step = max(1, _PRINTED_ROWS // card.window)
    for first in range(0, table.rows, step):
        rows = slice(first, first + step)
        windows = Fleet.of_windows(readings[rows, None].repeat(card.window, axis=1))
        names = None if assets is None else [name or None for name in assets[rows]]
        yield rows, Batch(card, windows, card.window - 1, assets=names)


def _batches(
    table: "Table", card: "ModelCard", rows_back: int, options: ReadOptions, corrects_each: bool
) -> "Iterator[tuple[slice, Batch]]":
    """Yields the table's rows in parts. With `corrects_each`, a batch names its rows' assets."""
    import numpy as np

    from sensorserve.cli.fleets import refuse_several_assets
    from sensorserve.client.batch import Batch, gather_runs
    from sensorserve.evaluation.readings import input_readings, refuse_slower_rows
    from sensorserve.tables.reshape.concat import combine
    from sensorserve.tables.table import rows_by_label

    readings, assets = input_readings(table, card), table.assets if corrects_each else None
    if not rows_back:
        for first in range(0, table.rows, _PRINTED_ROWS):
            rows = slice(first, first + _PRINTED_ROWS)
            batch = Batch(card, [(None, readings[rows])], 0)
            if assets is not None:
                groups = rows_by_label([assets[rows]])
                batch.runs = [(None, readings[rows][members]) for members in groups.values()]
                batch.order = np.concatenate([*groups.values()]).argsort()
                batch.assets = [name or None for (name,) in groups]
            yield rows, batch
        return
    history = combine([table])  # The rows are scored in time order, and printed in the file's.
    refuse_several_assets(history, card, options)
    refuse_slower_rows(history, card)
    history, strides = history.with_strides(card.period, card.averaged_rows)
    runs, order, firsts = gather_runs(readings, history.order, strides)
    names = None if assets is None else assets.gather(firsts).to_list()
    yield slice(0, table.rows), Batch(card, runs, rows_back, order, assets=names)
