"""Ensembles from their libraries' files, and through each way of predicting."""

import json
import shutil
import sys

import numpy as np
import pytest
from lightgbm import LGBMClassifier, LGBMRegressor
from xgboost import XGBClassifier, XGBRegressor

import sensorserve
from sensorserve.errors import SensorserveError
from sensorserve.inference.result import UNCERTAIN
from sensorserve.model.format.file import read_card, read_model
from tests.convert.trees.cases import (
    BOOST,
    KINDS,
    LIGHT,
    assert_same_values,
    frame,
    grades,
    plant,
    readings_of,
    served,
)
from tests.support.commands import command, printed_rows
from tests.support.needs import ROOT
from tests.support.server import Server, altered, diagnosing_only

STATES = ["calm", "fair", "rough"]
WITHOUT_LIBRARIES = """
import sys
sys.modules.update(dict.fromkeys(["lightgbm", "sklearn", "treelite", "xgboost"]))
"""


def table(seed):
    rows, y = frame(seed=seed)
    return rows.rename(columns={"flow rate": "F"}), y


@pytest.fixture(scope="module")
def light():
    return LGBMRegressor(**LIGHT).fit(*table(0))


@pytest.fixture(scope="module")
def boost():
    rows, y = table(0)
    return XGBClassifier(**BOOST, enable_categorical=True).fit(rows, grades(y))


@pytest.fixture(scope="module")
def plain():
    return LGBMRegressor(**LIGHT).fit(*plant(gaps=False))


@pytest.fixture(scope="module")
def folder(tmp_path_factory, light, boost, plain):
    """Two models that are imported with --verify and --calibrate, and one that is saved."""
    folder, (rows, y) = tmp_path_factory.mktemp("trees"), table(1)
    light.booster_.save_model(folder / "wear.txt")
    boost.save_model(folder / "state.ubj")
    rows.assign(wear=y, state=np.array(STATES)[grades(y)]).to_csv(folder / "held.csv", index=False)
    inputs = rows.assign(kind=rows["kind"].cat.codes.replace(-1, np.nan)).to_numpy()
    for name, file, known, flags in (
        ("wear", "wear.txt", light.predict(rows), ""),
        ("state", "state.ubj", boost.predict_proba(rows), f"--category state={','.join(STATES)}"),
    ):
        np.savez(folder / "io.npz", inputs=inputs, outputs=known)
        command(
            f"import {folder / file} --name {name} --models {folder}/models --output {name} "
            f"{flags} --verify {folder}/io.npz --calibrate {folder}/held.csv"
        )
    sensorserve.save(plain, plant(gaps=False)[0], "plain", folder / "models")
    return folder


@pytest.fixture(scope="module")
def server(folder):
    with Server(folder, command=altered(WITHOUT_LIBRARIES + diagnosing_only("relu"))) as server:
        yield server


@pytest.fixture(scope="module")
def edges(light):
    """Rows on and just above each of LightGBM's thresholds, which float32 cannot tell apart."""
    splits = light.booster_.trees_to_dataframe().query("decision_type == '<='")
    splits = splits[splits["threshold"] < 1e9]
    rows = table(2)[0].iloc[np.arange(len(splits)).repeat(2)].reset_index(drop=True)
    for i, (name, limit) in enumerate(
        zip(splits["split_feature"], splits["threshold"], strict=True)
    ):
        rows.loc[[2 * i, 2 * i + 1], name] = limit, np.nextafter(limit, np.inf)
    answers = light.predict(rows)
    assert (np.abs(answers[::2] - answers[1::2]) > 1e-3).sum() >= 5
    return rows, answers


def as_lists(rows):
    return rows.astype(object).where(rows.notna(), None).to_numpy().tolist()


def test_readings_on_thresholds_are_never_rounded(folder, server, edges):
    rows, answers = edges
    rows.to_csv(folder / "edges.csv", index=False)
    found = {}
    for part in (rows, rows.dropna()):  # Only the second takes the fused call.
        answer = server.predict(as_lists(part), "/models/wear/predict").raise_for_status().json()
        assert_same_values(np.array(answer["predictions"]), answers[part.index])
        texts = ["" if v is None else str(v) for row in as_lists(part) for v in row]
        tensor = {"name": "features", "datatype": "BYTES", "shape": part.shape, "data": texts}
        answer = server.post("/v2/models/wear/infer", json={"inputs": [tensor]}).json()
        assert_same_values(np.array(answer["outputs"][0]["data"]), answers[part.index])
    with sensorserve.Client(server.url) as client:
        found["client"] = client.predict(rows, model="wear")["wear"]
    found["load"] = sensorserve.load("wear", folder / "models").predict(rows)["wear"]
    for place in (f"--models {folder}/models", f"--url {server.url}"):
        printed = printed_rows(f"predict wear {folder}/edges.csv {place}")
        found[place] = [float(row["wear"]) for row in printed]
    for values in found.values():
        assert_same_values(np.array(values), answers)


