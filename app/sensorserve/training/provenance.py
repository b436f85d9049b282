"""Records which files a model was trained on, and how their rows were prepared."""

import hashlib
import platform
import shlex
import sys
from collections.abc import Sequence
from dataclasses import replace
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path

import numpy as np
from msgspec import structs

import sensorserve
from sensorserve.common.durations import format_duration
from sensorserve.model.card import Column, ModelCard, Provenance, Source
from sensorserve.tables.options import ReadOptions, Selection, parse_sentinels
from sensorserve.tables.time.timeline import format_times
from sensorserve.training.data.dataset import Dataset


def make_provenance(
    files: Sequence[Path], selection: Selection, data: Dataset, seed: int
) -> Provenance:
    """Returns the files' hashes, the span of time, the filters, the command and the versions."""
    first = last = None
    if data.seconds is not None:
        ends = np.array([data.seconds.min(), data.seconds.max()])
        first, last = format_times(ends, zoned=data.has_time_zone)
    filters = [
        *(shlex.join(["--where", text]) for text in selection.where),
        *(shlex.join(["--exclude-period", text]) for text in selection.exclude_periods),
        *_lab_join_flags(selection),
    ]
    versions = {"sensorserve": sensorserve.__version__, "python": platform.python_version()}
    return Provenance(
        files=[Source(_valid_utf8(path.name), _sha256(path)) for path in (*files, *selection.lab)],
        first=first,
        last=last,
        filters=[_valid_utf8(text) for text in filters],
        command=_valid_utf8(shlex.join(["sensorserve", *sys.argv[1:]])),
        seed=seed,
        date=datetime.now(UTC).isoformat(timespec="seconds"),
        versions=versions | {name: version(name) for name in ("torch", "numpy", "polars")},
    )


def with_sentinels(card: ModelCard, options: ReadOptions) -> ModelCard:
    """Returns the card with the numbers given to --missing, for all columns and for each."""
    options = replace(options, model_columns=tuple(c.name for c in card.inputs + card.outputs))

    def with_own(column: Column) -> Column:
        values = {*column.missing_values, *options.sentinels_of(column.name)}
        return structs.replace(column, missing_values=sorted(values))

    return structs.replace(
        card,
        inputs=[*map(with_own, card.inputs)],
        outputs=[*map(with_own, card.outputs)],
        missing_values=sorted({*card.missing_values, *parse_sentinels(options.missing)}),
    )


def first_training_file(card: ModelCard, files: Sequence[Path]) -> Path | None:
    """Returns the first of the files that the model was trained on, going by their hashes."""
    hashes = {file.sha256 for file in card.provenance.files} - {None} if card.provenance else ()
    return next((path for path in files if hashes and _sha256(path) in hashes), None)


def _lab_join_flags(join: Selection) -> list[str]:
    durations = {"--lab-delay": join.lab_delay, "--average": join.average}
    return [f"{flag} {format_duration(seconds)}" for flag, seconds in durations.items() if seconds]


def _sha256(path: Path) -> str | None:
    if not path.is_file():  # A pipe cannot be read again.
        return None
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _valid_utf8(argument: str) -> str:
    return argument.encode(errors="replace").decode()
