"""`sensorserve predict`."""

import os
import sys
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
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
    check_sensors: Annotated[
        bool, Option("--check-sensors", help="Flag frozen, spiking and inconsistent sensors.")
    ] = False,
) -> None:
    """Print CSV with each row's timestamps, predictions, intervals and quality."""
    if asset is not None and url is None:
        raise BadParameter("offsets are the service's, so it needs --url", param_hint="--asset")

    from sensorserve.common.arrays import Float64Array
    from sensorserve.inference.result import InferenceResult
    from sensorserve.reports.csv import result_csv, timestamps
    from sensorserve.tables.reshape.concat import combine, readings_for

    with ExitStack() as stack:
        if url is None:
            from sensorserve.inference import pipeline
            from sensorserve.inference.request import InferenceRequest
            from sensorserve.registry.open import open_model

            model = open_model(models, name, version)
            card, window = model.card, model.card.rows_back(checked=check_sensors) + 1
            request = partial(InferenceRequest, intervals=card.margins is not None)

            def in_process(rows: Float64Array) -> InferenceResult:
                checked = request(rows, history=rows[:0], check_sensors=check_sensors)
                return pipeline.predict(model, checked)

            score: Callable[[Float64Array], InferenceResult] = in_process

        else:
            from sensorserve.client.synchronous import Client, scorer

            client = stack.enter_context(Client(url, os.environ.get("SENSORSERVE_API_KEY")))
            card, window, score = scorer(client, name, version, asset, check_sensors)
        (table,) = read_files([file], options.also_missing(card.missing_values))
        times = timestamps(table, card)
        if window == 1:
            readings = readings_for(table, card.inputs)
            parts = (slice(i, i + _ROWS_AT_ONCE) for i in range(0, table.rows, _ROWS_AT_ONCE))
            results = ((rows, score(readings[rows])) for rows in parts)
        else:  # The rows are scored in time order, and printed in the file's.
            history, runs = combine([table]).in_runs(card.period)
            readings = readings_for(history.table, card.inputs)
            scored = [score(readings[run]) for run in runs]
            whole = InferenceResult.joined(scored, len(card.inputs)).rows(history.order.argsort())
            results = (each for each in [(slice(0, table.rows), whole)])
        for rows, result in results:
            kept = [column[rows] for column in times]
            sys.stdout.buffer.write(result_csv(card, kept, result, header=not rows.start))
        sys.stdout.buffer.flush()
