"""`sensorserve report`."""

from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import BadParameter, Option

from sensorserve.cli.options import AsJson, ModelName
from sensorserve.cli.show import figure, print_table
from sensorserve.errors import SensorserveError

if TYPE_CHECKING:
    from sensorserve.evaluation.served import AssetReport

_TIME = "in ISO 8601, such as 2026-01-05 or 2026-01-05T06:00+01:00. Without a zone it is UTC."


def report(
    name: ModelName,
    asset: Annotated[str | None, Option(help="Only this asset.")] = None,
    start: Annotated[str | None, Option("--from", help=f"From this time on, {_TIME}")] = None,
    end: Annotated[str | None, Option("--to", help="Before this time.", show_default="now")] = None,
    database: Annotated[
        str, Option(envvar="SENSORSERVE_DATABASE", help="The service's: a path or a URL.")
    ] = "sensorserve.db",
    out: Annotated[Path | None, Option(help="Also write it as HTML, to this file.")] = None,
    as_json: AsJson = False,
) -> None:
    """Compare the predictions that were served with the lab's values, and measure availability."""
    import msgspec

    from sensorserve.evaluation.served import as_served
    from sensorserve.feedback.observation import Selection
    from sensorserve.feedback.storage.location import database_url, sqlite_file
    from sensorserve.feedback.storage.observations import Store
    from sensorserve.feedback.storage.predictions import RecordStore

    selection = Selection(name, asset or None, _time(start, "--from"), _time(end, "--to"))
    if selection.start and selection.end and selection.start >= selection.end:
        raise BadParameter("it must be after --from", param_hint="--to")
    if (file := sqlite_file(url := database_url(database))) and not file.is_file():
        raise SensorserveError(f"There is no database {file}. Give the service's as --database.")
    store = Store(url, existed=True, migrates=False)
    try:
        if not (assets := as_served(store, selection)):
            known = ", ".join(map(repr, RecordStore(store).assets(name)[:20])) or "none"
            raise SensorserveError(
                f"Nothing is recorded for {name} in that selection. Its recorded assets: {known}."
            )
    finally:
        store.close()
    if out:
        from sensorserve.reports.html import write_page
        from sensorserve.reports.served import render_served

        try:
            write_page(out, render_served(name, assets))
        except (OSError, ValueError) as error:
            raise SensorserveError(
                f"{out} cannot be written: {getattr(error, 'strerror', error)}"
            ) from None
    if as_json:
        document = msgspec.to_builtins({"model": name, "assets": assets})
        for own in document["assets"].values():
            kept = "id", "time", "measured", "withdrawn"
            own["withdrawn"] = [{key: each[key] for key in kept} for each in own["withdrawn"]]
        print(msgspec.json.format(msgspec.json.encode(document)).decode())
    else:
        _show(assets)


def _time(text: str | None, flag: str) -> datetime | None:
    from sensorserve.feedback.observation import parse_time

    try:
        return None if text is None else parse_time(text).astimezone(UTC)
    except (ValueError, OverflowError) as error:
        raise BadParameter(f"it {error}", param_hint=flag) from None


def _show(assets: "dict[str, AssetReport]") -> None:
    from sensorserve.common.durations import write_duration

    def share(value: float | None) -> str:
        return "" if value is None else f"{value:.1%}"

    periods = [
        [
            *(asset, f"{own.start:%Y-%m-%d %H:%M}", f"{own.end:%Y-%m-%d %H:%M}"),
            *(share(own.availability), *map(write_duration, own.seconds.values())),
        ]
        for asset, own in assets.items()
    ]
    states = "Good", "Uncertain", "Bad", "Stopped", "Unrecorded"
    print_table(["Asset", "From (UTC)", "To", "Availability", *states], periods, left=(0, 1, 2))
    rows = [
        [
            *(asset, output, f"{len(o.pairs):,} of {o.lab_values:,}"),
            *map(figure, (o.mae, o.rmse, o.bias, o.correlation)),
            *map(share, (o.relative_accuracy, o.coverage)),
        ]
        for asset, own in assets.items()
        for output, o in own.outputs.items()
    ]
    print("" if rows else "\nThere is no lab value in this period.")
    if rows:
        figures = "MAE", "RMSE", "Bias", "Correlation", "Relative accuracy", "In 90% interval"
        print_table(["Asset", "Output", "Lab values", *figures], rows, left=(0, 1))
