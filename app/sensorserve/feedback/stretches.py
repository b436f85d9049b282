"""Sums consecutive records into stretches, which hold the time in each quality but no values.

Times are in microseconds since 1970.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace

import msgspec

from sensorserve.common.runs import is_gap

STATES = "good", "uncertain", "bad", "stopped"
_QUARTER = 900 * 10**6  # Every zone's hours begin on a quarter of an hour of UTC.


class Summary(msgspec.Struct):
    """The fields of a stored record that say what was published, and for how long."""

    period: float
    quality: str
    version: str | None = None
    running: bool = True
    reason: str | None = None

    @property
    def state(self) -> str:
        """One of STATES. A prediction that was not published was as good as none."""
        return "stopped" if not self.running else "bad" if self.reason else self.quality

    def finish(self, time: int, following: int | None) -> int:
        """Returns when it ended: with the following record, or after a period if a gap follows."""
        period = round(self.period * 1e6)
        return time + period if following is None or is_gap(following - time, period) else following


decode_summary = msgspec.json.Decoder(Summary).decode


@dataclass(slots=True)
class Stretch:
    """A time with no gap in the records and one version.

    It has one state, or else its records all began within one quarter of an hour.
    """

    start: int
    finish: int
    version: str | None  # None while no version answered.
    totals: dict[str, int]  # The microseconds in each state.
    expired: bool = False


def extend(stretches: list[Stretch], time: int, finish: int, record: Summary) -> None:
    """Adds a record, which stood between these times."""
    state = record.state
    if stretches and (last := stretches[-1]).finish == time:
        is_steady = len(last.totals) == 1 and state in last.totals
        is_brief = last.start // _QUARTER == time // _QUARTER
        if last.version == record.version and (is_steady or is_brief):
            last.finish, last.totals[state] = finish, last.totals.get(state, 0) + finish - time
            return
    stretches.append(Stretch(time, finish, record.version, {state: finish - time}))


def without_overlaps(stretches: Iterable[Stretch], start: int, end: int) -> list[Stretch]:
    """Returns the parts between these times, in order. A part has its share of each state."""
    parts = []
    for stretch in sorted(stretches, key=lambda stretch: stretch.start):
        first, last = max(start, stretch.start), min(end, stretch.finish)
        if first < last:
            whole = stretch.finish - stretch.start
            totals = {k: total * (last - first) // whole for k, total in stretch.totals.items()}
            parts.append(replace(stretch, start=first, finish=last, totals=totals))
            start = last
    return parts
