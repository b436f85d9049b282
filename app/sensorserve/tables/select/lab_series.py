"""Refuses lab samples that are not one series: several sample points, or a corrected result."""

import re
import shlex
from collections.abc import Sequence

from sensorserve.common.arrays import Indices
from sensorserve.tables.columns.roles import is_remark
from sensorserve.tables.errors import TableError
from sensorserve.tables.reshape.replicates import CORRECTION_HINT, disagreeing_pair
from sensorserve.tables.table import Field, Table

MAX_DUPLICATES = 0.05  # The share of rows at another's time. With more, there are several series.
_POINT_NAME = re.compile(r"(?i)(?:sampl(?:e|ing)[ _]?)?(?:point|location|station|line|asset)")
# Names and values of labels that say what was made, who tested it or how it came out: not where.
_NOT_A_POINT_NAME = re.compile(
    r"(?i)(?<![a-z])(?:batch|lot|grade|campaign|recipe|tech(?:nician)?|tester|initials|by|crew"
    r"|weekday|day|month)(?![a-z])"
)
_VERDICT = re.compile(
    r"(?i)ok|nok|yes|no|pass(?:ed)?|fail(?:ed)?|(?:in|on|off|out of)[ -]spec|final|complete"
    r"|approved|authori[sz]ed|released|routine"
)


def refuse_several_points(samples: Table, *, by_asset: bool, shared: int) -> None:
    """Raises TableError if a column may tell apart samples that would be taken as one series.

    `by_asset` says whether the process data has assets, and `shared` counts the samples that have
    the row of another.
    """
    crowded = shared > MAX_DUPLICATES * samples.rows
    for field in samples.fields:
        count = field.values.drop_nulls().n_unique()
        if field.role == "asset" and not by_asset and count > 1:
            raise TableError(
                f"{samples.source} has samples of {count:,} different {field.name!r}, and the "
                "process data has no assets.",
                hint=f"Choose one: {_where(field)}.",
            )
        if 1 < count <= samples.rows / 2 and _is_label(field) and (crowded or _may_be_point(field)):
            listed = ", ".join(repr(v)[:40] for v in field.values.drop_nulls().unique().sort()[:4])
            name = shlex.quote(field.name)
            raise TableError(
                f"{samples.source} may have samples of several series: {field.name!r} is "
                f"{listed}{', …' * (count > 4)}.",
                hint=f"If it names the sample point, choose one: {_where(field)}. If it "
                f"names the asset in both files, give --asset-column {name}. If they are one "
                f"series, give --ignore {name}.",
            )


def refuse_corrections(samples: Table, targets: Sequence[str], rows: Indices) -> None:
    """Raises TableError if samples that match one of these rows are too far apart to average."""
    for field in map(samples.find, targets):
        if field.discrete or (pair := disagreeing_pair(field.numbers(), rows)) is None:
            continue
        one, other = pair.tolist()
        place = samples.lines.describe(one, other) if samples.lines else samples.source
        assert samples.timeline
        times = samples.timeline.as_text(samples.timeline.first_guess[pair])
        raise TableError(
            f"{place}: {field.name!r} is both {field.values[one]:.10g} and "
            f"{field.values[other]:.10g} at {' and '.join(dict.fromkeys(times))}, which is too "
            "far apart to average.",
            hint=CORRECTION_HINT,
        )


def _is_label(field: Field) -> bool:
    if field.role or field.discrete or is_remark(field):
        return False
    return field.kind == "text" or bool(_POINT_NAME.fullmatch(field.name))


def _may_be_point(field: Field) -> bool:
    words = field.values.drop_nulls().unique()
    is_verdict = field.kind == "text" and all(_VERDICT.fullmatch(word) for word in words)
    return not (is_verdict or _NOT_A_POINT_NAME.search(field.name))


def _where(field: Field) -> str:
    """Returns the flag that keeps the column's commonest value, quoted for a shell."""
    value = field.values.drop_nulls().mode().sort()[0]
    quote = "'" if '"' in str(value) else '"'
    name = field.name if field.name.isidentifier() else f"`{field.name}`"
    operand = f"{quote}{value}{quote}" if field.kind == "text" else f"{value:.15g}"
    return shlex.join(["--where", f"{name} == {operand}"])
