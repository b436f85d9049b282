"""Turns the body of a request that sets an asset's controls into a change of them."""

import codecs
from collections.abc import Callable
from datetime import UTC, datetime
from typing import Annotated, Any

import msgspec
from msgspec import UNSET, Meta, UnsetType
from msgspec.structs import replace

from sensorserve.codecs.observations import sample_time
from sensorserve.codecs.validation_errors import struct_error, unknown_key
from sensorserve.errors import InvalidError
from sensorserve.feedback.controls import Controls
from sensorserve.feedback.observation import DEFAULT_ASSET, MAX_NAME
from sensorserve.model.card import ModelCard
from sensorserve.tables.durations import parse_duration

_Name = Annotated[str, Meta(max_length=MAX_NAME, pattern=r"^[^\x00-\x1f\x7f]*\Z")]
_Duration = Annotated[str, Meta(max_length=40, description="Such as 4h or 3d")] | None


class ControlRequest(msgspec.Struct, forbid_unknown_fields=True):
    """A field that is left out stays as it is, and null clears it."""

    asset: _Name | None = None
    limits: dict[str, Annotated[float, Meta(ge=0, le=1e30)] | None] | UnsetType | None = UNSET
    frozen: bool | UnsetType | None = UNSET
    reset: Annotated[bool | str | None, Meta(description="true, or a time")] | UnsetType = UNSET
    stale_after: _Duration | UnsetType = UNSET
    lab_delay: _Duration | UnsetType = UNSET
    check_sensors: bool | UnsetType | None = UNSET


def parse_controls(body: bytes, card: ModelCard) -> tuple[str, Callable[[Controls, int], Controls]]:
    """Returns the asset, and a function from its controls and the revision to the new controls."""
    try:
        request = msgspec.json.decode(body.removeprefix(codecs.BOM_UTF8), type=ControlRequest)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise struct_error(error) from None
    now, changes, outputs = datetime.now(UTC), dict[str, Any](), [c.name for c in card.outputs]
    for name in (request.limits or {}).keys() - outputs:
        raise unknown_key(("limits",), name, outputs, "output")
    if request.check_sensors is not UNSET:
        changes["check_sensors"] = request.check_sensors is not False
    if isinstance(request.reset, str):
        changes["reset"] = sample_time(request.reset, "reset")
    elif request.reset is not UNSET:
        changes["reset"] = now if request.reset else None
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
        return replace(old, **changes)

    return request.asset or DEFAULT_ASSET, change
