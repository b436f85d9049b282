"""`sensorserve report` compares the prediction log with the lab values."""

from contextlib import closing
from datetime import UTC, datetime, tzinfo
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import BadParameter, Option

from sensorserve.cli.options import AsJson, ModelName, zone_name
from sensorserve.cli.show import format_number, format_share, print_table, printable
from sensorserve.common.durations import format_duration
from sensorserve.errors import SensorserveError

if TYPE_CHECKING:
    from sensorserve.evaluation.served import ServedReport

_TIME = "in ISO 8601, such as 2026-01-05 or 2026-01-05T06:00+01:00."


def report(
    name: ModelName,
    asset: Annotated[str | None, Option(help="Only this asset.")] = None,
    start: Annotated[str | None, Option("--from", help=f"From this time on, {_TIME}")] = None,
    end: Annotated[str | None, Option("--to", help="Before this time.", show_default="now")] = None,
    time_zone: Annotated[
        str | None,
        Option(
            envvar="SENSORSERVE_TIME_ZONE",
            parser=zone_name,
            metavar="ZONE",
            help="Of --from, --to and the report.",
            show_default="the service's, or UTC",
        ),
    ] = None,
    database: Annotated[
        str, Option(envvar="SENSORSERVE_DATABASE", help="The service's: a path or a URL.")
    ] = "sensorserve.db",
    out: Annotated[Path | None, Option(help="Also write it as HTML, to this file.")] = None,
    as_json: AsJson = False,
) -> None:
    """Compare the predictions that were served with the lab's values, and measure availability."""
    import msgspec

    from sensorserve.common.zones import find_zone
    from sensorserve.evaluation.served import report_served
    from sensorserve.feedback.journal import latest_zone
    from sensorserve.feedback.observation import Selection
    from sensorserve.feedback.storage.journal import JournalStore
    from sensorserve.feedback.storage.location import locate
    from sensorserve.feedback.storage.observations import ObservationStore
    from sensorserve.feedback.storage.predictions import PredictionStore
    from sensorserve.reports.served_text import notes_on

    url, file = locate(database)
    if file and not file.is_file():
        raise SensorserveError(f"There is no database {file}.", hint="Name it with --database.")
    with closing(ObservationStore(url, existed=True, migrates=False)) as store:
        time_zone = time_zone or latest_zone(JournalStore(store).versions(name)) or "UTC"
        period = _time(start, "--from", time_zone), _time(end, "--to", time_zone)
        selection, zone = Selection(name, asset or None, *period), find_zone(time_zone)
        if selection.start and selection.end and selection.start >= selection.end:
            raise BadParameter("it must be after --from", param_hint="--to")
        if not (served := report_served(store, selection, zone)).assets:
            known = ", ".join(map(repr, PredictionStore(store).assets(name)[:20])) or "none"
            raise SensorserveError(
                f"Nothing is recorded for {name} in that selection. Its recorded assets: {known}."
            )
    if out:
        from sensorserve.reports.html import write_page
        from sensorserve.reports.served import render_served

        try:
            write_page(out, render_served(served, zone))
        except (OSError, ValueError) as error:
            cause = getattr(error, "strerror", error)
            raise SensorserveError(f"{out} cannot be written: {cause}") from None
    if as_json:
        document: dict[str, Any] = {
            "model": name,
            "notes": notes_on(served, zone),
            "time_zone": str(zone),
        }
        document |= msgspec.to_builtins(served)
        kept = "id", "time", "measured", "withdrawn"
        for entry in document["assets"].values():
            entry["withdrawn"] = [{key: value[key] for key in kept} for value in entry["withdrawn"]]
        print(msgspec.json.format(msgspec.json.encode(document)).decode())
    else:
        if notes := notes_on(served, zone):
            print(*map(printable, notes), "", sep="\n")
        _show_figures(served, zone)
        _show_sections(served, zone)


def _time(text: str | None, flag: str, zone: str) -> datetime | None:
    from sensorserve.feedback.observation import parse_time

    try:
        return None if text is None else parse_time(text, zone).astimezone(UTC)
    except (ValueError, OverflowError) as error:
        raise BadParameter(f"it {error}", param_hint=flag) from None


def _show_figures(served: "ServedReport", zone: tzinfo) -> None:
    from sensorserve.reports.served_text import format_availability

    assets, periods, rows = served.assets, [], []
    has_share = any(s.share_right is not None for a in assets.values() for s in a.outputs.values())
    for asset, period in assets.items():
        times = (f"{time.astimezone(zone):%Y-%m-%d %H:%M}" for time in (period.start, period.end))
        durations = map(format_duration, period.seconds.values())
        share = "" if period.availability is None else format_availability(period.availability)
        periods.append([asset, *times, share, *durations])
        for output, score in period.outputs.items():
            matched = f"{len(score.pairs):,} of {score.lab_values:,}"
            errors = map(format_number, (score.mae, score.rmse, score.bias, score.correlation))
            shares = map(format_share, (score.relative_accuracy, score.coverage))
            right = [format_share(score.share_right)] * has_share
            rows.append([asset, output, score.unit or "", matched, *errors, *shares, *right])
    states = "Good", "Uncertain", "Bad", "Stopped", "Unrecorded"
    print_table(["Asset", f"From ({zone})", "To", "Availability", *states], periods, left=(0, 1, 2))
    print("" if rows else "\nThere is no lab value in this period.")
    if rows:
        figures = "MAE", "RMSE", "Bias", "Correlation", "Relative accuracy", "In 90% interval"
        headers = ["Asset", "Output", "Unit", "Lab values", *figures, *["Right"] * has_share]
        print_table(headers, rows, left=(0, 1, 2))


def _show_sections(served: "ServedReport", zone: tzinfo) -> None:
    """Prints each kind of table once, with every asset's rows."""
    from sensorserve.reports.served_text import sections_of

    by_asset = [sections_of(period, zone) for period in served.assets.values()]
    for sections in zip(*by_asset, strict=True):
        named = zip(served.assets, sections, strict=True)
        rows = [[asset, *row] for asset, section in named for row in section.rows]
        title, headers, _ = sections[0]
        print(f"\n{title}" + ": none recorded" * (not rows))
        if rows:
            print_table(["Asset", *headers], rows, left=range(len(headers) + 1))
