"""Reads what the name of a time column says about whose time it is."""

import re

_WORD = re.compile(r"[A-Z]+(?![a-z])|[^\W\d_][^\W\d_A-Z]*|\d+")
_TIME_WORD = re.compile(r"(?:date|time|stamp|datum|zeit|uhrzeit|ts)+")
_FILLERS = {"at", "on", "of", "utc", "value", "valuey", "val", "wert", "x", "y"}
_SAMPLED = re.compile(r"sampl(?:e|ed|ing)(?: taken)?|taken|collect(?:ed|ion)|drawn|probe(?:nahme)?")
_PAPERWORK = re.compile(
    r"report(?:ed)?|results?|analy[sz](?:ed|is)|test(?:ed)?|received|approved|authori[sz]ed"
    r"|completed|entered|logged|login|export(?:ed)?|printed|modified|updated|created|due"
    r"|cal(?:ibrat\w+)?|(?:last|next) .+"
)


def subject(name: str) -> str:
    """Returns "flow" for "Flow Time", "time_flow" and "Flow ValueY" alike."""
    words = _words(name)
    return " ".join(w for w in words if w not in _FILLERS and not _TIME_WORD.fullmatch(w))


def mentions_time(name: str) -> bool:
    return any(map(_TIME_WORD.fullmatch, _words(name)))


def is_sampling(name: str) -> bool:
    return bool(_SAMPLED.fullmatch(subject(name)))


def is_paperwork(name: str) -> bool:
    """Returns whether it tells when a record was handled, rather than when it was true."""
    return bool(_PAPERWORK.fullmatch(subject(name)))


def _words(name: str) -> list[str]:
    return [word.lower() for word in _WORD.findall(name)]
