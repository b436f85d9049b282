"""Puts the changes to an asset's correction into words, for the report."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime, tzinfo

from sensorserve.common.durations import format_duration
from sensorserve.feedback.journal import Change, ControlsChanged, Restored
from sensorserve.feedback.observation import NO_CONTROLS, Controls, Observation, Value, Withdrawal


@dataclass(frozen=True)
class CorrectionChange:
    """Something that an operator did to the correction."""

    time: datetime
    kind: str  # The control's name, or withdrawn, or restored.
    text: str


def format_time(time: datetime, zone: tzinfo) -> str:
    """Formats a time in the zone. In the hour that its clocks show twice, it adds the offset."""
    local = time.astimezone(zone)
    is_repeated = local.replace(fold=1 - local.fold).utcoffset() != local.utcoffset()
    return (local if is_repeated else local.replace(tzinfo=None)).isoformat(" ", "seconds")


def changes_in(
    start: datetime,
    end: datetime,
    changes: Sequence[Change],
    withdrawn: Sequence[Observation],
    zone: tzinfo,
) -> list[CorrectionChange]:
    """Returns the changes that were made in the period, or to its lab values, oldest first."""
    found = list[CorrectionChange]()

    def add(time: datetime, kind: str, text: str, sampled: datetime | None = None) -> None:
        if start <= time < end or (sampled and start <= sampled < end):
            found.append(CorrectionChange(time, kind, text))

    def withdraw(value: str, sampled: datetime, withdrawal: Withdrawal) -> None:
        why = f": {withdrawal.reason}" if withdrawal.reason else "."
        add(withdrawal.time, "withdrawn", f"{value} was withdrawn{why}", sampled)

    for change in changes:
        if isinstance(change, Restored):
            value = _lab_value(change.id, change.sampled, change.measured, zone)
            withdraw(value, change.sampled, change.withdrawal)
            add(change.time, "restored", f"{value} was restored.", change.sampled)
        else:
            for kind, text in _differences(change.old, change.new, zone):
                add(change.time, kind, text)
    for sample in withdrawn:
        assert sample.withdrawn is not None
        value = _lab_value(sample.id, sample.time, sample.measured, zone)
        withdraw(value, sample.time, sample.withdrawn)
    return sorted(found, key=lambda change: change.time)


def controls_at(
    time: datetime, changes: Sequence[Change], current: Controls, zone: tzinfo
) -> list[str]:
    """Returns a sentence on each control that had been set by this time."""
    later = (c.old for c in changes if isinstance(c, ControlsChanged) and c.time >= time)
    return [text for _, text in _differences(NO_CONTROLS, next(later, current), zone)]


def _lab_value(key: str, time: datetime, measured: Mapping[str, Value], zone: tzinfo) -> str:
    values = ", ".join(f"{output} {value}" for output, value in sorted(measured.items()))
    return f"The lab value {key!r} of {format_time(time, zone)} ({values})"


def _differences(old: Controls, new: Controls, zone: tzinfo) -> Iterator[tuple[str, str]]:
    """Yields the name of each control that differs, and a sentence on it."""
    for output in sorted(old.limits.keys() | new.limits.keys()):
        if (limit := new.limits.get(output)) != old.limits.get(output):
            size = "its default" if limit is None else f"{limit:g}"
            yield "limits", f"The limit on {output}'s correction was set to {size}."
    if new.frozen != old.frozen:
        state = f"frozen at {format_time(new.frozen, zone)}" if new.frozen else "unfrozen"
        yield "frozen", f"The correction was {state}."
    if new.reset != old.reset:
        yield "reset", _reset(old, new, zone)
    for step in new.confirmed_steps:
        if step not in old.confirmed_steps:
            level = f"{step.output} to {step.measured:g} from {format_time(step.start, zone)}"
            yield "confirm_step", f"The step of {level} was confirmed: {step.offset:+g}."
    if old.confirmed_steps and not new.confirmed_steps:
        yield "confirm_step", "The confirmations of steps were cleared."
    for name in ("stale_after", "lab_delay"):
        if (seconds := getattr(new, name)) != getattr(old, name):
            value = "its estimate" if seconds is None else format_duration(seconds)
            yield name, f"{name} was set to {value}."
    if new.check_sensors != old.check_sensors:
        state = "on" if new.check_sensors else "off"
        yield "check_sensors", f"The sensor checks on samples were turned {state}."


def _reset(old: Controls, new: Controls, zone: tzinfo) -> str:
    if new.reset is None:
        return "The reset was undone, so samples of any time count."
    is_undone = (*new.earlier_resets, new.reset) == old.earlier_resets
    done = "The last reset was undone" if is_undone else "The correction was reset"
    return f"{done}, so samples from {format_time(new.reset, zone)} on count."
