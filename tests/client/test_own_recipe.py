"""Every way in applies a model's average, running condition, sentinels, lab delay and time zone."""

import asyncio
import io
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta

import numpy as np
import pandas as pd
import polars as pl
import pytest

import sensorserve
from sensorserve.client import InvalidRequestError
from sensorserve.feedback.prediction_record import Record
from sensorserve.inference.result import FLAG_CODES, QUALITIES
from sensorserve.registry.folder import add_version
from sensorserve.stream.assembler import Assembler
from sensorserve.stream.plant import check_model, read_plant
from sensorserve.stream.scoring import Scorer
from sensorserve.stream.service_client import ServiceClient
from sensorserve.stream.tags.reading import Reading
from tests.support.commands import command
from tests.support.plant import tags_of
from tests.support.recipe import INPUTS, WINDOW, averaging, expected, purity, reactor, readings
from tests.support.server import Server

FRAME = readings()
EXPECTED = expected(FRAME)
ROWS = FRAME[INPUTS].astype(object).where(FRAME[INPUTS].notna(), None).to_numpy().tolist()
IN_UTC = FRAME["time"].dt.tz_localize("Europe/Berlin").dt.tz_convert("UTC")
DELAY, LONG = timedelta(minutes=4), 86_400
OTHER_RECIPES = {"longer": {"average": 720}, "sooner": {"average": 360, "lab_delay": 60}}
PLANT = """
model = "reactor"
url = "{url}"
[mqtt]
url = "mqtt://127.0.0.1:1883"
[assets.u.inputs]
Feed = "Feed"
Temp = "Temp"
hour = "hour"
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory, device):
    """`daily` averages more rows than a request may usually hold."""
    folder, model = tmp_path_factory.mktemp("recipe"), reactor()
    add_version(folder / "models", "reactor", model)
    for name, changes in OTHER_RECIPES.items():
        add_version(folder / "models", name, averaging(model, period=60, **changes))
        add_version(folder / "models", name, model)
    add_version(folder / "models", "daily", averaging(model, LONG, 1, sensors=None))
    env = {"SENSORSERVE_MAX_BODY_BYTES": 2**20, "SENSORSERVE_RECORD_DAYS": 36500}
    with Server(folder, "--device", device, env=env) as server:
        yield server


@pytest.fixture(scope="module")
def client(server):
    with sensorserve.Client(server.url) as client:
        yield client


@pytest.fixture(scope="module")
def loaded(server):
    return sensorserve.load("reactor", server.folder / "models")


def flag_text(flags):
    return "; ".join(f"{name}: {code}" if name else code for name, code in flags)


def of_frame(answer):
    return [
        (y, q, "" if pd.isna(f) else f)
        for y, q, f in zip(*(answer[k] for k in ("Purity", "quality", "flags")), strict=True)
    ]


def over_json(server, **body):
    answer = server.post("/models/reactor/predict", json=body).json()
    return [
        (y, quality, flag_text((f["input"], f["code"]) for f in answer["flags"] if f["row"] == i))
        for i, ((y,), quality) in enumerate(
            zip(answer["predictions"], answer["quality"], strict=True)
        )
    ]


def over_v2(server):
    tensor = {"name": "features", "datatype": "FP64", "shape": [len(ROWS), 3], "data": ROWS}
    wanted = [{"name": name} for name in ("predictions", "quality", "flags")]
    answer = server.post("/v2/models/reactor/infer", json={"inputs": [tensor], "outputs": wanted})
    y, quality, flags = (output["data"] for output in answer.json()["outputs"])
    named = (zip([*INPUTS, None], row, strict=True) for row in np.reshape(flags, (len(y), -1)))
    texts = (flag_text((name, FLAG_CODES[code]) for name, code in row if code) for row in named)
    return [*zip(y, (QUALITIES[code] for code in quality), texts, strict=True)]


def row_by_row(server):
    """The requests come together, so that they share batches."""

    def send(i):
        return over_json(server, features=ROWS[i], history=ROWS[:i])[0]

    with ThreadPoolExecutor(8) as pool:
        return [*pool.map(send, range(len(ROWS)))]


def from_a_file(server, flags):
    FRAME.to_csv(path := server.folder / "rows.csv", index=False)
    return of_frame(pd.read_csv(io.StringIO(command(f"predict reactor {path} {flags}"))))


def stream_records(server):
    """Returns what the stream would publish and record, with no broker and no clock."""
    (path := server.folder / "plant.toml").write_text(PLANT.format(url=server.url))
    plant, records = read_plant(path), []
    tags = tags_of(plant)
    assembler = Assembler(plant, tags)

    async def run():
        service = ServiceClient(plant)
        model = await service.live_model()
        check_model(plant, model.card)
        assembler.card, assembler.rows_back = model.card, model.rows_back(checked=True)
        assembler.repeat_limits, scorer = model.repeat_limits, Scorer(plant, service.client)
        for time, values in zip(IN_UTC, ROWS, strict=True):
            for name, value in zip(INPUTS, values, strict=True):
                tags.update(name, Reading(np.nan if value is None else value, None))
            row = assembler.advance(time.timestamp(), 60, 0)["u"]
            features = dict(zip(INPUTS, values, strict=True))
            record = Record(
                asset="u",
                time=time.to_pydatetime(),
                period=60,
                features=features,
                predictions={},
                quality="bad",
            )
            await scorer.predict(model, [(row, record)])
            records.append(record)
        await service.close()

    asyncio.run(run())
    return records


@pytest.fixture(scope="module")
def records(server):
    return stream_records(server)


WAYS = {
    "load": lambda get: of_frame(get("loaded").predict(FRAME)),
    "load, checked": lambda get: of_frame(get("loaded").predict(FRAME, check_sensors=True)),
    "Client": lambda get: of_frame(get("client").predict(FRAME, "reactor")),
    "Client, newest first": lambda get: of_frame(get("client").predict(FRAME[::-1], "reactor"))[
        ::-1
    ],
    "JSON": lambda get: over_json(get("server"), features=ROWS),
    "JSON, explained": lambda get: over_json(
        get("server"), features=ROWS, explain=True, intervals=True
    ),
    "JSON windows": lambda get: over_json(
        get("server"), features=[ROWS[max(0, i - WINDOW) : i] for i in range(1, len(ROWS) + 1)]
    ),
    "JSON, row by row": lambda get: row_by_row(get("server")),
    "v2": lambda get: over_v2(get("server")),
    "predict": lambda get: from_a_file(
        get("server"), f"--models {get('server').folder / 'models'}"
    ),
    "predict --url": lambda get: from_a_file(get("server"), f"--url {get('server').url}"),
    "stream": lambda get: [
        (r.predictions["Purity"], r.quality, flag_text((f.input, f.code) for f in r.flags))
        for r in get("records")
    ],
}


@pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)
def test_every_way_in_gives_the_same_answers(request, way):
    predictions, quality, flags = zip(*way(request.getfixturevalue), strict=True)
    assert [*zip(quality, flags, strict=True)] == [
        *zip(EXPECTED["quality"], EXPECTED["flags"], strict=True)
    ]
    np.testing.assert_allclose(np.array(predictions, float), EXPECTED["Purity"], atol=2e-6)


@pytest.mark.parametrize("way", ["load", "Client", "history", "windows", "predict", "fleet"])
def test_an_average_skips_rows_that_were_lost(server, client, loaded, way):
    lost = [7, 9, 10, 55]
    frame, blanked = FRAME.drop(lost), FRAME.copy()
    blanked.loc[lost, INPUTS] = np.nan
    wanted = expected(blanked).drop(lost)
    assert {*wanted["quality"][[8, 11, 12, 56]]} == {"good"}
    if way == "windows":
        found = loaded.predict([frame.loc[:i] for i in (8, 11, 56)])
        np.testing.assert_allclose(found[:, 0], wanted["Purity"][[8, 11, 56]], atol=2e-6)
        return
    if way == "predict":
        frame.to_csv(path := server.folder / "lost.csv", index=False)
        found = pd.read_csv(io.StringIO(command(f"predict reactor {path} --url {server.url}")))
    elif way == "history":
        later = client.predict(frame.loc[11:], "reactor", history=frame.loc[:10])
        found = pd.concat([loaded.predict(frame.loc[:10]), later])
    elif way == "fleet":
        both = pd.concat([frame.assign(unit="a"), FRAME.assign(unit="b")]).sort_index()
        found = client.predict(both, "reactor", asset_column="unit").query("unit == 'a'")
    else:
        found = loaded.predict(frame) if way == "load" else client.predict(frame, "reactor")
    assert [row[1:] for row in of_frame(found)] == [row[1:] for row in of_frame(wanted)]
    np.testing.assert_allclose(found["Purity"], wanted["Purity"], atol=2e-6)


def test_a_lab_value_is_averaged_across_a_lost_row(client):
    frame, time = FRAME.drop(9), FRAME["time"][10] + DELAY
    receipt = client.observe(frame, {"Purity": EXPECTED["Purity"][10]}, "reactor", "gap", time=time)
    assert receipt["applied"]
    assert receipt["features"]["Feed"] == pytest.approx(frame["Feed"].loc[5:10].mean())


def test_the_stream_shows_a_stopped_unit(records):
    stopped = [(i, r.reason) for i, r in enumerate(records) if not r.running]
    assert stopped == [(i, "The unit is stopped.") for i in range(14, 22)]


def test_contributions_add_up_from_the_means(server):
    answer = server.post("/models/reactor/predict", json={"features": ROWS, "explain": True}).json()
    totals = np.array(answer["contributions"], float).sum(axis=(1, 2)) + answer["baseline"]
    np.testing.assert_allclose(totals, EXPECTED["Purity"], atol=1e-5)


def test_the_description_has_each_columns_recipe(client):
    model = client.describe("reactor")
    found = [(c["missing_values"], c["steady"], c["instant"]) for c in model["inputs"]]
    assert found == [([], False, False), ([-999, 7], False, False), ([], False, True)]
    limits = model["limits"]
    assert (model["window"], limits["rows"], limits["body_bytes"]) == (WINDOW, 65536, 2**20)


@pytest.fixture(scope="module")
def observe(server, client, records):
    """Sends a lab value for row i of the frame in one of several ways, each to its own asset."""

    def post(measured, asset, **body):
        body |= {"measured": measured, "asset": asset}
        return server.post("/models/reactor/observations", json=body).json()

    def send(way, i, value):
        measured, asset, utc = {"Purity": value}, f"{way} {i}", IN_UTC[i] + DELAY
        local, common = FRAME["time"][i] + DELAY, (measured, "reactor", asset)
        if way == "log":
            log = [
                {
                    "asset": asset,
                    "time": r.time.isoformat(),
                    "period": 60,
                    "features": r.features,
                    "version": "1",
                    "predictions": r.predictions,
                    "quality": r.quality,
                    "running": r.running,
                    "flags": [{"input": f.input, "code": f.code} for f in r.flags],
                }
                for r in records
            ]
            assert server.post("/models/reactor/predictions", json={"records": log}).is_success
            return post(measured, asset, time=utc.isoformat())
        if way == "history":
            return post(measured, asset, features=ROWS[i], history=ROWS[:i], time=utc.isoformat())
        if way == "frame":
            return client.observe(FRAME, *common, time=local + timedelta(seconds=20))
        if way == "zoned frame":
            return client.observe(FRAME.assign(time=IN_UTC), *common, time=utc)
        if way == "last row":
            return client.observe(FRAME[i + 4 : i + 5], *common, time=local, history=FRAME[: i + 4])
        return client.observe(FRAME.iloc[i], *common, history=FRAME[:i])

    return send


def residuals(server, asset):
    drift = server.get("/models/reactor/drift", params={"asset": asset}).json()["assets"][asset]
    return [entry["residual"] for entry in drift["residuals"]["Purity"]]


OBSERVERS = "log", "history", "frame", "zoned frame", "last row", "own row"


@pytest.mark.parametrize("way", OBSERVERS)
@pytest.mark.parametrize("row", [10, 49], ids=["a whole window", "an undecided row in it"])
def test_a_lab_value_is_delayed_and_averaged_once(server, client, observe, way, row):
    receipt = observe(way, row, EXPECTED["Purity"][row] + 0.1)
    assert [*receipt["features"].values()] == pytest.approx(EXPECTED["means"][row])
    assert (receipt["applied"], receipt["history_rows"]) == (True, 0)
    late = datetime.fromisoformat(receipt["time"]) - (IN_UTC[row] + DELAY)
    assert late == timedelta(seconds=20 * (way == "frame"))
    offset = receipt["offsets"]["Purity"]
    corrected = client.predict(FRAME, "reactor", receipt["asset"])["Purity"]
    np.testing.assert_allclose(corrected, EXPECTED["Purity"] + offset, atol=2e-6)
    assert residuals(server, receipt["asset"]) == pytest.approx([0.1], abs=2e-6)


@pytest.mark.parametrize("way", OBSERVERS)
@pytest.mark.parametrize(
    ("row", "cause"),
    [(16, "stopped"), (24, "stopped"), (37, "Temp was flagged missing"), (0, "averaged over")],
    ids=["in a stop", "after a stop", "few readings", "few rows"],
)
def test_a_lab_value_with_unsound_rows_is_not_applied(observe, way, row, cause):
    receipt = observe(way, row, 0.3)
    assert (receipt["applied"], cause in receipt["reason"]) == (False, True), receipt["reason"]


def test_readings_with_no_history_are_taken_for_means(server, client):
    means = [100.0, 2.0, 3.0]
    receipt = client.observe(means, {"Purity": purity(means) + 0.1}, "reactor", "means")
    assert (receipt["applied"], [*receipt["features"].values()]) == (True, means)
    assert residuals(server, "means") == pytest.approx([0.1], abs=2e-6)
    receipt = client.observe([0, 2, 3], {"Purity": 0.1}, "reactor", "means")
    assert (receipt["applied"], "not_running" in receipt["reason"]) == (False, True)


@pytest.mark.parametrize("name", OTHER_RECIPES)
def test_a_version_with_another_recipe_does_not_use_the_readings(server, client, name):
    measured = {"Purity": EXPECTED["Purity"][10] + 0.1}
    assert client.observe(FRAME, measured, name, "u", time=FRAME["time"][10] + DELAY)["applied"]
    for version, is_own in (1, False), (2, True):
        own, corrected = (client.predict(FRAME, name, a, version=version) for a in (None, "u"))
        assert own.equals(corrected) != is_own
        query = {"version": version, "implausible": True}
        export = server.get(f"/models/{name}/observations.csv", params=query).text
        assert pd.read_csv(io.StringIO(export))["Feed"].notna().tolist() == [is_own]


def test_a_lab_value_needs_a_row_at_its_time_and_no_sentinel(client):
    with pytest.raises(InvalidRequestError, match=r"no row at .* less the lab delay of 4m"):
        client.observe(FRAME, {"Purity": 1}, "reactor", time=FRAME["time"][2])
    with pytest.raises(InvalidRequestError, match="give the sample's `time`"):
        client.observe(FRAME, {"Purity": 1}, "reactor")
    with pytest.raises(InvalidRequestError, match="it means no value"):
        client.observe(ROWS[0], {"Purity": -1}, "reactor")


@pytest.mark.parametrize(
    "start", ["2026-03-29 00:55", "2026-10-25 00:55"], ids=["spring", "autumn"]
)
def test_a_frames_local_times_run_on_when_the_clocks_change(loaded, start):
    zoned = pd.date_range(start, periods=12, freq="min", tz="UTC").tz_convert("Europe/Berlin")
    frame = FRAME[:12].assign(time=zoned.tz_localize(None))
    wanted = [*EXPECTED["quality"][:12]]
    for rows in (frame, frame.assign(time=zoned), pl.DataFrame(frame.to_dict("list"))):
        assert [*loaded.predict(rows)["quality"]] == wanted
    later = loaded.predict(frame.assign(time=zoned)[8:], history=frame[:8])
    assert [*later["quality"]] == wanted[8:]


def test_an_average_may_have_more_rows_than_the_limits_allow(client):
    rows = np.random.default_rng(0).uniform([80, -6, 0], [120, 6, 23], (LONG + 2, 3))
    means = [[*rows[i : i + LONG, :2].mean(axis=0), rows[i + LONG - 1, 2]] for i in range(3)]
    predicted = client.predict(rows[-3:], "daily", history=rows[:-3])
    np.testing.assert_allclose(predicted[:, 0], [*map(purity, means)], atol=2e-6)


@pytest.mark.full
def test_a_lab_value_may_have_a_long_history(client):
    rows = np.random.default_rng(0).uniform([80, -6, 0], [120, 6, 23], (LONG, 3))
    time = datetime(2026, 1, 5, tzinfo=UTC)
    receipt = client.observe(rows[-1], {"Purity": 0}, "daily", history=rows[:-1], time=time)
    assert receipt["features"]["Feed"] == pytest.approx(rows[:, 0].mean())


@pytest.mark.full
def test_onnx_gives_the_services_answers_or_none(server):
    onnxruntime = pytest.importorskip("onnxruntime")
    path = server.folder / "reactor.onnx"
    command(f"export reactor --models {server.folder / 'models'} --onnx {path}")
    rows = FRAME[INPUTS].to_numpy(np.float32)
    windows = np.stack([rows[i - WINDOW : i] for i in range(WINDOW, len(rows) + 1)])
    (found,) = onnxruntime.InferenceSession(path).run(None, {"features": windows})
    good = EXPECTED["Purity"].where(EXPECTED["quality"] == "good")
    np.testing.assert_allclose(found[:, 0], good[WINDOW - 1 :], atol=2e-6)
