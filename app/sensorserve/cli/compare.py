"""`sensorserve compare` tests which of two versions is better."""

import json
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from sensorserve.cli.evaluate import as_document, print_scores
from sensorserve.cli.options import AsJson, ModelName, Models
from sensorserve.cli.reading import reads_files
from sensorserve.cli.selecting import (
    OtherAverage,
    OtherLabDelay,
    parse_overrides,
    read_rows_to_score,
    selects_rows,
)
from sensorserve.cli.show import format_number, printable
from sensorserve.errors import SensorserveError
from sensorserve.tables.options import ReadOptions, Selection

if TYPE_CHECKING:
    from sensorserve.evaluation.compare import Comparison
    from sensorserve.model.card import ModelCard
    from sensorserve.tables.reshape.concat import History

log = logging.getLogger(__name__)


@reads_files
@selects_rows
def compare(
    options: ReadOptions,
    selection: Selection,
    name: ModelName,
    first: Annotated[int, Argument(metavar="V1", min=1, help="A version.")],
    second: Annotated[int, Argument(metavar="V2", min=1, help="Another.")],
    files: Annotated[list[Path], Argument(help="Files with the inputs and true outputs.")],
    models: Models = Path("models"),
    lab_delay: OtherLabDelay = None,
    average: OtherAverage = None,
    fail_if_worse: Annotated[
        bool, Option("--fail-if-worse", help="Exit with 1 if V2 is worse, or may be.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Set two versions side by side on the same rows, and test whether one is better."""
    overrides = parse_overrides(lab_delay, average)

    from sensorserve.evaluation.compare import compare_on
    from sensorserve.evaluation.gate import reasons_to_fail
    from sensorserve.registry.open import open_model

    opened = [open_model(models, name, version) for version in (first, second)]
    history = read_rows_to_score(files, options, selection, overrides, *opened)
    seen = [_seen_in_training(history, model.card, selection.lab or files) for model in opened]
    for model, rows in zip(opened, seen, strict=True):
        if rows:
            log.warning("Version %s was trained on %s, which flatters it.", model.version, rows)
    one, other = (model.predictor for model in opened)
    results, versions = compare_on(history, one, other, overrides), (str(first), str(second))
    if left_out := sorted({*one.outputs, *other.outputs} - results.keys()):
        log.info("Not compared, for lack of true values or of a match: %s", ", ".join(left_out))
    failures = reasons_to_fail(results, history, one.card, other.card) if fail_if_worse else []
    if fail_if_worse and seen[1]:
        failures.append(
            f"It was trained on {seen[1]}, so it may look better than it is. Compare them on "
            f"other rows{_exclusion(history, other.card)}."
        )
    if as_json:
        outputs = {k: as_document(c) | {"better": _better(c, versions)} for k, c in results.items()}
        document = {"model": name, "versions": versions, "outputs": outputs}
        gate = {"failures": failures} if fail_if_worse else {}
        print(json.dumps(document | gate, indent=2, allow_nan=False))
    else:
        _show(results, versions)
    if failures:
        raise SensorserveError(
            f"Version {second} does not pass against version {first}. {' '.join(failures)}"
        )


def _seen_in_training(history: "History", card: "ModelCard", files: Sequence[Path]) -> str | None:
    """Names the rows that the version was trained on: by their times, or else by their file.

    The times come first, since a new export of the same weeks is another file.
    """
    from sensorserve.evaluation.gate import is_in_training_span
    from sensorserve.training.provenance import first_training_file

    if (overlaps := is_in_training_span(history, card)) is False:
        return None
    file = first_training_file(card, files)
    return str(file) if file else "the same period" if overlaps else None


def _exclusion(history: "History", card: "ModelCard") -> str:
    """Advises the flag that leaves out the training period, if the rows have times."""
    if history.seconds is None or not (card.provenance and card.provenance.last):
        return ""
    return f", as with --exclude-period '{card.provenance.first}..{card.provenance.last}'"


def _show(results: "dict[str, Comparison]", versions: tuple[str, str]) -> None:
    rows = [
        (output, version, score)
        for output, result in results.items()
        for version, score in zip(versions, (result.first, result.second), strict=True)
    ]
    print_scores("Version", rows, left=(0,))
    print(printable("".join(f"\n{k}: {_verdict(c, versions)}" for k, c in results.items())))


def _better(result: "Comparison", versions: tuple[str, str]) -> str | None:
    return versions[result.mae_difference.mean < 0] if result.mae_difference.is_clear else None


def _verdict(result: "Comparison", versions: tuple[str, str]) -> str:
    test, better = result.mae_difference, _better(result, versions)
    if test.p_value is None:
        text = "there are too few rows to tell."
    else:
        mean, lower, upper = map(format_number, (test.mean, test.lower, test.upper))
        loss = "share of wrong rows" if result.first.mae is None else "MAE"
        text = (
            f"{f'version {better} is better' if better else 'neither is clearly better'}. Version "
            f"{versions[1]}'s {loss} minus version {versions[0]}'s is {mean} (95%: {lower} to "
            f"{upper}; p = {max(test.p_value, 1e-15):.2g})."
        )
    for version, rows in zip(versions, result.unanswered, strict=True):
        if rows:
            text += f" Left out {rows:,} rows that only version {version} could not answer."
    if result.not_running:
        text += f" Left out {result.not_running:,} rows in which the unit was not running."
    return text
