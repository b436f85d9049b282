"""Every way of calling a model follows the same rules: for runs, the live version and options."""

import io
from datetime import datetime, timedelta

import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch
from msgspec.structs import replace

import sensorserve
from sensorserve.cli.fleets import refuse_other_assets, several_assets
from sensorserve.cli.reading import for_models, read_files
from sensorserve.client import InvalidRequestError
from sensorserve.model.format.file import Model, read_model
from sensorserve.registry.folder import add_version
from sensorserve.tables.errors import TableError
from sensorserve.tables.options import ReadOptions
from sensorserve.tables.reshape.concat import combine
from tests.support.server import SENSORSERVE, Server, run

SHORT, FULL = ("uncertain", "short_history"), ("good", None)
# The minutes of the rows, each row's quality and flags, and the mean of its window.
RUNS = {
    "a gap among three rows": ([0, 1, 4], [SHORT] * 3, [0, 1, 12]),
    "a run among gaps": (
        [0, 1, 2, 500, 1000],
        [SHORT, SHORT, FULL, SHORT, SHORT],
        [0, 1, 3, 1500, 3000],
    ),
}


class Mean(torch.nn.Module):
    def forward(self, rows):
        return rows.mean(dim=1).reshape(-1, 1)


@pytest.fixture(scope="module")
def server(tmp_path_factory, device):
    """`mean3` has a window of 3 minutes. Version 2 of `pump` is held back for its added input."""
    folder = tmp_path_factory.mktemp("one-rule")
    saved = read_model(sensorserve.save(Mean(), torch.randn(5, 3, 1), "x", folder, ["a"], ["y"]))
    add_version(folder / "models", "mean3", Model(saved.network, replace(saved.card, period=60)))
    for inputs in ("ab", "abc"):
        example = torch.randn(5, len(inputs))
        sensorserve.save(Mean(), example, "pump", folder / "models", [*inputs], ["y"])
    (folder / "pump.csv").write_text("a,b,c,y\n" + "1,3,50,2\n2,4,60,3\n" * 10)
    with Server(folder) as server:
        yield server


@pytest.fixture(scope="module", params=["Client", "load"])
def predict(request, server):
    if request.param == "load":
        models = {n: sensorserve.load(n, server.folder / "models") for n in ("mean3", "pump")}
        yield lambda rows, model, **options: models[model].predict(rows, **options)
    else:
        with sensorserve.Client(server.url) as client:
            yield client.predict


def command(server, *words, check=True):
    return run(*SENSORSERVE, *words, cwd=server.folder, check=check)


def rows_at(minutes):
    times = [datetime(2026, 1, 5) + timedelta(minutes=minute) for minute in minutes]
    return {"time": times, "a": [3.0 * minute for minute in minutes]}


def assert_answers(answer, verdicts, means):
    flags = [None if pd.isna(text) else text for text in answer["flags"]]
    assert list(zip(answer["quality"], flags, strict=True)) == verdicts
    np.testing.assert_allclose(answer["y"], means, rtol=1e-6)


@pytest.mark.parametrize("frame", [pd.DataFrame, pl.DataFrame], ids=["pandas", "Polars"])
@pytest.mark.parametrize(("minutes", "verdicts", "means"), RUNS.values(), ids=RUNS)
def test_a_frames_runs_go_by_the_models_period(predict, frame, minutes, verdicts, means):
    assert_answers(predict(frame(rows_at(minutes)), "mean3"), verdicts, means)
    for cut in range(1, len(minutes)):
        history, rows = frame(rows_at(minutes[:cut])), frame(rows_at(minutes[cut:]))
        assert_answers(predict(rows, "mean3", history=history), verdicts[cut:], means[cut:])


def test_an_arrays_history_is_the_last_run_of_a_frame(predict):
    history = pl.DataFrame(rows_at([0, 1, 4]))
    assert predict([[15.0]], "mean3", history=history) == pytest.approx((12 + 12 + 15) / 3)


@pytest.mark.parametrize("remote", [False, True], ids=["folder", "url"])
@pytest.mark.parametrize(("minutes", "verdicts", "means"), RUNS.values(), ids=RUNS)
def test_a_files_runs_go_by_the_models_period(server, remote, minutes, verdicts, means):
    pl.DataFrame(rows_at(minutes)).write_csv(server.folder / "rows.csv")
    done = command(server, "predict", "mean3", "rows.csv", *["--url", server.url] * remote)
    assert_answers(pl.read_csv(io.StringIO(done.stdout)), verdicts, means)


