"""`import` and `export` of models with several tensors, whole numbers, categories and horizons."""

import re
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from torch import nn

import sensorserve
from sensorserve.errors import SensorserveError
from sensorserve.registry.open import open_model
from tests.support import typed
from tests.support.commands import command, printed_rows
from tests.support.modules import Function

ROWS = {0: torch.export.Dim.DYNAMIC}
PUMP = (
    "import pump.pt2 --name m --input flow --input head --input kind --input starts --input "
    "vibration --output wear --output state --output next --category 'kind=fan,\"a,b\",007' "
    "--category state=calm,=rough --period 1m --missing 1"
)


@pytest.fixture(scope="module")
def pump_pt2(tmp_path_factory, device):
    path = tmp_path_factory.mktemp("pt2") / "pump.pt2"
    program = torch.export.export(typed.pump(), typed.pump_example(), dynamic_shapes=[ROWS] * 4)
    torch.export.save(program, path)
    return path


@pytest.fixture(autouse=True)
def in_a_new_folder(pump_pt2, tmp_path, monkeypatch):
    (tmp_path / "pump.pt2").symlink_to(pump_pt2)
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)


def served():
    return open_model(Path("models"), "m", None)


def save_pt2(module, args, kwargs=None, shapes=None):
    torch.export.save(torch.export.export(module, args, kwargs, dynamic_shapes=shapes), "m.pt2")


def onnx_answers(x):
    command("export m --onnx m.onnx")
    session = onnxruntime.InferenceSession("m.onnx", providers=["CPUExecutionProvider"])
    return session.run(["predictions"], {"features": x})[0]


def test_a_typed_pt2_is_imported_verified_and_exported():
    x = typed.pump_windows(16)
    expected = typed.pump_answers(x)
    np.savez("io.npz", inputs=x, outputs=expected)
    command(f"{PUMP} --verify io.npz")
    card = served().card
    assert (card.inputs[2].labels, card.period) == (["fan", "a,b", "007"], 60)
    assert (x[:, -1, 2] == 1).any()  # The index that equals the sentinel.
    x[0, -1, 2], x[1, -1, 2], x[2, -1, 2], x[3, -1, 3], x[4, 0, 4] = -1, 3, 0.5, 1, np.nan
    x[5, 0, :4] = np.nan, 1, 99, 0.5  # Only the latest row's count.
    expected[:5] = np.nan
    answers = onnx_answers(x)
    np.testing.assert_array_equal(answers[:, 1:], expected[:, 1:])
    np.testing.assert_allclose(answers[:, 0], expected[:, 0], atol=1e-5)


def test_verify_takes_labels_and_is_exact():
    x = typed.pump_windows(16)
    y = typed.pump_answers(x)
    inputs, outputs = x.astype(str), y.astype(str)
    inputs[..., 2] = np.array(["fan", "a,b", "007"])[x[..., 2].astype(int)]
    outputs[:, 1] = np.array(["calm", "=rough"])[y[:, 1].astype(int)]
    outputs[9, 2] = y[9, 2] + 1
    np.savez("io.npz", inputs=inputs, outputs=outputs)
    with pytest.raises(SensorserveError, match=f"row 9 it gives next = {y[9, 2]:.0f}, not"):
        command(f"{PUMP} --verify io.npz")


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--input-scale 1,1,2,1,1", "kind is a category, so give 1"),
        ("--input-mean 0,0,0,5,0", "starts holds whole numbers, so give 0"),
        ("--category other=a,b", "for an --input or --output"),
        ("--category flow=a,a", "all different"),
        ("--category kind=a", "given twice"),
    ],
)
def test_flags_that_do_not_fit_are_refused(flags, words):
    assert words in command(f"{PUMP} {flags}", fails=True)


def test_too_few_names_are_refused_with_the_flag():
    with pytest.raises(SensorserveError, match=r"2 \+ 1 \+ 1 \+ 1 `inputs`, and 2") as caught:
        command("import pump.pt2 --name m --input a --input b")
    assert "--input" in caught.value.hint


class Awkward(nn.Module):
    def forward(self, batch, unused, factor, *, shift, mode="plain"):
        y = batch["x"].sum(1) * factor + batch["n"] + shift[:, 0]
        return {"loss": y.mean(), "nothing": None, "y": y, "both": (y > 0, -y[:, None])}


def awkward_arguments(rows):
    batch = {"x": torch.randn(rows, 2), "n": torch.arange(rows)}
    return (batch, None, 2.5), {"shift": torch.randn(rows, 1), "mode": "other"}


@pytest.mark.parametrize("rows", [ROWS, None], ids=["dynamic", "fixed"])
def test_keywords_constants_dicts_and_scalar_results(rows):
    shapes = {"batch": {"x": rows, "n": rows}, "shift": rows}
    save_pt2(Awkward(), *awkward_arguments(3), dict.fromkeys(["unused", "factor", "mode"]) | shapes)
    command("import m.pt2 --name m")
    x = np.array([[1, 2, 3, 4], [-1, -2, 0, 0.5]] * 4)
    assert served().predictor(x).predictions.tolist() == [[14.5, 1, -14.5], [-7, 0, 7]] * 4


