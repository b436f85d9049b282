"""For `--check`: listens to the plant for a moment, and says what each tag gave."""

import asyncio
import time
from collections.abc import Mapping

from sensorserve.common.durations import format_duration
from sensorserve.model.card import Column, ModelCard
from sensorserve.stream.assembler import Row
from sensorserve.stream.link import Link
from sensorserve.stream.plant import Plant, addresses
from sensorserve.stream.tags.reading import Reading, is_missing
from sensorserve.stream.tags.values import Tags

_LISTEN_SECONDS, _POLL_SECONDS = 3, 0.05


async def listen_to_every_tag(link: Link) -> None:
    """Listens until each tag but the lab's has given a current reading, or for a few seconds."""
    tags, listening = link.tags, asyncio.create_task(link.listen())
    awaited, end = (
        {*tags.addresses} - tags.labs.addresses.keys(),
        time.monotonic() + _LISTEN_SECONDS,
    )
    try:
        while time.monotonic() < end:
            if (await asyncio.wait([listening], timeout=_POLL_SECONDS))[0]:
                listening.result()
            if awaited <= tags.last_given.keys() and not any(_is_undated(tags, a) for a in awaited):
                break
    finally:
        listening.cancel()
        await asyncio.gather(listening, return_exceptions=True)


def describe_tags(
    plant: Plant, tags: Tags, card: ModelCard, rows: Mapping[str, Row], fresh_since: float
) -> str:
    """Returns a line for each tag and each idle unit, and a count of usable inputs."""
    columns = {
        address: column
        for asset in plant.assets.values()
        for column in card.inputs
        for address in [asset.inputs[column.name]]
    }
    lines, usable = [], 0
    for address, place in addresses(plant, "inputs", "tags", "alive", "measured"):
        reading, column, verdict = tags.last_given.get(address), columns.get(address), None
        if tags.liveness.is_off(address):
            verdict = "it counts as off"
        elif reading and column and _is_undated(tags, address):
            verdict = "it counts as missing until it is sent again"
        elif reading and column:
            verdict = _verdict(tags.value(address, fresh_since, column), column, card)
        usable += bool(reading and column and not verdict and " inputs." in place)
        lines.append(f"{place} ({address}): {_given(reading)}{f'; {verdict}' if verdict else ''}")
    for name, row in rows.items():
        if not row.running:
            state = "is not yet known to run" if row.running is None else "is stopped"
            lines.append(
                f"[assets.{name}] running_when: the unit {state}, so it gets no prediction"
            )
    count = sum(len(asset.inputs) for asset in plant.assets.values())
    return "\n".join([*lines, "", f"{usable:,} of {count:,} inputs gave a usable reading."])


def _is_undated(tags: Tags, address: str) -> bool:
    reading = tags.last_given[address]
    return reading.is_replayed and reading.time is None and not tags.holds(address)


def _given(reading: Reading | None) -> str:
    if reading is None:
        return f"nothing within {_LISTEN_SECONDS} s"
    if reading.text is None and is_missing(reading.value):
        return "a bad or unreadable value"
    shown = f"{reading.value:g}" if reading.text is None else reading.text[:80]
    if reading.time is None:
        return f"{shown}, retained with no time" if reading.is_replayed else shown
    age = round(time.time() - reading.time)
    return f"{shown}, stamped {format_duration(abs(age))} {'ahead' if age < 0 else 'ago'}"


def _verdict(value: float | str, column: Column, card: ModelCard) -> str | None:
    """Says why the model would not take it as it is."""
    if is_missing(value):
        return "it counts as missing"
    if isinstance(value, str):
        return None if column.index_of(value) >= 0 else "the model does not know this label"
    if value in card.sentinels_of(column):
        return "for the model it means no value"
    if column.min is not None and column.max is not None and not column.min <= value <= column.max:
        return f"training had {column.min:g} to {column.max:g}"
    return None
