"""Finds the safeguards of the live version that a new one lacks, going by their cards."""

import shlex

from msgspec.structs import replace

from sensorserve.model.card import Column, ModelCard
from sensorserve.registry.compatibility import incompatibility


def lost_safeguards(live: ModelCard, new: ModelCard) -> list[str]:
    """Returns a sentence on each thing that only the live version checks or gives."""
    losses = lost_sentinels(live, new)
    if live.period and not new.period:
        losses.append(
            "It has no period, so it cannot notice a gap or rows at another rate, as the live "
            "version does. It needs rows with timestamps."
        )
    if (live.sensors and not new.sensors) or _checks_over_time(live) > _checks_over_time(new):
        losses.append(
            "It lacks sensor checks that the live version has. They are learnt from 200 or more "
            "consecutive rows."
        )
    if live.running_when and not new.running_when:
        flags = shlex.join(word for text in live.running_when for word in ("--where", text))
        losses.append(
            "It has no running condition, so it would answer for a stopped unit. The live version "
            f"was trained with {flags}."
        )
    if live.margins and not new.margins:
        losses.append("It has no intervals, which the live version gives. Give --calibrate.")
    return losses


def lost_sentinels(live: ModelCard, new: ModelCard) -> list[str]:
    """Returns a sentence on each value that means "no reading" only to the live version."""
    successors = {column.name: column for column in new.inputs + new.outputs}
    flags = {}
    for column in live.inputs + live.outputs:
        if (successor := successors.get(column.name)) is None or successor.labels:
            continue
        for value in live.sentinels_of(column):
            if value not in new.sentinels_of(successor):
                number = repr(float(value)).removesuffix(".0")
                prefix = "" if value in live.missing_values else f"{column.name}="
                flags[prefix + number] = number
    return [
        f"It takes {number} for a real value, where the live version takes it for a missing one. "
        f"Give --missing {shlex.quote(flag)}."
        for flag, number in flags.items()
    ]


def with_sentinels_of(live: ModelCard, new: ModelCard) -> ModelCard:
    """Returns the new card with the live version's sentinels, if it has the same callers."""
    if incompatibility(live, new):
        return new
    own = {column.name: column.missing_values for column in live.inputs + live.outputs}

    def inherit(columns: list[Column]) -> list[Column]:
        return [
            replace(c, missing_values=sorted({*c.missing_values, *own.get(c.name, ())}))
            for c in columns
        ]

    inputs, outputs = inherit(new.inputs), inherit(new.outputs)
    return replace(new, inputs=inputs, outputs=outputs, missing_values=live.missing_values)


def _checks_over_time(card: ModelCard) -> bool:
    """Returns whether some input is checked for being frozen or for spikes."""
    return card.sensors is not None and any([*card.sensors.repeats, *card.sensors.steps])
