"""Decides which version of a model is live, and whether one can replace or shadow another."""

from collections.abc import Hashable, Mapping

from sensorserve.common.durations import format_duration
from sensorserve.common.units import same_unit
from sensorserve.model.card import MAX_WHOLE, Column, ModelCard
from sensorserve.registry.release_record import Release


def incompatibility(old: ModelCard, new: ModelCard) -> str | None:
    """Says why the new model would break callers of the old one, if it would."""
    for side, before, after, other_values in (
        ("inputs", old.inputs, new.inputs, _takes_less),
        ("outputs", old.outputs, new.outputs, _other_labels),
    ):
        if (was := [c.name for c in before]) != (now := [c.name for c in after]):
            return f"its {side} are {_listed(now)}, not {_listed(was)}"
        for a, b in zip(before, after, strict=True):
            if not same_unit(a.unit, b.unit):
                return f"its {b.name} is in {b.unit}, not {a.unit}"
            if why := _other_kind(a, b) or other_values(a, b):
                return why
    if lost := [tensor.name for tensor in old.output_tensors if tensor not in new.output_tensors]:
        return f"it lacks the output tensor {_listed(lost)}, or gives it in another shape or type"
    if new.window > old.window:
        cause = f"averages over {format_duration(new.average)}, so it " * bool(new.average)
        return f"it {cause}needs {new.window - 1} rows of history, not {old.window - 1}"
    return _other_period(old, new)


def replaces_in_place(old: ModelCard, new: ModelCard) -> bool:
    """Returns whether it may serve under the old one's number, whose label indices clients keep."""
    labels = ((a.labels or [], b.labels or []) for a, b in zip(old.inputs, new.inputs, strict=True))
    return not incompatibility(old, new) and all(now[: len(was)] == was for was, now in labels)


def _other_kind(old: Column, new: Column) -> str | None:
    """Says so if only one of the two is a category."""
    was, now = ("a category" if column.labels else "a number" for column in (old, new))
    return None if was == now else f"its {new.name} is {now}, not {was}"


def _takes_less(old: Column, new: Column) -> str | None:
    """Says which values of an input the new model would not take."""
    if old.labels != new.labels and (lost := [k for k in old.labels or () if new.index_of(k) < 0]):
        return f"its {new.name} lacks the label {_listed([*map(repr, lost)])}"
    if new.type == "integer" and old.type == "number":
        return f"its {new.name} takes only whole numbers"
    if new.type == "integer" and new.holds:
        low, high = old.holds or (-MAX_WHOLE, MAX_WHOLE)
        if low < new.holds[0] or new.holds[1] < high:
            return f"its {new.name} takes only {new.holds[0]:,.0f} to {new.holds[1]:,.0f}"
    return None


def _other_labels(old: Column, new: Column) -> str | None:
    """Says how an output's labels differ. Their order counts, since /v2 gives their indices."""
    if old.labels == new.labels:
        return None
    was, now = (_listed([*map(repr, column.labels or ())]) for column in (old, new))
    return f"its {new.name} has the labels {now}, not {was}"


def _other_period(old: ModelCard, new: ModelCard) -> str | None:
    """Says how two window models' periods differ, if they do."""
    if min(old.window, new.window) > 1 and old.period and new.period not in (None, old.period):
        return f"its history has a row every {new.period:g} s, not {old.period:g} s"
    return None


def _listed(names: list[str]) -> str:
    return ", ".join(names[:20]) + ", …" * (len(names) > 20)


def live_version(
    cards: Mapping[int, ModelCard], release: Release | None, serving: ModelCard | None = None
) -> int | None:
    """Chooses the live version among the usable ones, whose cards come oldest first.

    With a release record, that is the last promoted one. Without, it is the newest that is
    compatible with the one being served, or else with the oldest.
    """
    if release is not None:
        return next((version for version in release.fallbacks if version in cards), None)
    for baseline in serving, None:
        if accepted := cards.keys() - held_back(cards, baseline).keys():
            return max(accepted)
    return None


def held_back(cards: Mapping[int, ModelCard], serving: ModelCard | None = None) -> dict[int, str]:
    """Says why each failed or incompatible version does not go live. Cards come oldest first."""
    # Against every earlier live version: °C may become no unit, but that must not then become °F.
    relied_on = {} if serving is None else {_interface(serving): ("the live version", serving)}
    refused = {}
    for version, card in cards.items():
        if card.failed_checks:
            refused[version] = " ".join(card.failed_checks)
            continue
        for label, earlier in relied_on.values():
            if why := incompatibility(earlier, card):
                refused[version] = f"It differs from {label}: {why}."
                break
        else:
            relied_on.setdefault(_interface(card), (f"version {version}", card))
    return refused


def _interface(card: ModelCard) -> Hashable:
    columns = ((c.unit, c.type, c.holds, *(c.labels or ())) for c in card.inputs + card.outputs)
    return *columns, *(tensor.name for tensor in card.output_tensors), card.window, card.period


def why_no_shadow(live: ModelCard, candidate: ModelCard) -> str | None:
    """Says why the candidate cannot be scored on requests for the live version, if so."""
    inputs, outputs = ({c.name: c for c in side} for side in (live.inputs, live.outputs))
    if lacking := [c.name for c in candidate.inputs if c.name not in inputs]:
        return f"it needs {_listed(lacking)}, which requests do not carry"
    if not any(c.name in outputs for c in candidate.outputs):
        return "the two have no output in common"
    for by_name, columns in ((inputs, candidate.inputs), (outputs, candidate.outputs)):
        for column in columns:
            served = by_name.get(column.name, column)
            if not same_unit(served.unit, column.unit):
                return f"its {column.name} is in {column.unit}, not {served.unit}"
            if why := _other_kind(served, column):
                return why
    return _other_period(live, candidate)
