"""The clients and `load` give the same answers as the command, against a real service."""

import asyncio
import io
import sys
from collections import namedtuple
from datetime import UTC, datetime, timedelta

import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch
from msgspec.structs import replace
from polars.testing import assert_frame_equal

import sensorserve
from sensorserve import client as errors
from sensorserve.model.format.file import Model, read_model
from sensorserve.registry.folder import add_version
from tests.support.models import small_model
from tests.support.needs import ROOT
from tests.support.server import INPUTS, KEY, READING, SENSORSERVE, Server, eventually, run

START = datetime(2026, 1, 5)
LIMITS = {"SENSORSERVE_MAX_ROWS": 50, "SENSORSERVE_MAX_BODY_BYTES": 4000}


@pytest.fixture(scope="module")
def server(tmp_path_factory, device):
    folder = tmp_path_factory.mktemp("client")
    add_version(folder / "models", "turbine", read_model(ROOT / "models/turbine/1.safetensors"))
    module = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(8, 1))
    saved = read_model(sensorserve.save(module, torch.randn(8, 4, 2), "x", folder, [*"ab"], ["y"]))
    add_version(folder / "models", "kiln", Model(saved.network, replace(saved.card, period=60)))
    with Server(folder, env=LIMITS | {"SENSORSERVE_API_KEY": KEY}, key=KEY) as server:
        yield server


@pytest.fixture(scope="module")
def client(server):
    with sensorserve.Client(server.url, KEY) as client:
        yield client


@pytest.fixture(scope="module")
def loaded(server):
    return {name: sensorserve.load(name, server.folder / "models") for name in ("turbine", "kiln")}


@pytest.fixture(params=["sync", "async", "load"])
def predict(request, server, client, loaded):
    async def ask(rows, model, **options):
        async with sensorserve.AsyncClient(server.url, KEY) as client:
            return await client.predict(rows, model, **options)

    return {
        "sync": client.predict,
        "async": lambda rows, model, **options: asyncio.run(ask(rows, model, **options)),
        "load": lambda rows, model, **options: loaded[model].predict(rows, **options),
    }[request.param]


def minutes(steps):
    return [START + timedelta(minutes=int(step)) for step in steps]


@pytest.fixture(scope="module")
def frames():
    random = np.random.default_rng(0)
    turbine = READING * random.normal(1, 0.004, (1200, 9))
    turbine[random.random(turbine.shape) < 0.02], turbine[7] = np.nan, np.nan
    columns = {"when": minutes(range(1200)), "note": ["x"] * 1200}
    columns |= dict(zip(INPUTS[::-1], turbine.T[::-1], strict=True))
    steps = random.permutation([*range(130), *range(140, 200)])  # Out of order, with a gap.
    kiln = {"b": random.normal(size=190), "when": minutes(steps), "a": random.normal(size=190)}
    return {"turbine": pl.DataFrame(columns, nan_to_null=True), "kiln": pl.DataFrame(kiln)}


@pytest.fixture(scope="module")
def printed(server, frames):
    found = {}
    for name, frame in frames.items():
        frame.write_parquet(path := server.folder / f"{name}.parquet")
        text = run(*SENSORSERVE, "predict", name, path, cwd=server.folder).stdout
        found[name] = pl.read_csv(io.StringIO(text), try_parse_dates=True).cast(
            {pl.Float64: pl.Float32}
        )
    return found


@pytest.mark.parametrize("name", ["turbine", "kiln"])
def test_a_frame_gives_the_commands_columns_and_bits(predict, frames, printed, name):
    options = {"intervals": name == "turbine"}
    assert_frame_equal(predict(frames[name], name, **options), printed[name], check_exact=True)
    given = pd.DataFrame(frames[name].to_dict(as_series=False)).set_axis(
        frames[name]["when"].rank()
    )
    found = predict(given, name, **options)
    assert found.index.equals(given.index)
    assert list(found) == printed[name].columns
    for column in printed[name]:
        assert [None if pd.isna(v) else v for v in found[column.name]] == column.to_list()


