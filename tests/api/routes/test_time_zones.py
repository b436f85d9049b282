"""A time without a zone, by every way in: the service's zone, else the model's, else a refusal."""

import asyncio
import json
import shlex
from datetime import UTC, date, datetime, timedelta

import pandas as pd
import polars as pl
import pytest
from msgspec.structs import replace

import sensorserve
from sensorserve.client import InvalidRequestError
from sensorserve.errors import SensorserveError
from sensorserve.feedback.observation import parse_time
from sensorserve.model.format.file import Model
from sensorserve.registry.folder import add_version
from sensorserve.settings import read_settings
from sensorserve.stream.outbox import Outbox
from sensorserve.stream.plant import read_plant
from sensorserve.stream.service_client import ServiceClient
from sensorserve.stream.spool.file import Spool
from sensorserve.stream.tags.reading import Reading
from sensorserve.tables.options import ReadOptions
from sensorserve.tables.read import read_tables
from tests.support.commands import command
from tests.support.plant import tags_of
from tests.support.recipe import purity, reactor
from tests.support.server import Server

CARD_ZONES = {"berlin": "Europe/Berlin", "bare": None, "utc": "UTC"}
LOCAL, ROW = datetime(2026, 7, 6, 12), [100, 0, 12]
# Which server and model, and the zone in which they read a local time.
KNOWN = pytest.mark.parametrize(
    ("server", "model", "zone"),
    [
        ("unset", "berlin", "Europe/Berlin"),
        ("chicago", "berlin", "America/Chicago"),
        pytest.param("chicago", "bare", "America/Chicago", marks=pytest.mark.full),
    ],
    ids=["the model's", "the setting wins", "the setting"],
    indirect=["server"],
)
PLANT = """
model = "{model}"
url = "{url}"
[mqtt]
url = "mqtt://127.0.0.1:1883"
[assets.{asset}]
inputs = {{ Feed = "Feed", Temp = "Temp", hour = "hour" }}
measured = {{ Purity = "lab" }}
"""


def serve(folder, *flags):
    """Each model's lab is 4 minutes late."""
    model = reactor()
    for name, zone in CARD_ZONES.items():
        card = replace(model.card, time_zone=zone, average=0, window=1, sensors=None)
        add_version(folder / "models", name, Model(model.network, card))
    return Server(folder, *flags, env={"SENSORSERVE_RECORD_DAYS": 36500})


@pytest.fixture(scope="module")
def unset(tmp_path_factory, device):
    with serve(tmp_path_factory.mktemp("unset")) as server:
        yield server


@pytest.fixture(scope="module")
def chicago(tmp_path_factory, device):
    with serve(tmp_path_factory.mktemp("chicago"), "--time-zone", "America/Chicago") as server:
        yield server


@pytest.fixture
def server(request):
    return request.getfixturevalue(request.param)


def in_utc(local, zone):
    return pd.Timestamp(local).tz_localize(zone).tz_convert("UTC").to_pydatetime()


def time_of(entry):
    return datetime.fromisoformat(entry["time"])


def observe(server, model, asset, time, **fields):
    body = {"asset": asset, "time": time, "measured": {"Purity": 0}} | fields
    return server.post(f"/models/{model}/observations", json=body)


def store(server, model, asset, feeds):
    """Adds a record for each time, with that feed."""
    records = [
        {"asset": asset, "time": time.isoformat(), "period": 600, "version": "1", "quality": "good"}
        | {"features": {"Feed": feed, "Temp": 0, "hour": 12}, "predictions": {"Purity": 0}}
        for time, feed in feeds.items()
    ]
    return server.post(f"/models/{model}/predictions", json={"records": records})


@KNOWN
def test_a_local_lab_time_meets_the_readings_of_its_sample(server, model, zone):
    midnight = in_utc(LOCAL.date(), zone)
    feeds = {midnight + timedelta(minutes=10 * i): 80 + i / 4 for i in range(144)}
    store(server, model, "day", feeds).raise_for_status()
    for hour in (6, 12, 18):
        feed, local = 80 + 6 * hour / 4, LOCAL.replace(hour=hour, minute=5)
        measured = {"Purity": purity([feed, 0, 12])}
        receipt = observe(server, model, "day", local.isoformat(), measured=measured).json()
        assert (time_of(receipt), receipt["features"]["Feed"]) == (in_utc(local, zone), feed)
        assert receipt["offsets"]["Purity"] == pytest.approx(0, abs=1e-5)
    export = server.get(f"/models/{model}/observations.csv?asset=day&to=2026-07-06T12:00")
    (path := server.folder / "export.csv").write_bytes(export.content)
    (table,) = read_tables([path], ReadOptions(time_zone="Asia/Tokyo"))
    assert [*table.timeline.first_guess] == [in_utc("2026-07-06 06:05", zone).timestamp()]


