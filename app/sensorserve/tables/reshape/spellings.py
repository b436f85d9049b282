"""Gives one name to a tag that is written in several cases or Unicode forms."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from itertools import combinations

import numpy as np
import polars as pl

from sensorserve.common.units import same_unit
from sensorserve.tables.options import ReadOptions
from sensorserve.tables.table import TagSeries, fold_name


def unify_spellings(series: Sequence[TagSeries], options: ReadOptions) -> list[TagSeries]:
    """Renames each tag to its commonest spelling in the first file that has it.

    Spellings stay apart if a file has them as two series, as a lab's has Co and CO.
    """
    groups: dict[str, list[int]] = defaultdict(list)
    for i, tag in enumerate(series):
        groups[fold_name(tag.field.name)].append(i)
    unified, ignored = list(series), set(map(fold_name, options.ignore))
    for key, members in groups.items():
        tags = [series[i] for i in members]
        if len({tag.field.name for tag in tags}) == 1 or _has_two_series(tags):
            continue
        counts = Counter[str]()
        for tag in tags:
            if tag.timeline.source == tags[0].timeline.source:
                counts[tag.field.name] += len(tag.field.values)
        name = counts.most_common(1)[0][0]
        role = "ignored" if key in ignored else next((t.field.role for t in tags), None)
        discrete = next((tag.field.discrete for tag in tags if tag.field.discrete), None)
        for i, tag in zip(members, tags, strict=True):
            field = replace(tag.field, name=name, role=role, discrete=discrete)
            unified[i] = replace(tag, field=field)
    return unified


def _has_two_series(tags: list[TagSeries]) -> bool:
    places: dict[tuple[str, str], list[TagSeries]] = defaultdict(list)
    for tag in tags:
        places[tag.timeline.source, tag.asset].append(tag)
    return any(_are_two(*pair) for place in places.values() for pair in combinations(place, 2))


def _are_two(one: TagSeries, other: TagSeries) -> bool:
    """Returns whether they have values at the same times, take turns, or are at two levels."""
    kinds = {one.field.kind, other.field.kind}
    if not same_unit(one.field.unit, other.field.unit) or len(kinds - {"empty"}) > 1:
        return True
    first, second = (
        pl.DataFrame({"time": tag.timeline.first_guess, "value": tag.field.values})
        .with_columns(pl.col("time").fill_nan(None), which=i)
        .drop_nulls("time")
        for i, tag in enumerate((one, other))
    )
    shared = first.unique("time", keep="last").join(second.unique("time", keep="last"), "time")
    if 2 * len(shared) > max(len(first), len(second)):
        return True
    if "empty" in kinds:
        return False
    if (shared["value"] != shared["value_right"]).any():
        return True
    merged = pl.concat([first, second], how="vertical_relaxed").drop_nulls().sort("time", "which")
    switches = np.diff(merged["which"].to_numpy()) != 0
    if len(switches) >= 20 and switches.mean() > 0.9:
        return True
    if kinds != {"number"} or switches.sum() < 3 or min(len(first), len(second)) < 2:
        return False
    within = merged.select(pl.col("value").diff().abs().over("which")).drop_nulls().to_series()
    between = abs(np.diff(merged["value"].to_numpy()))[switches]
    return bool(len(within) and np.median(between) > 3 * within.to_numpy().mean())
