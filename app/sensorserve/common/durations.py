"""Parses and formats durations, such as 20m. It imports nothing slow."""

import re

_UNITS = {"d": 86400, "h": 3600, "m": 60, "s": 1, "ms": 0.001}
_UNIT_WORD = "day|hour|hr|minute|min|second|sec"  # Each starts with its unit's letter.
_PART = re.compile(rf"(\d{{1,9}}(?:\.\d+)?) ?(?:({_UNIT_WORD})s?|(ms|[dhms])) ?")
_MAX_SECONDS = 3660 * 86400


def parse_duration(text: str) -> float:
    """Returns the seconds in "90s" or "1h30m", or raises ValueError."""
    if text != "0" and (not text or _PART.sub("", text)):
        raise ValueError(f"{text[:40]!r} is not a length of time such as 30s, 10m, 1h30m or 2d")
    parts = _PART.findall(text)
    seconds = sum(float(n) * _UNITS[symbol or word[0]] for n, word, symbol in parts)
    if 0 < seconds < 0.001 or seconds > _MAX_SECONDS:
        raise ValueError("it must be between 1ms and ten years")
    return float(seconds)


def format_duration(seconds: float) -> str:
    """Formats seconds as "1h30m". From one minute on, it rounds to whole seconds."""
    if seconds < 60:
        return f"{seconds:.6g}s"
    text, rest = "", round(seconds)
    for unit in "dhms":
        count, rest = divmod(rest, int(_UNITS[unit]))
        text += f"{count}{unit}" * bool(count)
    return text
