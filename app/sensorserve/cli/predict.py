"""`sensorserve predict`: scores a file's rows, with the model folder or with a service."""

import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, BadParameter, Option

from sensorserve.cli.options import ModelName, Models, Version
from sensorserve.cli.reading import for_models, read_files, reads_files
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
) -> None:
    """Print CSV with each row's timestamps, predictions, intervals and quality."""
    if asset is not None and url is None:
        raise BadParameter("only a service has lab values, so give --url", param_hint="--asset")

    from sensorserve.cli.fleets import refuse_other_assets
    from sensorserve.client import Client
    from sensorserve.reports.csv import result_csv, timestamps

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
        options = for_models(options.with_sentinels_of(card), card)
        (table,) = read_files([file], options)
        if asset is not None:
            refuse_other_assets(table, card, options, asset)
        times, corrects_each = timestamps(table, card), url is not None and asset is None
        for rows, batch in _batches(table, card, rows_back, options, corrects_each):
            if url is None:
                result = local.score(model, batch, card.margins is not None, check_sensors)
            else:
                scoring = service.score(remote, batch, asset, remote.has_intervals, check_sensors)
                service.warnings.log_note((result := client.run(scoring)).note)
            row_times = [column[rows] for column in times]
            sys.stdout.buffer.write(result_csv(card, row_times, result, header=not rows.start))
        sys.stdout.buffer.flush()


def _batches(
    table: "Table", card: "ModelCard", rows_back: int, options: ReadOptions, corrects_each: bool
) -> "Iterator[tuple[slice, Batch]]":
    """Yields the table's rows in parts. With `corrects_each`, a batch names its rows' assets."""
    import numpy as np

    from sensorserve.cli.fleets import refuse_several_assets
    from sensorserve.client.batch import Batch, cut_into_runs
    from sensorserve.evaluation.readings import input_readings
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
    history, slices = history.in_runs(card.period)
    runs, order = cut_into_runs(readings, history.order, slices)
    names = None if assets is None else [assets[int(history.order[run.start])] for run in slices]
    yield slice(0, table.rows), Batch(card, runs, rows_back, order, assets=names)