@KNOWN
def test_records_queries_resets_and_reports_are_local_too(server, model, zone):
    times = [datetime(2026, 7, 5, 23, 50), datetime(2026, 7, 6), datetime(2026, 7, 7)]
    store(server, model, "log", dict.fromkeys(times, 100)).raise_for_status()
    listing = server.get(f"/models/{model}/predictions?asset=log&from=2026-07-06&to=2026-07-07")
    assert [*map(time_of, listing.json()["records"])] == [in_utc(times[1], zone)]
    body = {"asset": "log", "reset": LOCAL.isoformat()}
    reset = server.client.patch(f"/models/{model}/correction", json=body).json()["reset"]
    assert datetime.fromisoformat(reset) == in_utc(LOCAL, zone)
    database = shlex.quote(str(server.folder / "sensorserve.db"))
    report = json.loads(command(f"report {model} --to 2026-07-07 --json --database {database}"))
    end = datetime.fromisoformat(report["assets"]["log"]["end"])
    assert (report["time_zone"], end) == (zone, in_utc(times[2], zone))


@pytest.mark.parametrize("model", ["bare", "utc"])
def test_with_no_zone_a_lab_value_is_refused_and_a_query_is_in_utc(unset, model):
    for time in (LOCAL.isoformat(), "2026-07-06"):
        refused = observe(unset, model, "none", time, features=ROW)
        (fault,) = refused.json()["detail"]
        assert (refused.status_code, fault["loc"][-1]) == (422, "time")
        assert all(cure in fault["msg"] for cure in ("+01:00", "_TIME_ZONE", "--time-zone"))
    observe(unset, model, "none", "2026-07-06T01:00+01:00", features=ROW).raise_for_status()
    now = time_of(observe(unset, model, "none", None, features=ROW).json())
    assert abs(datetime.now(UTC) - now) < timedelta(minutes=10)
    query = "asset=none&from=2026-07-06&to=2026-07-06T00:01"
    assert len(unset.get(f"/models/{model}/observations?{query}").json()["observations"]) == 1


def test_a_record_needs_a_zone_and_the_models_utc_will_do(unset):
    assert "has no zone" in store(unset, "bare", "log", {LOCAL: 100}).json()["detail"][0]["msg"]
    store(unset, "utc", "log", {LOCAL: 100}).raise_for_status()
    (record,) = unset.get("/models/utc/predictions?asset=log").json()["records"]
    assert time_of(record) == LOCAL.replace(tzinfo=UTC)


@pytest.mark.parametrize(
    ("time", "cause"),
    [("2026-10-25T02:30", "is ambiguous"), ("2026-03-29T02:30", "does not exist")],
    ids=["autumn", "spring"],
)
def test_a_time_that_the_clocks_repeat_or_skip_is_refused(unset, time, cause):
    for answer in (
        observe(unset, "berlin", "a", time, features=ROW),
        store(unset, "berlin", "a", {datetime.fromisoformat(time): 100}),
        unset.get("/models/berlin/observations", params={"to": time}),
        unset.client.patch("/models/berlin/correction", json={"reset": time}),
    ):
        assert (answer.status_code, cause in answer.text) == (422, True), answer.text
    row = pd.DataFrame({"time": [pd.Timestamp(time)], "Feed": 100, "Temp": 0, "hour": 12})
    with sensorserve.Client(unset.url) as client:
        with pytest.raises(InvalidRequestError, match=cause):
            client.observe(frame_of(LOCAL), {"Purity": 0}, "berlin", time=time)
        with pytest.raises(InvalidRequestError, match=r"Europe/Berlin (repeats|skipped)"):
            client.observe(row, {"Purity": 0}, "berlin")


@pytest.mark.parametrize(
    ("day", "start"),
    [("2026-03-08", "2026-03-08T05:00Z"), ("2026-11-01", "2026-11-01T04:00Z")],
    ids=["no midnight", "two midnights"],
)
def test_a_date_is_the_first_moment_of_its_day(day, start):
    assert parse_time(day, "America/Havana") == datetime.fromisoformat(start)


@pytest.mark.parametrize(
    "name", ["Europe/Berln", "Europe/", "EST", "+25:00", "Europe/" + "x" * 999]
)
def test_a_bad_zone_stops_the_start(monkeypatch, name):
    monkeypatch.setenv("SENSORSERVE_TIME_ZONE", name)
    with pytest.raises(SensorserveError, match=r"SENSORSERVE_TIME_ZONE .* no known zone"):
        read_settings()