def test_nor_are_they_in_a_matrix_of_numbers(server, plain):
    rows = plant(64, gaps=False)[0].repeat(2, axis=0)
    splits = plain.booster_.trees_to_dataframe().query("split_feature == 'Column_1'")
    limit = splits["threshold"].iloc[0]
    rows[:, 1] = [limit, np.nextafter(limit, np.inf)] * 64
    answers = plain.predict(rows)
    assert (np.abs(answers[::2] - answers[1::2]) > 1e-3).sum() >= 5
    assert server.get("/v2/models/plain").json()["inputs"][0]["datatype"] == "FP64"
    tensor = {"name": "features", "datatype": "FP64", "shape": rows.shape, "data": rows.tolist()}
    found = [
        server.post("/v2/models/plain/infer", json={"inputs": [tensor]}).json()["outputs"][0][
            "data"
        ],
        server.predict(rows.tolist(), "/models/plain/predict").json()["predictions"],
    ]
    with sensorserve.Client(server.url) as client:
        found.append(client.predict(rows, "plain"))
    for values in found:
        assert_same_values(np.array(values), answers)


def test_contributions_and_lab_values(server, light):
    rows = table(3)[0][:12]
    body = {"features": as_lists(rows), "explain": True, "intervals": True, "asset": "a"}
    answer = server.post("/models/wear/predict", json=body).raise_for_status().json()
    total = np.sum(answer["contributions"], axis=2) + answer["baseline"]
    np.testing.assert_allclose(total[:, 0], light.predict(rows), rtol=1e-5)
    assert (np.array(answer["lower"]) < total).all()
    complete = table(3)[0].dropna()[:8]
    for hour, (row, value) in enumerate(
        zip(as_lists(complete), light.predict(complete), strict=True)
    ):
        lab = {"features": row, "measured": {"wear": value + 0.5}, "asset": "a"}
        lab["time"] = f"2025-01-01T0{hour}:00Z"
        server.post("/models/wear/observations", json=lab).raise_for_status()
    answer = server.post("/models/wear/predict", json=body).raise_for_status().json()
    assert_same_values(np.array(answer["raw"]), light.predict(rows))
    assert (np.array(answer["predictions"]) > np.array(answer["raw"]) + 0.1).all()


def test_a_classifier_is_measured_by_its_class(folder, server, boost):
    rows, y = table(1)
    right = (boost.predict(rows) == grades(y)).mean()
    assert read_card(folder / "models/state/1.safetensors").accuracy.share_right == {"state": right}
    report = command(f"evaluate state {folder}/held.csv --models {folder}/models")
    assert f"{right:.1%}" in report
    lab, route = {"features": as_lists(rows.dropna())[0]}, "/models/state/observations"
    server.post(route, json=lab | {"measured": {"state": "fair"}}).raise_for_status()
    assert "probability" in server.post(route, json=lab | {"measured": {"state_fair": 1}}).text
    answer = server.predict(as_lists(rows), "/models/state/predict").json()["predictions"]
    assert [row[3] for row in answer] == [STATES[i] for i in boost.predict(rows)]
    assert_same_values(np.array([row[:3] for row in answer]), boost.predict_proba(rows))


def test_a_negative_class_is_printed_as_it_is_and_a_formula_is_not(tmp_path):
    (rows, y), labels = table(0), np.array(["-1", "1", "-1+A1"])
    fitted = LGBMClassifier(**LIGHT).fit(rows, labels[grades(y)])
    sensorserve.save(fitted, rows, "m", tmp_path, outputs=["state"])
    rows.to_csv(tmp_path / "rows.csv", index=False)
    printed = printed_rows(f"predict m {tmp_path}/rows.csv --models {tmp_path}")
    assert {row["state"] for row in printed} == {"-1", "1", "'-1+A1"}


def test_trees_cannot_be_exported(folder):
    with pytest.raises(SensorserveError, match="has trees"):
        command(f"export wear --models {folder}/models --onnx {folder}/wear.onnx")


def imported(path, flags=""):
    command(f"import {path} --name m --models {path.parent} {flags}")
    return served(path.parent / "m/1.safetensors")


def test_lightgbms_file_gives_its_names_labels_and_ranges(light, tmp_path):
    text = light.booster_.model_to_string().replace("\n", "\r\n")
    (tmp_path / "model.lgb").write_bytes(text.encode())
    predictor, rows = imported(tmp_path / "model.lgb"), table(0)[0]
    flow, kind, *_ = predictor.card.inputs
    assert (flow.name, flow.min, flow.max) == ("F", rows["F"].min(), rows["F"].max())
    assert kind.labels == KINDS
    assert_same_values(
        predictor(readings_of(rows, predictor.card)).predictions, light.predict(rows)
    )


