"""Recognises units, in a row of their own or inside a column's header."""

import re
from collections import Counter

_SYMBOL = re.compile(
    r"[kMGmcdhnuµμ]?(?:m|g|s|A|V|W|Wh|VA|var|Pa|bar[ag]?|Hz|J|N|Nm|S|[lL]|mol|[oO]hms?|m[23])|[KCFht-]"
)
_WORD = re.compile(
    r"deg(?:rees?)?[ _]?[cfk]?|celsius|fahrenheit|kelvin|percent|pct|pp[mb]v?|rpm|psi[ag]?|volts?"
    r"|amps?|watts?|[cm]m ?hg|in ?hg|in ?h2o|atm|torr|lux|ntu|db|mph|knots?|[gl]pm|s?cfm|lbs?|ft"
    r"|in|gal|min|sec|hours?|tph|cp|cst|btu|hp|met(?:er|re)s?",
    re.IGNORECASE,
)
VALUE_WORD = re.compile(r"(?i)(?:^|[ _])(?:value ?y?|val|wert)$")  # As in "Flow ValueY".
_TO_ASCII = str.maketrans("²³µμL", "23uul")
_SERIAL_NUMBER = re.compile(r"\s*\((?:LGR|SEN) S/N:[^)]*\)$")  # HOBOware adds it to every header.
_WITH_UNIT = re.compile(
    r"(?P<name>.*\S)\s*(?:\[(?P<square>[^\[\]]+)\]|\((?P<round>[^()]+)\)|, (?P<comma>[^,]+))",
    re.DOTALL,
)


def is_unit(text: str) -> bool:
    """Returns whether the text looks like an engineering unit, such as "m³/h" or "[bar]"."""
    text = text.strip("[]() ")
    if len(text) > 20:
        return False
    if re.search(r"[°º%‰²³^℃℉]", text):
        return True
    return any(_SYMBOL.fullmatch(part) or _WORD.fullmatch(part) for part in text.split("/"))


def names_and_units(headers: list[str]) -> list[tuple[str, str | None]]:
    """Splits each header into a name and a unit, and makes the names unique."""
    split = [split_header(header) for header in headers]
    counts = Counter(name for name, _ in split)
    named = []
    for i, (header, (name, unit)) in enumerate(zip(headers, split, strict=True), 1):
        if not header:
            name = f"column_{i}"
        elif counts[name] > 1:
            name = header
        named.append((name, unit))
    while len({name for name, _ in named}) < len(named):
        counts = Counter(name for name, _ in named)
        named = [(f"{n}_{i}" if counts[n] > 1 else n, u) for i, (n, u) in enumerate(named, 1)]
    return named


def split_header(header: str) -> tuple[str, str | None]:
    """Splits "Temp (°C)", "Temp [°C]" or "Temp, °C" into a name and a unit."""
    header = _SERIAL_NUMBER.sub("", header)
    if len(header) < 300 and (match := _WITH_UNIT.fullmatch(header)):
        unit = (match["square"] or match["round"] or match["comma"]).strip()
        if is_unit(unit) or (match["square"] and not unit.isdigit()):
            return match["name"], unit
    return header, None


def column_key(header: str) -> str:
    """Returns the key for matching a column: its name without case, unit or a final "Value"."""
    name = split_header(header)[0]
    return (VALUE_WORD.sub("", name) or name).casefold()


def same_unit(a: str | None, b: str | None) -> bool:
    """Returns whether two units are spellings of the same one. An unknown unit matches any."""
    if not a or not b:
        return True
    first, second = (unit.translate(_TO_ASCII).replace("Ohm", "ohm").split("/") for unit in (a, b))
    if all(map(_SYMBOL.fullmatch, first + second)):  # Here case matters: mS is not ms.
        return first == second
    return _normalise_unit(a) == _normalise_unit(b)


def _normalise_unit(unit: str) -> str:
    unit = re.sub(r"(?i)deg(rees?)?|[\s°º^_]", "", unit).translate(_TO_ASCII)
    return unit[:1] + unit[1:].lower() if unit[:1] in "mM" else unit.lower()  # mW is not MW.
