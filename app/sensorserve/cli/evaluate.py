"""`sensorserve evaluate` measures a model on files with true values."""

import json
import re
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, BadParameter, Option

from sensorserve.cli.options import AsJson, ModelName, Models, Version
from sensorserve.cli.reading import reads_files
from sensorserve.cli.selecting import (
    OtherAverage,
    parse_overrides,
    read_rows_to_score,
    selects_rows,
)
from sensorserve.cli.show import format_number, format_share, print_table, printable
from sensorserve.tables.options import ReadOptions, Selection

if TYPE_CHECKING:
    from sensorserve.evaluation.evaluate import Evaluation
    from sensorserve.evaluation.metrics import Score

_SCORE_HEADERS = "Rows", "MAE", "RMSE", "Bias", "R²", "In 90% interval", "Right"
_NO_SHARE = "share_right", None


@reads_files
@selects_rows
def evaluate(
    options: ReadOptions,
    selection: Selection,
    name: ModelName,
    files: Annotated[list[Path], Argument(help="Files with the inputs and true outputs.")],
    models: Models = Path("models"),
    version: Version = None,
    lab_every: Annotated[
        int | None,
        Option(min=1, metavar="ROWS", help="Correct it with every so many rows' true values."),
    ] = None,
    lab_delay: Annotated[
        str | None,
        Option(
            metavar="ROWS|TIME",
            help="With --lab-every, how many rows after its sample each one is known. "
            "With a unit, as 20m, how long a result's time lags the readings.",
            show_default="0 rows, and the model's time",
        ),
    ] = None,
    average: OtherAverage = None,
    as_json: AsJson = False,
) -> None:
    """Measure a model's errors, and its intervals' coverage, on files with the true values."""
    rows_late = 0
    if lab_delay and re.fullmatch(r"\s*\+?[0-9]{1,18}\s*", lab_delay):
        rows_late = int(lab_delay)
        lab_delay = "0" if lab_every is None else None
    if rows_late and lab_every is None:
        why = f"as a count of rows it needs --lab-every; or give its unit, as in {rows_late}m"
        raise BadParameter(why, param_hint="--lab-delay")
    overrides = parse_overrides(lab_delay, average)

    from sensorserve.evaluation.evaluate import evaluate_model, evaluate_with_lab, labelled_rows
    from sensorserve.registry.open import open_to_measure

    model = open_to_measure(models, name, version)
    history = read_rows_to_score(files, options, selection, overrides, model)
    rows = labelled_rows(history, model.card, overrides)
    if lab_every is None:
        result = evaluate_model(model.predictor, rows)
    else:
        result = evaluate_with_lab(model.predictor, rows, lab_every, rows_late)
    if as_json:
        document = {"model": name, "version": model.version, **as_document(result)}
        print(json.dumps(document, indent=2, allow_nan=False))
        return
    counts = ", ".join(f"{count:,} {quality}" for quality, count in result.quality.items())
    counts += f" ({result.not_running:,} of them not running)" * bool(result.not_running)
    print(f"{name} version {model.version} on {result.rows:,} rows: {counts}\n")
    _show(result)


def as_document(result: Any) -> dict[str, Any]:
    """Returns a result for JSON, in which only a discrete output's score has `share_right`."""
    return asdict(result, dict_factory=lambda items: dict(i for i in items if i != _NO_SHARE))


def print_scores(heading: str, rows: "list[tuple[str, str, Score]]", left: Sequence[int]) -> None:
    """Prints a table of scores. Each row has its output, and its entry under `heading`."""
    width = 2 + len(_SCORE_HEADERS) - all(score.share_right is None for *_, score in rows)
    cells = [[output, entry, *_score_cells(score)][:width] for output, entry, score in rows]
    print_table(["Output", heading, *_SCORE_HEADERS][:width], cells, left)


def _score_cells(score: "Score") -> list[str]:
    figures = map(format_number, (score.mae, score.rmse, score.bias, score.r2))
    return [f"{score.rows:,}", *figures, *map(format_share, (score.coverage, score.share_right))]


def _show(evaluation: "Evaluation") -> None:
    from sensorserve.evaluation.evaluate import LabEvaluation

    rows, notes = [], []
    for output, score in evaluation.outputs.items():
        if not isinstance(evaluation, LabEvaluation) or output not in evaluation.lab:
            rows.append((output, "model", score))
            continue
        lab = evaluation.lab[output]
        rows.append((output, "corrected", score))
        rows.append((output, "uncorrected", lab.uncorrected))
        rows.append((output, "last lab value", lab.last_lab_value))
        row = lab.first_alarm_row
        alarm = "no alarm" if row is None else f"the first alarm at row {row + 1:,}"
        note = f"{output}: {lab.lab_values:,} lab values, {lab.not_applied:,} not applied; {alarm}."
        if lab.doubtful:
            note += f" {lab.doubtful:,} had readings that were missing, out of range or faulty."
        if lab.drift_rows:
            note += f" {lab.drift_rows:,} rows were flagged drift."
        notes.append(note)
    print_scores("Method", rows, left=(0, 1))
    if notes:
        print(printable("\n".join(["", *notes])))
