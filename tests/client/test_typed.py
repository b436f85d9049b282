"""Categories travel as text and whole numbers stay exact, through `load` and `Client` alike."""

import numpy as np
import pandas as pd
import polars as pl
import pytest

import sensorserve
from sensorserve.client import InvalidRequestError
from sensorserve.client.values import category_indices
from sensorserve.model.card import Column, ModelCard
from tests.support.typed import KINDS, STATES, pump_answers, pump_windows, save_mill

PUMP = ["flow", "head", "kind", "starts", "vibration"]
COLUMNS = {"load": [1.0, 7.0, 2.0, 3.0], "kind": ["fan", "mill", "kiln", None]}
ROWS = [*map(list, zip(*COLUMNS.values(), strict=True))]


def as_objects(windows):
    objects = windows.astype(object)
    objects[..., 2] = np.array(KINDS, object)[windows[..., 2].astype(int)]
    objects[..., 3] = windows[..., 3].astype(int)
    return objects


def pump_rows(starts):
    others = {name: ["fan" if name == "kind" else 1] * len(starts) for name in PUMP}
    return others | {"starts": starts}


def test_rows_of_every_kind_give_labels(both):
    for rows in (
        *(ROWS, COLUMNS, np.array(ROWS, object), [*map(tuple, ROWS)]),
        [dict(zip(COLUMNS, row, strict=True)) for row in ROWS],
        np.array([(load, kind or "") for load, kind in ROWS], [("load", "f4"), ("kind", "U4")]),
        {name: pd.Series(values) for name, values in COLUMNS.items()},
        [row for _, row in pd.DataFrame(COLUMNS).iterrows()],
    ):
        answer = both(rows, "mill")
        assert (answer.dtype, answer[:2].tolist()) == (object, [[1, "calm"], [17, "rough"]])
        assert (np.isnan(answer[2:, 0].astype(float)).all(), [*answer[2:, 1]]) == (True, [None] * 2)
    assert both(ROWS[1], "mill").tolist() == [[17, "rough"]]
    assert both([], "mill").shape == (0, 2)


FRAMES = {
    **{f"pandas {t}": pd.DataFrame(COLUMNS).astype({"kind": t}) for t in (object, "string")},
    "pandas str": pd.DataFrame(COLUMNS).astype({"load": "Int64"}),
    "pandas Categorical": pd.DataFrame(COLUMNS).astype("category"),
    "Polars String": pl.DataFrame(COLUMNS),
    "Polars Categorical": pl.DataFrame(COLUMNS).cast({"kind": pl.Categorical}),
    "Polars Enum": pl.DataFrame(COLUMNS).cast({"kind": pl.Enum(["mill", "kiln", "fan"])}),
}


@pytest.mark.parametrize("frame", FRAMES.values(), ids=FRAMES)
def test_a_frames_unknown_label_spoils_only_its_row(both, frame):
    answer = both(frame, "mill")
    assert {name: [None if pd.isna(v) else v for v in answer[name]] for name in answer.columns} == {
        "wear": [1, 17, None, None],
        "state": ["calm", "rough", None, None],
        "quality": ["good", "good", "bad", "bad"],
        "flags": [None, None, "kind: unknown_category", "kind: missing"],
    }
    assert both(frame[2:], "mill")["state"].dtype == answer["state"].dtype
    assert both(frame[:0], "mill")["state"].dtype == answer["state"].dtype


def test_typed_windows_and_fleets_match_the_module(both):
    windows = pump_windows(90)
    wanted, objects = pump_answers(windows), as_objects(windows)
    answer = both(objects, "pump")
    np.testing.assert_allclose(answer[:, 0].astype(float), wanted[:, 0], atol=1e-5)
    assert answer[:, 1:].tolist() == [[STATES[int(i)], int(n)] for i, n in wanted[:, 1:]]
    assert ({*map(type, answer[:, 2])}, both(objects.tolist(), "pump").tolist()) == (
        {int},
        answer.tolist(),
    )
    columns = dict(zip(PUMP, objects.reshape(-1, 5).T.tolist(), strict=True))
    columns["unit"] = np.repeat(range(90), 4)
    for frame, dtype in (pd.DataFrame(columns), "Int64"), (pl.DataFrame(columns), pl.Int64):
        last = both(frame, "pump", asset_column="unit")[3::4]
        assert [[*last[name]] for name in ("wear", "state", "next")] == answer.T.tolist()
        assert last["next"].dtype == dtype


