"""Says where an ordinary table may really hold several times or several series."""

from sensorserve.tables.find_long import is_named_tag
from sensorserve.tables.periods import steps_within_assets
from sensorserve.tables.survey import is_remark, is_timestamp, why_not_an_input
from sensorserve.tables.table import Table
from sensorserve.tables.timeline import Timeline


def mention_other_times(table: Table, timeline: Timeline) -> None:
    """It is a warning if readings lie between the two, since they may belong to either."""
    at = next(i for i, field in enumerate(table.fields) if field.name == timeline.columns[0])
    used = [table.find(name).values for name in timeline.columns]
    for i, field in enumerate(table.fields):
        if field.role or not is_timestamp(field) or field.kind != table.fields[at].kind:
            continue
        if field.values.n_unique() < 2 or any(field.values.equals(each) for each in used):
            continue
        said = f"The rows' time is in {timeline.columns[0]!r}, not {field.name!r}."
        if any(not why_not_an_input(each) for each in table.fields[min(i, at) : max(i, at)]):
            table.warnings.append(
                f"{said} Give the right one to --time-column, or both if each has its own columns."
            )
        else:
            table.notes.append(f"{said} --time-column chooses.")
        return


def warn_if_mixed(table: Table, timeline: Timeline) -> None:
    """Warns of a label that may divide the rows into several series."""
    labels = [f for f in table.fields if not (f.role or is_remark(f))]
    labels = [f for f in labels if f.kind == "text" or is_named_tag(f)]
    labels = [field for field in labels if 1 < field.values.n_unique() <= table.rows / 2]
    steps = steps_within_assets(table, next(iter(timeline.by_order.values()))) if labels else None
    if steps is not None and (steps == 0).sum() < table.rows / 3:
        labels = [field for field in labels if is_named_tag(field)]
    for name in (field.name for field in labels[:1]):
        table.warnings.append(
            f"Its rows are taken as one series. If {name!r} names the asset, give --asset-column "
            f"{name!r}; if it names what was measured, give --tag-column {name!r}."
        )
