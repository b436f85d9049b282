"""Brings an older model file's metadata to the current format. Its tensors need no change."""

import re
import shlex
from itertools import pairwise

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from sensorserve.common.durations import parse_duration
from sensorserve.model.card import Column, ModelCard, averaged_window, running_conditions

FORMAT_VERSION = 3
VERSION_KEY, CARD_KEY = "sensorserve.format_version", "sensorserve.card"
# A file has one of these: a graph, or the activation that goes with a SensorRegressor's weights.
GRAPH_KEY, ACTIVATION_KEY = "sensorserve.graph", "sensorserve.activation"
# `train` averaged no whole numbers with these names: parts of a time, counters and labels.
_NOT_AVERAGED = re.compile(
    r"(?i)year|month|day|hour|minute|second|doy|julian[ _]?day|asset"
    r"|#|id|index|idx|no\.?|nr\.?|n|record|row|sample|seq|unnamed: 0|__index.*"
)


class _OldFields(Struct):
    """The fields of formats 1 and 2 that the current card lacks, or reads in another way."""

    activation: str = ""
    verified: bool | None = None


def upgrade(metadata: dict[str, str]) -> dict[str, str]:
    """Returns the metadata as the current format has it, or raises ValueError."""
    if (version := metadata.get(VERSION_KEY)) is None:
        raise ValueError("it has no sensorserve format version; use `sensorserve import`")
    if version == str(FORMAT_VERSION):
        return metadata
    if version not in ("1", "2"):
        raise ValueError(
            f"its format version is {version[:20]!r}, and this release reads 1 to "
            f"{FORMAT_VERSION}; upgrade sensorserve"
        )
    fields = msgspec.json.decode(metadata.get(CARD_KEY, "{}"), type=dict[str, object])
    old = msgspec.convert(fields, _OldFields)
    # In a card that does not say, only `train` can have measured the accuracy.
    verified = fields.get("accuracy") is not None if old.verified is None else old.verified
    card = _with_recipe(msgspec.convert(fields | {"verified": verified}, ModelCard))
    network = {ACTIVATION_KEY: old.activation} if version == "1" else {}
    return metadata | network | {CARD_KEY: msgspec.json.encode(card).decode()}


def _with_recipe(card: ModelCard) -> ModelCard:
    """Fills in the recipe from the flags of the `train` command that made the model."""
    if card.provenance is None:
        return card
    flags = [(flag, value) for flag, value in map(shlex.split, card.provenance.filters)]
    words = [part for word in shlex.split(card.provenance.command) for part in word.split("=", 1)]
    card = replace(
        card,
        average=parse_duration(dict(flags).get("--average", "0")),
        lab_delay=parse_duration(dict(flags).get("--lab-delay", "0")),
        time_zone=dict(pairwise(words)).get("--time-zone"),
        running_when=running_conditions((v for k, v in flags if k == "--where"), card.inputs),
    )
    return _over_its_window(card) if card.average else card


def _over_its_window(card: ModelCard) -> ModelCard:
    """Makes a model that was sent means take the readings, and average them itself."""
    window, sensors = averaged_window(card.average, card.period), card.sensors
    if sensors:  # They were learned from means, and one reading is up to this much noisier.
        steps, residuals = (
            [limit and limit * window**0.5 for limit in limits]
            for limits in (sensors.steps, sensors.residuals)
        )
        sensors = replace(sensors, steps=steps, residuals=residuals)
    inputs = [replace(column, instant=_was_not_averaged(column)) for column in card.inputs]
    return replace(card, inputs=inputs, window=window, sensors=sensors)


def _was_not_averaged(column: Column) -> bool:
    is_whole = all(end is not None and end % 1 == 0 for end in (column.min, column.max))
    return is_whole and bool(_NOT_AVERAGED.fullmatch(column.name))