class Masked(nn.Module):
    def forward(self, batch):
        return (batch["x"].sum(2) * batch["mask"]).sum(1)


def test_a_padding_mask_is_one_input():
    batch = {"x": torch.randn(3, 4, 2), "mask": torch.ones(3, 4, dtype=torch.bool)}
    save_pt2(Masked(), (batch,), shapes=[{"x": ROWS, "mask": ROWS}])
    command("import m.pt2 --name m --input a --input b --input real")
    window = np.array([[[1.0, 10, 0], [2, 20, 1], [3, 30, 0], [4, 40, 1]]])
    assert served().predictor.predict_windows(window).predictions.tolist() == [[66]]


class Reshaping(Awkward):
    def forward(self, batch, unused, factor, *, shift, mode="plain"):
        return batch["x"].reshape(shift.shape[0], 1, 2).sum(1) + shift


def test_the_advice_on_exporting_works_for_several_tensors():
    args, kwargs = awkward_arguments(5)
    save_pt2(module := Reshaping(), args, kwargs)
    with pytest.raises(SensorserveError, match="Export it as") as caught:
        command("import m.pt2 --name m")
    call, rows = re.search(r"Export it as (.*), with rows = (\{.*?\})", str(caught.value)).groups()
    names = {"torch": torch, "module": module, "args": args, "kwargs": kwargs}
    torch.export.save(eval(call, names | {"rows": eval(rows)}), "m.pt2")
    command("import m.pt2 --name m")


def test_a_horizons_targets_are_named_and_scaled():
    example = torch.randn(24, 3, 2)
    save_pt2(Function(lambda x: x[:, 1:] * 2), (example,), shapes=[ROWS])
    x = np.random.default_rng(0).normal([1000, 5], [10, 1], (9, 3, 2)).astype("f")
    expected = (x[:, 1:] - [1000, 5]) / [10, 1] * 2 * [1, 100]
    np.savez("io.npz", inputs=x, outputs=expected)
    flags = "--input-mean 1000,5 --input-scale 10,1 --output-scale 1,100 --unit q=bar"
    command(f"import m.pt2 --name m --output p --output q {flags} --verify io.npz")
    card = served().card
    assert [(c.name, c.unit) for c in card.outputs[1:3]] == [("q+1", "bar"), ("p+2", None)]
    assert card.inputs[0].typical == pytest.approx(1000 + 10 * example[..., 0].median().item())
    assert -999 < card.inputs[0].min < 900 < 1100 < card.inputs[0].max
    np.testing.assert_allclose(onnx_answers(x), expected.reshape(9, 4), atol=1e-4)


@pytest.mark.full
def test_a_network_that_takes_nan_gets_it_after_calibration_and_in_onnx():
    save_pt2(Function(lambda x: x.nan_to_num(100).sum(1)), (torch.randn(3, 2),), shapes=[ROWS])
    a = np.arange(30.0)
    np.savetxt("rows.csv", np.c_[a, a, 2 * a], delimiter=",", header="x1,x2,y1", comments="")
    command("import m.pt2 --name m --no-fill-missing --missing -9 --calibrate rows.csv")
    x = np.array([[1, np.nan], [-9, 2], [np.nan, -9], [1, 2]], "f")
    for answers in (served().predictor(x.astype(float)).predictions, onnx_answers(x)):
        np.testing.assert_array_equal(answers[:, 0], [101, 102, np.nan, 3])


def test_a_classifier_is_calibrated_and_its_labels_stay_text(tmp_path):
    save_pt2(Function(lambda x: x.argmax(1)), (torch.randn(3, 2),), shapes=[ROWS])
    (tmp_path / "rows.csv").write_text("x1,x2,y\n" + "1,2,=b\n2,1,NA\n3,1,NA\n1,3,NA\n" * 6)
    flags = "--output y --category y=NA,=b --calibrate rows.csv"
    assert "75.0%" in command(f"import m.pt2 --name m {flags}")
    assert (served().card.margins, served().card.inputs[0].max) == (None, 3)
    assert [row["y"] for row in printed_rows("predict m rows.csv")[:2]] == ["'=b", "NA"]


@pytest.mark.full
def test_onnx_does_not_answer_a_negative_embedding_index():
    module = Function(lambda x, table: table(x[:, 0].long()), nn.Embedding(3, 1))
    sensorserve.save(module, torch.tensor([[0.0], [1], [2]]), "m")
    answers = onnx_answers(np.array([[2], [-1], [3]], "f"))[:, 0]
    np.testing.assert_array_equal(answers, [module(torch.tensor([[2.0]])).item(), np.nan, np.nan])