def read_for_mean3(server, path, **flags):
    card = read_model(server.folder / "models" / "mean3" / "1.safetensors").card
    options = for_models(ReadOptions(**flags), card)
    return combine(read_files([path], options)), card, options


@pytest.mark.parametrize(
    "ids", [("1.1", "1.2"), ("1", "spare"), ("89014103211118510720", "89014103211118510721")]
)
def test_a_file_whose_ids_look_like_numbers_is_a_fleet(server, tmp_path, ids):
    (path := tmp_path / "ids.csv").write_text("engine,a\n" + "".join(f"{i},1\n" * 3 for i in ids))
    assert "'engine'" in str(several_assets(*read_for_mean3(server, path)))


@pytest.mark.parametrize(
    ("counts", "cause"),
    [({"cycles": [4, 3, 2, 1]}, "counts down"), ({"cycle": [1, 1, 2, 2]}, "repeats within")],
)
def test_a_files_count_that_cannot_order_its_rows_is_refused(server, tmp_path, counts, cause):
    pl.DataFrame(counts | {"engine": "A", "a": 1}).write_csv(path := tmp_path / "counts.csv")
    assert cause in str(several_assets(*read_for_mean3(server, path, asset_column="engine")))


def test_a_files_truth_values_are_no_ids(server, tmp_path):
    columns = rows_at(range(6)) | {"compressor": [True] * 3 + [False] * 3}
    pl.DataFrame(columns).write_csv(path := tmp_path / "state.csv")
    assert several_assets(*read_for_mean3(server, path)) is None


@pytest.mark.parametrize("column", [None, "engine"])
def test_a_files_other_assets_do_not_get_one_assets_correction(server, tmp_path, column):
    def check(ids, asset):
        pl.DataFrame({"engine": ids, "a": 1}).write_csv(path := tmp_path / "rows.csv")
        history, card, options = read_for_mean3(server, path, asset_column=column)
        refuse_other_assets(history.table, card, options, asset)

    for ids in (["A", "B"], ["B"]):
        with pytest.raises(TableError, match="--asset is 'A', but"):
            check(ids, "A")
    check([7], "kiln-7")


def test_predict_refuses_one_asset_for_a_fleet(server):
    (server.folder / "two.csv").write_text("engine,a,b\nA,1,1\nB,1,1\n")
    flags = "--url", server.url, "--asset", "A"
    done = command(server, "predict", "pump", "two.csv", *flags, check=False)
    assert (done.stdout, "--asset is 'A', but" in done.stderr) == ("", True)


def test_the_service_and_python_take_the_live_version(server, predict):
    assert server.get("/models/pump").json()["version"] == "1"
    assert predict({"a": 1, "b": 3, "c": 50}, "pump") == 2


def test_predict_takes_the_live_version(server):
    printed = command(server, "predict", "pump", "pump.csv").stdout
    assert pl.read_csv(io.StringIO(printed))["y"].to_list() == [2, 3] * 10


def test_evaluate_takes_the_live_version(server):
    default, first = (
        command(server, "evaluate", "pump", "pump.csv", *flags).stdout
        for flags in ([], ["--version", "1"])
    )
    assert default == first


def test_export_takes_the_live_version(server):
    onnxruntime = pytest.importorskip("onnxruntime")
    command(server, "export", "pump", "--onnx", "pump.onnx")
    (features,) = onnxruntime.InferenceSession(server.folder / "pump.onnx").get_inputs()
    assert features.shape[-1] == 2


@pytest.mark.parametrize("rows", [[[1, 3]], []], ids=["one row", "no rows"])
@pytest.mark.parametrize(
    ("option", "cause"),
    [("intervals", "pump has no calibrated intervals"), ("check_sensors", "pump has no limits")],
    ids=["intervals", "check_sensors"],
)
def test_an_option_that_a_saved_model_lacks_has_one_message(server, predict, rows, option, cause):
    refusal = server.post("/models/pump/predict", json={"features": [1, 3], option: True})
    message = refusal.json()["detail"][0]["msg"]
    assert (refusal.status_code, cause in message, "was imported" in message) == (422, True, False)
    with pytest.raises(InvalidRequestError) as caught:
        predict(rows, "pump", **{option: True})
    assert str(caught.value).endswith(message)
