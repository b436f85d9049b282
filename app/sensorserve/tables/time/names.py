"""Reads what a column's name says about the time that it holds."""

import re

_CLOCK_WORDS = "date|time|datetime|timestamp|epoch|ts|datum|zeit"
CLOCK_IN_NAME = re.compile(rf"(?i)(?:^|[\W_])(?:{_CLOCK_WORDS})(?:$|[\W_])")
COUNTDOWN_IN_NAME = re.compile(r"(?i)remaining|(?:^|[\W_])(?:left|to|until)(?:$|[\W_])")
_ONLY_TIME = re.compile(
    rf"(?i)[\W_]*(?:(?:unix|utc|excel|sample|log)[\W_]*)?(?:{_CLOCK_WORDS}|t_?stamp|date[\W_]*(?:and)?time)"
    r"(?:[\W_]*(?:utc|m?s|epoch))?"
)
# These mean the time only over Unix time, or over text.
_MAYBE_TIME = re.compile(
    r"(?i)t|when|clock|stamp|unix|utc|\w+ed[ _]?at|last[ _](?:changed|updated)|uhrzeit|zeitstempel"
    r"|horodatage|heure|fecha|hora|tijd"
)
_ORDINAL = r"[\W_]*(?:no|nr|num|number|idx|index|id|#)\.?"
_CYCLE = r"(?:(?:time(?:[\W_]*in)?|flight|engine|operating|op|test)[\W_]*)?cycles?"
_SURE_COUNTER = re.compile(rf"(?i){_CYCLE}(?:{_ORDINAL})?|time[\W_]*(?:idx|index)")
CALENDAR_COUNTER = re.compile(rf"(?i)(?:day|week)(?:{_ORDINAL})?")
# These may also name a recipe's phase, the length of a step, or a tally that a sensor keeps.
_LIKELY_COUNTER = re.compile(
    rf"(?i)(?:{_CYCLE}|(?:time[\W_]*)?steps?)(?:{_ORDINAL}|[\W_]*count(?:er)?)?"
)
_UNIT_SECONDS = {
    r"us|[µμ]s|microseconds?": 1e-6,
    r"ms|msecs?|milliseconds?": 1e-3,
    r"s|secs?|seconds?": 1.0,
    r"mins?|minutes?": 60.0,
    r"h|hrs?|hours?": 3600.0,
    r"d|days?": 86400.0,
}
_WORD = re.compile(r"[A-Z]+(?![a-z])|[^\W\d_][^\W\d_A-Z]*|\d+")
_TIME_WORD = re.compile(r"(?i)(?:date|time|stamp|datum|zeit|uhrzeit|ts)+")
_FILLERS = {"at", "on", "of", "utc", "value", "valuey", "val", "wert", "x", "y"}
_OF_ROWS = "", "t", "and", "local", "log", "sample", "record", "string", "measurement"
_SAMPLED = re.compile(r"sampl(?:e|ed|ing)(?: taken)?|taken|collect(?:ed|ion)|drawn|probe(?:nahme)?")
_END = re.compile(r"(?:.+ )?(?:end(?:e|ed)?|stop(?:ped)?|finish(?:ed)?|out|to|until|bis)(?: .+)?")
_ADMIN = re.compile(
    r"report(?:ed)?|results?|analy[sz](?:ed|is)|test(?:ed)?|received|approved|authori[sz]ed"
    r"|completed|entered|logged|login|export(?:ed)?|printed|modified|updated|created|due"
    r"|cal(?:ibrat\w+)?|(?:last|next) .+|server|insert(?:ed)?|ingest\w*|upload\w*"
)


def is_named_time(name: str) -> bool:
    """Returns whether the name means the time and nothing else, unlike "Residence time"."""
    return bool(_ONLY_TIME.fullmatch(name))


def may_name_time(name: str) -> bool:
    """Returns whether the name may mean the rows' time, as `t` and `created_at` often do."""
    bare = re.sub(r"[(\[].*", "", name).strip()  # Without a zone or a format.
    return bool(_MAYBE_TIME.fullmatch(bare)) or (mentions_time(bare) and subject(bare) in _OF_ROWS)


def is_counter_name(name: str) -> bool:
    """Returns whether numbers under this name may count an asset's own time, as `cycle` does.

    `step` and `day` often do not, so `counters.find_counter` goes by the values too.
    """
    patterns = _LIKELY_COUNTER, CALENDAR_COUNTER
    return is_sure_counter_name(name) or any(pattern.fullmatch(name) for pattern in patterns)


def is_sure_counter_name(name: str) -> bool:
    """Returns whether the name usually means a count of time, as `cycle_no` does."""
    return bool(_SURE_COUNTER.fullmatch(name)) or is_named_time(name)


def seconds_in_unit(name: str, unit: str | None) -> float | None:
    """Returns the seconds in a column's unit of time, which may end its name, as in `time_ms`."""
    stated = (unit or re.split(r"[\W_]", name.rstrip(")] "))[-1]).strip("[]() ").lower()
    return next((n for form, n in _UNIT_SECONDS.items() if re.fullmatch(form, stated)), None)


def mentions_time(name: str) -> bool:
    """Returns whether any word of the name means a time, as in "FlowTime"."""
    return any(map(_TIME_WORD.fullmatch, _WORD.findall(name)))


def subject(name: str) -> str:
    """Returns what a column is about: "flow" for "Flow Time", "time_flow" and "Flow ValueY"."""
    words = map(str.lower, _WORD.findall(name))
    return " ".join(w for w in words if w not in _FILLERS and not _TIME_WORD.fullmatch(w))


def is_sample_timestamp(name: str) -> bool:
    """Returns whether the column says when a sample was taken."""
    return bool(_SAMPLED.fullmatch(subject(name)))


def is_sample_id(name: str) -> bool:
    """Returns whether numbers under this name count samples, however much they look like dates."""
    return subject(name) in ("sample", "probe") and not mentions_time(name)


def is_end_timestamp(name: str) -> bool:
    """Returns whether the column says when something ended, as "End Time" and "Date Out" do."""
    return bool(_END.fullmatch(subject(name)))


def is_admin_timestamp(name: str) -> bool:
    """Returns whether the column says when a value was reported or handled, not measured."""
    return bool(_ADMIN.fullmatch(subject(name)))