@pytest.mark.parametrize("labels", [["true", "false"], ["True", "False"], ["TRUE", "FALSE"]])
def test_truth_values_match_their_labels_in_any_case(labels):
    column = Column(name="on", mean=0, scale=1, type="category", labels=labels)
    card = ModelCard(inputs=[column], outputs=[Column(name="y", mean=0, scale=1)])
    for values in (pd.Series([False, True]), pl.Series([False, True]), [False, True]):
        assert [*category_indices(values, column, card, "rows")] == [1, 0]


def test_a_missing_whole_number_is_a_null(both):
    frame = pd.DataFrame(pump_rows(pd.array([20240001, None, 20240003], "Int64")))
    assert [*both(frame, "pump")["next"].fillna(0)] == [20240002, 0, 20240004]
    assert [*both(pd.DataFrame(pump_rows([True, False])), "pump")["next"]] == [2, 1]


@pytest.mark.parametrize("form", [dict, pd.DataFrame, pl.DataFrame])
@pytest.mark.parametrize(
    ("starts", "words"),
    [
        (np.int64([2**53 + 1]), "starts holds whole numbers"),
        ([-(2**53) - 1], "starts holds whole numbers"),
        ([1.5], "not 1.5"),
        (np.float32([20240001]), "as float32, which may have rounded it"),
    ],
    ids=["int64", "int", "fraction", "float32"],
)
def test_a_whole_number_is_never_rounded(both, form, starts, words):
    with pytest.raises(InvalidRequestError, match=words):
        both(form(pump_rows(starts)), "pump")


def test_a_code_is_never_taken_for_an_index(both):
    codes = {"load": [1, 2], "kind": [0, 1]}
    for rows in ([1, 0], np.ones((2, 2)), codes, pd.DataFrame(codes), pl.DataFrame(codes)):
        with pytest.raises(InvalidRequestError, match=r"kind holds codes.*'fan', 'mill'"):
            both(rows, "mill")
    assert both([[1, "fan"], [1, 0]], "mill")[:, 1].tolist() == ["calm", None]
    with pytest.raises(InvalidRequestError, match="load holds text"):
        both([["1", "fan"]], "mill")


def test_numbers_and_truth_values_match_labels_by_their_text(tmp_path):
    save_mill(tmp_path, kinds=[2, 0, True])
    model = sensorserve.load("mill", tmp_path)
    assert model.predict(np.array([[1.0, 2], [1, 0]]))[:, 0].tolist() == [1, 11]
    assert model.predict([[1, True], [1, "0"], [1, 1]])[:, 1].tolist() == ["rough", "calm", None]
    for frame in pd.DataFrame, pl.DataFrame:
        assert [*model.predict(frame({"load": [1, 1], "kind": [0, 2]}))["wear"]] == [11, 1]
        assert [*model.predict(frame({"load": [1], "kind": [True]}))["wear"]] == [21]


def test_an_observation_is_sent_as_text(fleet_client):
    *history, row = as_objects(pump_windows(1))[0].tolist()
    for kind in (KINDS[2], "newer"):
        row[2], measured = kind, {"state": np.str_("rough"), "next": np.int64(20240003)}
        fleet_client.observe(row, measured, "pump", kind, history=history)
        (stored,) = fleet_client.observations("pump", kind)
        assert stored["features"] == dict(zip(PUMP, row, strict=True))
        assert (stored["measured"], stored["history_rows"]) == (measured, 3)
