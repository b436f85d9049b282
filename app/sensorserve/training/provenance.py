"""Records what a model was made from, and how."""

import hashlib
import platform
import shlex
import sys
from collections.abc import Sequence
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path

import numpy as np
from msgspec.structs import replace

import sensorserve
from sensorserve.common.durations import write_duration
from sensorserve.model.card import ModelCard, Provenance, Source, running_conditions
from sensorserve.model.format.file import Model
from sensorserve.tables.options import Selection
from sensorserve.tables.time.timeline import write_times
from sensorserve.training.data.dataset import Dataset


def provenance(files: Sequence[Path], selection: Selection, data: Dataset, seed: int) -> Provenance:
    first = last = None
    if data.seconds is not None:
        ends = np.array([data.seconds.min(), data.seconds.max()])
        first, last = write_times(ends, zoned=data.zoned)
    filters = [
        *(("--where", text) for text in selection.where),
        *(("--exclude-period", text) for text in selection.exclude_periods),
        *_join_flags(selection),
    ]
    packages = {name: version(name) for name in ("torch", "numpy", "polars")}
    return Provenance(
        files=[Source(_text(path.name), _sha256(path)) for path in (*files, *selection.lab)],
        first=first,
        last=last,
        filters=[_text(shlex.join(each)) for each in filters],
        command=_text(shlex.join(["sensorserve", *sys.argv[1:]])),
        seed=seed,
        date=datetime.now(UTC).isoformat(timespec="seconds"),
        versions={"sensorserve": sensorserve.__version__, "python": platform.python_version()}
        | packages,
    )


def with_recipe(
    model: Model, origin: Provenance, selection: Selection, time_zone: str | None
) -> Model:
    """Returns the model with its provenance and the rest of its recipe in its card."""
    card = replace(
        model.card,
        provenance=origin,
        average=selection.average,
        lab_delay=selection.lab_delay,
        time_zone=time_zone,
        running_when=running_conditions(selection.where, model.card.inputs),
    )
    return Model(model.network, card)


def was_trained_on(card: ModelCard, files: Sequence[Path]) -> Path | None:
    """Returns the first of the files whose very bytes the card records."""
    known = {each.sha256 for each in card.provenance.files} - {None} if card.provenance else ()
    return next((path for path in files if known and _sha256(path) in known), None)


def other_join(card: ModelCard, selection: Selection) -> str | None:
    """Says how its training rows were delayed and averaged, if these rows are not the same."""
    same = (card.lab_delay, card.average) == (selection.lab_delay, selection.average)
    if same or card.provenance is None:
        return None
    own = " ".join(map(" ".join, _join_flags(card)))
    return f"was trained with {own or 'no --lab-delay or --average'}, unlike these rows"


def _join_flags(join: Selection | ModelCard) -> list[tuple[str, str]]:
    lengths = {"--lab-delay": join.lab_delay, "--average": join.average}
    return [(flag, write_duration(seconds)) for flag, seconds in lengths.items() if seconds]


def _sha256(path: Path) -> str | None:
    if not path.is_file():
        return None
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _text(argument: str) -> str:
    return argument.encode(errors="replace").decode()
