"""`sensorserve compare` tests which of two versions is better."""

import json
import logging
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument

from sensorserve.cli import selecting
from sensorserve.cli.evaluate import SCORE_HEADERS, score_cells
from sensorserve.cli.options import AsJson, ModelName, Models
from sensorserve.cli.reading import reads_files
from sensorserve.cli.show import format_number, print_table, printable
from sensorserve.tables.options import ReadOptions

if TYPE_CHECKING:
    from sensorserve.evaluation.compare import Comparison

log = logging.getLogger(__name__)


@reads_files
def compare(
    options: ReadOptions,
    name: ModelName,
    first: Annotated[int, Argument(metavar="V1", min=1, help="A version.")],
    second: Annotated[int, Argument(metavar="V2", min=1, help="Another.")],
    files: Annotated[list[Path], Argument(help="Files with the inputs and true outputs.")],
    models: Models = Path("models"),
    where: selecting.Where = None,
    exclude_period: selecting.ExcludePeriod = None,
    lab: selecting.Lab = None,
    lab_flags: selecting.LabFlags = "",
    lab_delay: selecting.LabDelay = "0",
    average: selecting.Average = "0",
    as_json: AsJson = False,
) -> None:
    """Set two versions side by side on the same rows, and test whether one is better."""
    selection = selecting.parse_selection(where, exclude_period, lab, lab_flags, lab_delay, average)

    from sensorserve.evaluation.compare import compare_on
    from sensorserve.registry.open import open_model
    from sensorserve.training.provenance import describe_join_mismatch, first_training_file

    one, other = (open_model(models, name, version).predictor for version in (first, second))
    # A version that lacks a missing-value code gets it as a reading, unless it would be averaged.
    combine = set.union if selection.average else set.intersection
    sentinels = sorted(combine(set(one.card.missing_values), other.card.missing_values))
    history, notes, _ = selecting.read_rows(
        files,
        options.with_sentinels(sentinels),
        selection,
        lambda lab: [name for name in one.outputs if lab.get(name)] or one.outputs,
        max(one.card.window, other.card.window),
    )
    for note in notes:
        log.info("%s", note)
    for version, predictor in (first, one), (second, other):
        if seen := first_training_file(predictor.card, lab or files):
            log.warning("Version %d was trained on %s, which flatters it.", version, seen)
        if why := describe_join_mismatch(predictor.card, selection):
            log.warning("Version %d %s, which may be unfair to it.", version, why)
    results, versions = compare_on(history, one, other), (str(first), str(second))
    if left_out := sorted({*one.outputs, *other.outputs} - results.keys()):
        log.info("Not compared, for lack of true values or of a match: %s", ", ".join(left_out))
    if as_json:
        outputs = {k: asdict(c) | {"better": _better(c, versions)} for k, c in results.items()}
        document = {"model": name, "versions": versions, "outputs": outputs}
        print(json.dumps(document, indent=2, allow_nan=False))
        return
    rows = [
        [output, version, *score_cells(score)]
        for output, result in results.items()
        for version, score in zip(versions, (result.first, result.second), strict=True)
    ]
    print_table(["Output", "Version", *SCORE_HEADERS], rows, left=(0,))
    print(printable("".join(f"\n{k}: {_verdict(c, versions)}" for k, c in results.items())))


def _better(result: "Comparison", versions: tuple[str, str]) -> str | None:
    return versions[result.mae_difference.mean < 0] if result.mae_difference.is_clear else None


def _verdict(result: "Comparison", versions: tuple[str, str]) -> str:
    test, better = result.mae_difference, _better(result, versions)
    if test.p_value is None:
        text = "there are too few rows to tell."
    else:
        mean, lower, upper = map(format_number, (test.mean, test.lower, test.upper))
        text = (
            f"{f'version {better} is better' if better else 'neither is clearly better'}. Version "
            f"{versions[1]}'s MAE minus version {versions[0]}'s is {mean} (95%: {lower} to "
            f"{upper}; p = {max(test.p_value, 1e-15):.2g})."
        )
    for version, rows in zip(versions, result.unanswered, strict=True):
        if rows:
            text += f" Left out {rows:,} rows that only version {version} could not answer."
    return text