def test_times_may_be_an_index_text_or_in_a_zone(predict, frames, printed):
    given = pd.DataFrame(frames["kiln"].to_dict(as_series=False))
    zoned = given.assign(when=given["when"].dt.tz_localize("Asia/Tokyo"))
    for frame in (given.set_index("when"), given.astype({"when": str}), zoned):
        np.testing.assert_array_equal(predict(frame, "kiln")["y"], printed["kiln"]["y"])
    assert printed["kiln"]["flags"].to_list().count("short_history") == 6


def test_history_joins_the_rows_unless_there_is_a_gap(predict, frames, printed):
    frame, wanted = frames["kiln"].sort("when"), printed["kiln"].sort("when")
    for cut in (2, 60, 130):
        assert_frame_equal(predict(frame[cut:], "kiln", history=frame[:cut]), wanted[cut:])
    rows = frame.select("a", "b").to_numpy()[:130]
    for cut in (0, 2, 60):
        found = predict(rows[cut:], "kiln", history=rows[:cut])
        np.testing.assert_array_equal(found[:, 0], wanted["y"][cut:130])


def test_a_history_frame_goes_by_its_times_whatever_they_are_called(predict, frames, printed):
    frame, wanted = frames["kiln"].sort("when"), printed["kiln"].sort("when")
    earlier = frame[:60].reverse().rename({"when": "Timestamp"})
    assert_frame_equal(predict(frame[60:], "kiln", history=earlier), wanted[60:])
    assert predict(frame[70:], "kiln", history=earlier)["flags"][0] == "short_history"
    found = predict(frame[60:130].select("a", "b").to_numpy(), "kiln", history=earlier)
    np.testing.assert_array_equal(found[:, 0], wanted["y"][60:130])
    elapsed = pd.DataFrame(frame.to_dict(as_series=False))
    elapsed = elapsed.set_index(elapsed.pop("when") - START)[::-1]
    np.testing.assert_array_equal(predict(elapsed, "kiln")["y"][::-1], wanted["y"])


def test_the_rows_of_a_history_may_fall_among_the_frames(predict, frames, printed):
    rows, history = frames["kiln"][:70], frames["kiln"][70:]
    assert_frame_equal(predict(rows, "kiln", history=history), printed["kiln"][:70])


def test_an_array_is_the_history_of_a_frames_first_run(predict, frames, printed):
    frame, wanted = frames["kiln"].sort("when"), printed["kiln"].sort("when")
    history = frame[:60].select("a", "b").to_numpy()
    assert_frame_equal(predict(frame[60:], "kiln", history=history), wanted[60:])


def test_every_kind_of_row_gives_the_same_array(predict, server, caplog):
    row = [None, *READING[1:]]
    wanted = np.float32(server.predict(row).json()["predictions"])
    named = dict(reversed([*zip(INPUTS, row, strict=True)]))
    for rows in (
        *(row, [row], named, [named], np.array(row, float), [[pd.NA, *READING[1:]]]),
        pd.Series(named),
        {key: [value] for key, value in named.items()},
        [namedtuple("Row", named)(**named)],
        np.array([tuple(named.values())], [(name, float) for name in named]),
        np.ma.masked_equal([READING], READING[0]),
        {k: np.ma.masked_equal([v], READING[0]) for k, v in zip(INPUTS, READING, strict=True)},
    ):
        np.testing.assert_array_equal(predict(rows, "turbine"), wanted, strict=True)
    middle, lower, upper = predict([row], "turbine", intervals=True)
    assert ((lower < middle) & (middle == wanted) & (middle < upper)).all()
    assert predict([], "turbine").shape == (0, 2)


def test_an_array_that_hides_doubtful_rows_says_so_once(server, caplog):
    with sensorserve.Client(server.url, KEY) as client:
        for row in (READING, [None, *READING[1:]], [None] * 9):
            client.predict(row)
    assert caplog.text.count("uncertain or bad") == 1


def test_an_empty_frame(predict, frames):
    for name, frame in frames.items():
        assert predict(frame.clear(), name).columns[-2:] == ["quality", "flags"]


