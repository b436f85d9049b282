"""Reads a zone's name, and places a local time in that zone."""

import re
from contextlib import suppress
from datetime import datetime, timedelta, timezone, tzinfo
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

ZONE_HEADER = "Sensorserve-Time-Zone"  # In it, a listing names the zone of times that have none.
ZONE_REMEDIES = (
    "Give its offset, as in 2026-01-05T06:00+01:00 or 2026-01-05T05:00Z. Or name the zone, such "
    "as Europe/Berlin: in the service's SENSORSERVE_TIME_ZONE, or in train's --time-zone. If it is "
    "UTC, use SENSORSERVE_TIME_ZONE"
)
_UTC_NAMES = re.compile(r"Etc/(?:UTC|UCT|GMT[+-]?0?|Universal|Zulu|Greenwich)")


def is_utc(zone: str) -> bool:
    """Returns whether this is one of the names of UTC."""
    return fixed_offset(zone) == 0 or bool(_UTC_NAMES.fullmatch(zone))


def fixed_offset(zone: str) -> float | None:
    """Returns the seconds east of UTC for UTC or +01:00, and None for any other zone."""
    match = re.fullmatch(r"(?i)(?:utc|gmt|z|(?=[+-]))(?:([+-])([01]?\d)(?::?([0-5]\d))?)?", zone)
    if match is None:
        return None
    return (-1 if match[1] == "-" else 1) * (int(match[2] or 0) * 3600 + int(match[3] or 0) * 60)


def find_zone(name: str) -> tzinfo:
    """Returns the zone of a region, UTC or a fixed offset. It raises ValueError for other names.

    That includes abbreviations: EST has no summer time, though most who write it mean one.
    """
    if (east := fixed_offset(name)) is not None:
        return timezone(timedelta(seconds=east))
    if "/" in name:
        with suppress(ZoneInfoNotFoundError, ValueError, OSError):
            return ZoneInfo(name)
    raise ValueError(
        f"{name!r} is no known zone. Give a region such as Europe/Berlin, UTC, "
        "or an offset such as +01:00"
    )


def in_zone(time: datetime, zone: str | None) -> datetime:
    """Returns the time with an offset: its own, or else that of `zone`, which by default is UTC.

    It raises ValueError for a local time that the clocks showed twice, or never.
    """
    if time.tzinfo is not None:
        return time
    clock = find_zone(zone or "UTC")
    before, after = (time.replace(tzinfo=clock, fold=fold).utcoffset() for fold in (0, 1))
    assert before is not None
    assert after is not None
    first, second = (time.replace(tzinfo=timezone(offset)) for offset in (before, after))
    if before > after:
        raise ValueError(
            f"is ambiguous: the clocks in {zone} go back, and show it twice. "
            f"Give its offset, as {first.isoformat()} or {second.isoformat()}"
        )
    if before < after:
        raise ValueError(
            f"does not exist: the clocks in {zone} go forward, and skip {time:%Y-%m-%d %H:%M}. "
            f"If its clock was not changed yet, give its offset, as {first.isoformat()}"
        )
    return first
