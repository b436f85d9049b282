"""Decodes a change to the controls on an asset's correction."""

from collections.abc import Callable, Sequence
from datetime import UTC, datetime
from typing import Annotated, Any

import msgspec
from msgspec import UNSET, Meta, UnsetType
from msgspec.structs import replace

from sensorserve.codecs.lab import parse_field_time
from sensorserve.codecs.validation_errors import decode_struct, unknown_key
from sensorserve.common.durations import parse_duration
from sensorserve.errors import InvalidError
from sensorserve.feedback.observation import MAX_NAME, ConflictError, Controls, Step
from sensorserve.inference.request import DEFAULT_ASSET
from sensorserve.model.card import ModelCard

_REMEMBERED = 100  # Of an asset's resets, and of its confirmed steps.

_Name = Annotated[str, Meta(max_length=MAX_NAME, pattern=r"^[^\x00-\x1f\x7f]*\Z")]
_Duration = Annotated[str, Meta(max_length=40, description="Such as 4h or 3d")] | None
_Outputs = Annotated[bool | str | None, Meta(description="true, or one output's name")]


class ControlRequest(msgspec.Struct, forbid_unknown_fields=True):
    """A change to an asset's controls. A field that is left out stays, and null clears it."""

    asset: _Name | None = None
    limits: dict[str, Annotated[float, Meta(ge=0, le=1e30)] | None] | UnsetType | None = UNSET
    frozen: bool | UnsetType | None = UNSET
    reset: Annotated[bool | str | None, Meta(description="true, or a time")] | UnsetType = UNSET
    undo_reset: bool = False
    confirm_step: _Outputs | UnsetType = UNSET
    stale_after: _Duration | UnsetType = UNSET
    lab_delay: _Duration | UnsetType = UNSET
    check_sensors: bool | UnsetType | None = UNSET


def parse_controls(
    body: bytes, card: ModelCard, zone: str | None, waiting_steps: Callable[[str], Sequence[Step]]
) -> tuple[str, Callable[[Controls, int], Controls]]:
    """Returns the asset, and a function from its controls and the revision to the new controls."""
    request = decode_struct(body, ControlRequest)
    asset = request.asset or DEFAULT_ASSET
    now, changes, outputs = datetime.now(UTC), dict[str, Any](), [c.name for c in card.outputs]
    for name in (request.limits or {}).keys() - outputs:
        raise unknown_key(("limits",), name, outputs, "output")
    for column in card.outputs:
        if column.is_discrete and (request.limits or {}).get(column.name) is not None:
            message = f"{column.name} is a category or a whole number, which is never corrected"
            raise InvalidError(("limits", column.name), "not_corrected", message)
    if request.check_sensors is not UNSET:
        changes["check_sensors"] = request.check_sensors is not False
    reset = (
        parse_field_time(request.reset, "reset", zone) if isinstance(request.reset, str) else now
    )
    if request.undo_reset and request.reset is not UNSET:
        raise InvalidError(("undo_reset",), "misplaced", "Send either reset or undo_reset")
    if isinstance(request.confirm_step, str) and request.confirm_step not in outputs:
        raise unknown_key(("confirm_step",), request.confirm_step, outputs, "output")
    steps = [step for step in waiting_steps(asset) if request.confirm_step in (True, step.output)]
    if request.confirm_step and not steps:
        raise ConflictError(f"No such step is waiting for the asset {asset!r}.")
    for field in ("stale_after", "lab_delay"):
        if (text := getattr(request, field)) is not UNSET:
            try:
                changes[field] = None if text is None else parse_duration(text)
            except ValueError as error:
                raise InvalidError((field,), "duration", f"{field}: {error}") from None
    if changes.get("stale_after") == 0:
        raise InvalidError(("stale_after",), "duration", "stale_after must be more than 0")

    def change(old: Controls, revision: int) -> Controls:
        if request.frozen is True and old.frozen is None:
            old = replace(old, frozen=now, frozen_revision=revision)
        elif request.frozen in (False, None):
            old = replace(old, frozen=None, frozen_revision=None)
        if request.limits is not UNSET:
            merged = {} if request.limits is None else old.limits | request.limits
            old = replace(old, limits={k: v for k, v in merged.items() if v is not None})
        if request.confirm_step is not UNSET:
            confirmed = (*old.confirmed_steps, *steps)[-_REMEMBERED:] if steps else ()
            old = replace(old, confirmed_steps=confirmed)
        resets = (*old.earlier_resets, old.reset) if old.reset else ()
        if request.undo_reset:
            if not resets:
                raise ConflictError(f"The asset {asset!r} has no reset to undo.")
            resets = resets[:-1]
        elif request.reset is not UNSET:
            resets = (*(time for time in resets if time != reset), reset) if request.reset else ()
        last, earlier = resets[-1] if resets else None, resets[-_REMEMBERED:-1]
        return replace(old, reset=last, earlier_resets=earlier, **changes)

    return asset, change