def test_bad_rows_get_their_cause(predict, frames):
    turbine, kiln = frames["turbine"], frames["kiln"]
    for rows, name, words in (
        (turbine.drop("AT"), "turbine", "no column 'AT'"),
        (turbine.rename({"AT": "AT (°F)"}), "turbine", "AT in °F, but the model takes °C"),
        (turbine.cast({"AT": pl.String}), "turbine", "'AT' holds String"),
        (pd.DataFrame([[*READING, 1]], columns=[*INPUTS, "AT"]), "turbine", "more than one"),
        (pd.DataFrame([READING]), "turbine", "no column 'AT'"),
        (turbine.lazy(), "turbine", "collected"),
        ([READING[1:]], "turbine", r"shape \(1, 8\)"),
        ([READING, READING[1:]], "turbine", "all of one length"),
        ([["1", *READING[1:]]], "turbine", "text"),
        ([{"AT": 1}], "turbine", "lacks 'AP'"),
        ({"a": pd.Series([1, 2]), "b": pd.Series([1, 2], [1, 0])}, "kiln", "differ in index"),
        (pl.concat([kiln] * 3), "kiln", "share their timestamp.* one asset's rows"),
        (kiln.sort("when").gather_every(5), "kiln", r"every 5m.*every 1m\. Give one"),
    ):
        with pytest.raises(errors.InvalidRequestError, match=words):
            predict(rows, name)
    with pytest.raises(errors.InvalidRequestError, match="no calibrated intervals"):
        predict(kiln, "kiln", intervals=True)


def test_lab_values_are_stored_applied_listed_and_withdrawn(client, frames):
    raw, when = client.predict(READING), datetime(2026, 1, 5, tzinfo=UTC)
    receipt = client.observe(READING, {"NOX": raw[0, 1] + 2}, asset="a/b ü", time=when, id="../1?")
    assert receipt["applied"]
    assert client.predict(READING, asset="a/b ü")[0, 1] > raw[0, 1]
    with pytest.raises(errors.ConflictError):
        client.observe(READING, {"NOX": 1}, id="../1?")
    with pytest.raises(errors.InvalidRequestError, match="SO2"):
        client.observe(READING, {"SO2": 1})
    assert [each["id"] for each in client.observations(asset="a/b ü", start=when)] == ["../1?"]
    assert client.withdraw("../1?")["measured"] == receipt["measured"]
    assert client.observations() == []
    kiln = frames["kiln"].sort("when").with_columns(pl.col("when").dt.replace_time_zone("UTC"))
    receipt = client.observe(kiln[3], {"y": 0}, "kiln", history=kiln[:3].reverse())
    assert (receipt["history_rows"], receipt["time"]) == (3, "2026-01-05T00:03:00Z")
    assert not client.observe(kiln[9], {"y": 0}, "kiln", history=kiln[:3])["applied"]


def test_errors_have_types(server, client):
    with pytest.raises(errors.NotFoundError, match="no version '7'") as caught:
        client.predict(READING, version=7)
    assert (caught.value.status, bool(caught.value.request_id)) == (404, True)
    with sensorserve.Client(server.url, "wrong") as other, pytest.raises(errors.AccessError):
        other.describe()
    with pytest.raises(errors.InvalidRequestError, match="must be like"):
        sensorserve.Client("127.0.0.1:8000")


def test_it_follows_a_version_that_is_deleted(server, client):
    paths = [add_version(server.folder / "models", "pump", small_model(seed=s)) for s in (0, 1)]
    first = sensorserve.load("pump", server.folder / "models", 1).predict([1, 2])
    eventually(lambda: server.get("/models/pump").json().get("version") == "2")
    assert client.predict([1, 2], "pump") != first
    paths[1].unlink()
    eventually(lambda: client.predict([1, 2], "pump") == first)


def test_importing_it_loads_nothing_heavy():
    code = "import sys, sensorserve; sensorserve.Client; print(*sys.modules)"
    heavy = {"torch", "fastapi", "starlette", "pydantic", "polars", "pandas", "asyncio"}
    assert heavy.isdisjoint(run(sys.executable, "-c", code).stdout.split())
