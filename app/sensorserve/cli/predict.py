"""`sensorserve predict`."""

import sys
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated

from typer import Argument, BadParameter, Option

from sensorserve.cli.options import ModelName, Models, Version
from sensorserve.cli.reading import read_files, reads_files
from sensorserve.tables.options import ReadOptions

_ROWS_AT_ONCE = 65536


@reads_files
def predict(
    options: ReadOptions,
    name: ModelName,
    file: Annotated[Path, Argument(help="A text, Excel or Parquet file with the inputs.")],
    models: Models = Path("models"),
    url: Annotated[str | None, Option(help="Ask this service, not the model folder.")] = None,
    version: Version = None,
    asset: Annotated[str | None, Option(help="With --url: whose offsets apply.")] = None,
) -> None:
    """Print CSV with each row's timestamps, predictions, intervals and quality."""
    if asset is not None and url is None:
        raise BadParameter("offsets are the service's, so it needs --url", param_hint="--asset")

    from sensorserve.codecs.spreadsheet import answers_csv, timestamps
    from sensorserve.model.result import Scorer
    from sensorserve.tables.combine import readings_for

    with ExitStack() as stack:
        scorer: Scorer
        if url is None:
            from sensorserve.serving.offline import open_model

            scorer = open_model(models, name, version)[1]
        else:
            from sensorserve.cli.remote import connect

            scorer = stack.enter_context(connect(url, name, version, asset))
        (table,) = read_files([file], options.also_missing(scorer.card.missing_values))
        readings, times = readings_for(table, scorer.card.inputs), timestamps(table, scorer.card)
        for first in range(0, table.rows, _ROWS_AT_ONCE):
            rows = slice(first, first + _ROWS_AT_ONCE)
            scored = scorer.with_intervals(readings[rows])
            kept = [column[rows] for column in times]
            sys.stdout.buffer.write(answers_csv(scorer.card, kept, *scored, header=not first))
        sys.stdout.buffer.flush()