def frame_of(start, zone=None):
    """Ten rows a minute apart, whose Feed is 100 plus the minute. With `zone`, they have one."""
    times = pd.date_range(start, periods=10, freq="min", tz=zone)
    return pd.DataFrame({"time": times, "Feed": range(100, 110), "Temp": 0, "hour": 12})


@KNOWN
def test_the_client_looks_up_the_delay_in_the_services_zone(server, model, zone):
    naive, zoned, local = frame_of(LOCAL), frame_of(LOCAL, zone), LOCAL + timedelta(minutes=7)
    polars, utc = pl.DataFrame(naive.to_dict("list")), in_utc(local, zone)
    ways = [
        (naive, {"time": local}),
        (naive, {"time": utc}),
        (zoned, {"time": pd.Timestamp(local)}),
        (polars, {"time": local.isoformat()}),
        (polars[3], {}),
        (naive.iloc[3], {}),
        (naive[7:8], {"time": local, "history": naive[:7]}),
        ([103, 0, 12], {"time": local}),
    ]
    with sensorserve.Client(server.url) as client:
        for rows, options in ways:
            receipt = client.observe(rows, {"Purity": 0}, model, "client", **options)
            assert (time_of(receipt), receipt["features"]["Feed"]) == (utc, 103), options
        listed = client.observations(model, "client", start=local, end=date(2026, 7, 7))
        assert len(listed) == len(ways)


def test_the_delay_is_real_time_when_the_clocks_change(chicago):
    frame = frame_of("2026-03-08 01:55", "America/Chicago")
    frame["time"] = frame["time"].dt.tz_localize(None)
    with sensorserve.Client(chicago.url) as client:
        receipt = client.observe(frame, {"Purity": 0}, "bare", time="2026-03-08T03:01")
    assert receipt["features"]["Feed"] == 102  # The row of 01:57.


def test_with_no_zone_the_client_takes_only_times_that_have_one(unset):
    naive, zoned = frame_of(LOCAL), frame_of(LOCAL, "UTC")
    local, utc = LOCAL + timedelta(minutes=7), zoned["time"][7]
    with sensorserve.Client(unset.url) as client:
        for rows, options in (
            (naive, {"time": utc}),
            (zoned, {"time": local}),
            (naive[3:4], {}),
            (naive[7:8], {"time": utc, "history": naive[:7]}),
            (ROW, {"time": local}),
        ):
            with pytest.raises(InvalidRequestError, match=r"no zone.*SENSORSERVE_TIME_ZONE"):
                client.observe(rows, {"Purity": 0}, "bare", **options)
        for rows, model in (zoned, "bare"), (naive[3:4], "bare"), (naive, "utc"):
            assert client.observe(rows, {"Purity": 0}, model, time=utc)["features"]["Feed"] == 103


def stream_lab_value(server, model, asset, time, keys=""):
    """Passes one MQTT message through a newly started stream, and returns the stored times."""
    path = server.folder / "plant.toml"
    path.write_text(keys + PLANT.format(url=server.url, model=model, asset=asset))
    plant, as_utc = read_plant(path), in_utc(time, "UTC").timestamp()
    reading = Reading(0.5, as_utc, True, True, local_time=time.isoformat())

    async def run():
        outbox = Outbox(service := ServiceClient(plant), Spool(None))
        tags_of(plant, outbox.add_lab_value).update("lab", reading)
        await outbox.flush()
        await service.close()

    asyncio.run(run())
    listing = server.get(f"/models/{model}/observations", params={"asset": asset}).json()
    return [*map(time_of, listing["observations"])]


@KNOWN
def test_the_stream_reads_a_lab_time_in_the_services_zone(server, model, zone):
    later = LOCAL + timedelta(hours=1)
    store(server, model, "u", {t - timedelta(minutes=5): 100 for t in (LOCAL, later)})
    for _ in ("first", "restarted"):
        assert stream_lab_value(server, model, "u", LOCAL) == [in_utc(LOCAL, zone)]
    assert (
        len(stream_lab_value(server, model, "u", later)) == 2
    )  # The same value, but a new sample.


def test_the_plant_files_zone_comes_before_the_services(unset):
    stored = stream_lab_value(unset, "berlin", "tokyo", LOCAL, 'time_zone = "Asia/Tokyo"')
    assert stored == [in_utc(LOCAL, "Asia/Tokyo")]


def test_the_stream_logs_a_lab_value_whose_zone_is_unknown(unset, caplog):
    store(unset, "bare", "u", {in_utc(LOCAL, "UTC") - timedelta(minutes=5): 100}).raise_for_status()
    assert stream_lab_value(unset, "bare", "u", LOCAL) == []
    (line,) = caplog.messages
    assert "Purity = 0.5 of u at 2026-07-06T12:00:00 is not stored" in line
    assert "SENSORSERVE_TIME_ZONE" in line