def test_ordered_categories_in_a_file_must_be_named(tmp_path):
    rows, y = frame(ordered=True)
    (fitted := LGBMRegressor(**LIGHT).fit(rows, y)).booster_.save_model(path := tmp_path / "m.txt")
    with pytest.raises(SensorserveError, match="not kept which inputs") as refusal:
        imported(path)
    assert "--category" in refusal.value.hint
    flags = f"--input F --input kind --input P --input T --category kind={','.join(sorted(KINDS))}"
    predictor = imported(path, flags)
    assert_same_values(
        predictor(readings_of(rows, predictor.card)).predictions, fitted.predict(rows)
    )


@pytest.mark.parametrize("first_unit", [0, 1])
def test_labels_are_not_given_to_another_input_that_holds_codes(first_unit, tmp_path):
    rows, y = frame(labels=[1, 2, 3], ordered=True)
    rows["P"] = np.arange(600) % 3 + first_unit
    fitted = LGBMRegressor(**LIGHT).fit(rows, y + rows["P"], categorical_feature=["P"])
    fitted.booster_.save_model(path := tmp_path / "m.txt")
    with pytest.raises(SensorserveError, match="not kept which inputs"):
        imported(path)
    flags = "--input F --input kind --input P --input T --category kind=1,2,3 --category P=a,b,c,d"
    predictor = imported(path, flags)
    readings = rows.assign(kind=rows["kind"].cat.codes.replace(-1, np.nan)).to_numpy()
    assert_same_values(predictor(readings).predictions, fitted.predict(rows))


def test_an_xgboost_estimators_file_stops_early_and_has_no_upper_limits(tmp_path):
    (x, y), (held, _) = plant(), plant(seed=1)
    x[:, 1] *= 1e6  # Beyond what an input that is not described may hold.
    fitted = XGBRegressor(early_stopping_rounds=2, n_jobs=1)
    fitted.fit(x, y, eval_set=[(held, y)], verbose=False).save_model(tmp_path / "m.json")
    predictor = imported(tmp_path / "m.json")
    assert {(c.min, c.max) for c in predictor.card.inputs} == {(-998, None)}
    assert_same_values(predictor(x).predictions, fitted.predict(x))


def test_a_sentinel_that_xgboosts_file_has_lost_is_not_a_good_reading(tmp_path):
    x, y = plant()
    x = np.nan_to_num(x, nan=-999)
    XGBRegressor(**BOOST, missing=-999).fit(x, y).save_model(tmp_path / "m.json")
    assert (imported(tmp_path / "m.json")(x).quality == (x[:, 2] == -999) * UNCERTAIN).all()


@pytest.mark.parametrize("name", ["wear.txt", "state.ubj"])
def test_a_file_that_is_cut_short_is_refused(folder, name, tmp_path):
    content = (folder / name).read_bytes()
    (tmp_path / name).write_bytes(content[: len(content) // 2])
    with pytest.raises(SensorserveError, match=f"{name} cannot be served"):
        imported(tmp_path / name)


def test_a_damaged_tree_is_refused_and_does_not_abort(folder, tmp_path):
    (tmp_path / "m.txt").write_text((folder / "wear.txt").read_text().replace("\nleft_", "\n", 1))
    with pytest.raises(SensorserveError, match="should contain left_child"):
        imported(tmp_path / "m.txt")


def test_a_name_survives_json_that_python_has_rewritten(tmp_path):
    (x, y), names = plant(), ["Température", "P", "T"]
    booster = XGBRegressor(**BOOST).fit(x, y).get_booster()
    booster.feature_names = names
    (tmp_path / "m.json").write_text(json.dumps(json.loads(booster.save_raw("json")), indent=1))
    assert imported(tmp_path / "m.json").inputs == names


@pytest.mark.parametrize(("absent", "advice"), [("lightgbm",) * 2, ("treelite", "trees")])
def test_nothing_is_imported_unchecked(folder, tmp_path, monkeypatch, absent, advice):
    monkeypatch.setitem(sys.modules, absent, None)
    with pytest.raises(SensorserveError, match=f"pip install .*{advice}"):
        imported(shutil.copy(folder / "wear.txt", tmp_path / "m.txt"))


@pytest.mark.parametrize(("name", "dtype"), [("lightgbm", "float64"), ("xgboost", "float32")])
def test_a_frozen_file_keeps_its_librarys_answers(name, dtype):
    path = ROOT / f"tests/fixtures/model-format-3-{name}.safetensors"
    predictor, network = served(path), read_model(path).network
    assert (predictor.card.input_dtype, network.inputs.isnan().any()) == (dtype, True)
    result = predictor(network.inputs.double().numpy())
    assert_same_values(result.predictions, network.outputs.numpy())
