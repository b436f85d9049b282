"""`sensorserve evaluate`."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Argument

from sensorserve.cli.options import AsJson, ModelName, Models, Version
from sensorserve.cli.reading import read_files, reads_files
from sensorserve.cli.show import figure, print_table
from sensorserve.tables.options import ReadOptions


@reads_files
def evaluate(
    options: ReadOptions,
    name: ModelName,
    files: Annotated[list[Path], Argument(help="Files with the inputs and true outputs.")],
    models: Models = Path("models"),
    version: Version = None,
    as_json: AsJson = False,
) -> None:
    """Measure a model's errors, and its intervals' coverage, on files with the true values."""
    from sensorserve.serving.offline import open_model
    from sensorserve.tables.combine import combine
    from sensorserve.training.evaluate import evaluate_model, labelled_rows

    version, predictor = open_model(models, name, version)
    options = options.also_missing(predictor.card.missing_values)
    table = combine(read_files(files, options), options.date_order).table
    found = evaluate_model(predictor, *labelled_rows(table, predictor.card))
    if as_json:
        result = {"model": name, "version": str(version), **asdict(found)}
        print(json.dumps(result, indent=2, allow_nan=False))
        return
    counts = ", ".join(f"{count:,} {quality}" for quality, count in found.quality.items())
    print(f"{name} version {version} on {found.rows:,} rows: {counts}\n")
    rows = [
        [
            output,
            f"{s.rows:,}",
            *map(figure, (s.mae, s.rmse, s.bias, s.r2)),
            "" if s.coverage is None else f"{s.coverage:.1%}",
        ]
        for output, s in found.outputs.items()
    ]
    print_table(["Output", "Rows", "MAE", "RMSE", "Bias", "R²", "In 90% interval"], rows, left=(0,))
