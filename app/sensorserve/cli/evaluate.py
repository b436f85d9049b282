"""`sensorserve evaluate`."""

import json
import logging
import re
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, BadParameter, Option

from sensorserve.cli import selecting
from sensorserve.cli.options import AsJson, ModelName, Models, Version
from sensorserve.cli.reading import reads_files
from sensorserve.cli.show import figure, print_table, printable
from sensorserve.tables.options import ReadOptions

if TYPE_CHECKING:
    from sensorserve.evaluation.evaluate import Evaluation

log = logging.getLogger(__name__)


@reads_files
def evaluate(
    options: ReadOptions,
    name: ModelName,
    files: Annotated[list[Path], Argument(help="Files with the inputs and true outputs.")],
    models: Models = Path("models"),
    version: Version = None,
    lab_every: Annotated[
        int | None,
        Option(min=1, metavar="ROWS", help="Correct it with every so many rows' true values."),
    ] = None,
    lab_delay: Annotated[
        str,
        Option(
            metavar="ROWS|TIME",
            help="With --lab-every, how many rows after its sample each one is known. "
            "With --lab, how long a result's time lags the readings, as 20m.",
        ),
    ] = "0",
    where: selecting.Where = None,
    exclude_period: selecting.ExcludePeriod = None,
    lab: selecting.Lab = None,
    lab_flags: selecting.LabFlags = "",
    average: selecting.Average = "0",
    as_json: AsJson = False,
) -> None:
    """Measure a model's errors, and its intervals' coverage, on files with the true values."""
    rows_late = 0
    if re.fullmatch(r"\s*\+?[0-9]{1,18}\s*", lab_delay):
        rows_late, lab_delay = int(lab_delay), "0"
    if rows_late and lab_every is None:
        why = f"give its unit, as in {rows_late}m" if lab else "it needs --lab-every"
        raise BadParameter(why, param_hint="--lab-delay")
    selection = selecting.parse_selection(where, exclude_period, lab, lab_flags, lab_delay, average)

    from sensorserve.evaluation.evaluate import evaluate_model, evaluate_with_lab, labelled_rows
    from sensorserve.registry.open import open_model
    from sensorserve.training.provenance import other_join

    model = open_model(models, name, version)
    predictor = model.predictor
    options = options.also_missing(predictor.card.missing_values)
    history, notes, _ = selecting.read_rows(
        files,
        options,
        selection,
        lambda lab: [name for name in predictor.outputs if lab.get(name)] or predictor.outputs,
        predictor.card.window,
    )
    if unlike := other_join(predictor.card, selection):
        log.warning("Version %s %s, which may be unfair to it.", model.version, unlike)
    for note in notes:
        log.info("%s", note)
    rows = labelled_rows(history, predictor.card)
    if lab_every is None:
        found = evaluate_model(predictor, rows)
    else:
        found = evaluate_with_lab(predictor, rows, lab_every, rows_late)
    if as_json:
        result = {"model": name, "version": model.version, **asdict(found)}
        print(json.dumps(result, indent=2, allow_nan=False))
        return
    counts = ", ".join(f"{count:,} {quality}" for quality, count in found.quality.items())
    print(f"{name} version {model.version} on {found.rows:,} rows: {counts}\n")
    _show(found)


def _show(found: "Evaluation") -> None:
    from sensorserve.evaluation.evaluate import LabEvaluation

    rows, notes = [], []
    for output, ours in found.outputs.items():
        methods = {"model": ours}
        if isinstance(found, LabEvaluation):
            lab = found.lab[output]
            methods = {
                "corrected": ours,
                "uncorrected": lab.uncorrected,
                "last lab value": lab.last_lab_value,
            }
            row = lab.first_alarm_row
            alarm = "no alarm" if row is None else f"the first alarm at row {row + 1:,}"
            notes.append(
                f"{output}: {lab.lab_values:,} lab values, {lab.not_applied:,} not applied; "
                f"{alarm}."
            )
            if lab.doubtful:
                notes[-1] += (
                    f" {lab.doubtful:,} had readings that were missing, out of range or faulty."
                )
        for method, s in methods.items():
            covered = "" if s.coverage is None else f"{s.coverage:.1%}"
            rows.append(
                [
                    output,
                    method,
                    f"{s.rows:,}",
                    *map(figure, (s.mae, s.rmse, s.bias, s.r2)),
                    covered,
                ]
            )
    headers = ["Output", "Method", "Rows", "MAE", "RMSE", "Bias", "R²", "In 90% interval"]
    print_table(headers, rows, left=(0, 1))
    if notes:
        print(printable("\n".join(["", *notes])))
