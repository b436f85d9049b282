"""`import` of a .pt2, --verify and --calibrate, and `export`. The commands run in this process."""

import json

import numpy as np
import onnxruntime
import pytest
import torch
from torch import nn
from typer.testing import CliRunner

from sensorserve.cli import app
from sensorserve.convert.from_state_dict import read_state_dict
from sensorserve.errors import SensorserveError
from sensorserve.model.format.file import read_card
from sensorserve.registry.folder import add_version
from sensorserve.registry.open import open_model
from tests.support import commands, modules
from tests.support.modules import Function

pytestmark = pytest.mark.usefixtures("in_a_new_folder", "each_regressor_traced_once")
ANY_ROWS = ({0: torch.export.Dim.DYNAMIC},)


@pytest.fixture
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)


def command(words):
    result = CliRunner().invoke(app, words.split(), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def served(tmp_path):
    return open_model(tmp_path / "models", "m", None)


def save_pt2(module, x, shapes=None):
    torch.export.save(torch.export.export(module, (x,), dynamic_shapes=shapes), "m.pt2")


@pytest.mark.parametrize(("rows", "shapes"), [(3, ANY_ROWS), (1, None)], ids=["dynamic", "fixed"])
def test_a_pt2_is_served_with_its_scaling(tmp_path, rows, shapes):
    module = modules.as_if_trained(modules.classifier(2, 5, 3))
    save_pt2(module, torch.randn(rows, 2), shapes)
    command("import m.pt2 --name m --input a --input b --input-mean 10,20 --input-scale 2,4")
    x = torch.randn(7, 2)
    found = served(tmp_path).predictor(x.double().numpy() * [2, 4] + [10, 20]).predictions
    np.testing.assert_allclose(found, module(x).detach(), atol=1e-6)


UNFIT = {
    "fails for 2 rows.*dynamic_shapes": lambda: Function(lambda x: x.reshape(5, 3, 1).sum(1)),
    "random": lambda: nn.Sequential(nn.Linear(3, 3), nn.Dropout()),
    "keeps state": lambda: nn.BatchNorm1d(3),
}


@pytest.mark.parametrize("words", UNFIT)
def test_a_pt2_that_cannot_be_served_says_how_to_export(words):
    save_pt2(UNFIT[words](), torch.randn(5, 3))
    with pytest.raises(SensorserveError, match=f"{words}"):
        command("import m.pt2 --name m")


def mlp(*after, activation=nn.ReLU):
    return nn.Sequential(nn.Linear(3, 3), activation(), nn.Linear(3, 3), *after)


class Qkv(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.v = (nn.Linear(3, 3) for _ in range(3))

    def forward(self, x):
        return (self.q(x) * self.k(x)).softmax(-1) * self.v(x)


NOT_AN_MLP = {
    "tanh": lambda: mlp(activation=nn.Tanh),
    "a final sigmoid": lambda: mlp(nn.Sigmoid()),
    "a residual": lambda: Function(lambda x, net: x + net(x), mlp()),
    "q, k and v": Qkv,
}


def save_with_known_outputs(module, x=None):
    x = torch.randn(20, 3) if x is None else x
    torch.save(module.state_dict(), "w.pt")
    np.savez("io.npz", inputs=x.numpy(), outputs=module(x).detach().numpy())


@pytest.mark.parametrize("name", NOT_AN_MLP)
def test_verify_refuses_a_state_dict_that_is_no_plain_mlp(tmp_path, name):
    save_with_known_outputs(NOT_AN_MLP[name]())
    with pytest.raises(SensorserveError, match=r"does not give the outputs in io\.npz"):
        command("import w.pt --name m --activation relu --verify io.npz")
    assert not (tmp_path / "models").exists()


def test_verify_passes_one_that_is(tmp_path):
    save_with_known_outputs(mlp())
    command("import w.pt --name m --activation relu --verify io.npz")
    assert served(tmp_path).card.verified


@pytest.mark.parametrize("flags", ["", "--calibrate rows.csv", "--stage"])
def test_a_state_dict_is_imported_only_with_verify(tmp_path, flags):
    save_with_known_outputs(mlp(activation=nn.Tanh))
    with pytest.raises(SensorserveError, match="only with --verify") as refusal:
        command(f"import w.pt --name m --activation relu {flags}")
    assert 'numpy.savez("io.npz", inputs=x, outputs=y)' in refusal.value.hint
    assert not (tmp_path / "models").exists()


def test_an_unverified_model_file_is_served_and_can_be_verified(tmp_path):
    save_with_known_outputs(mlp())
    add_version(tmp_path / "models", "m", read_state_dict(tmp_path / "w.pt", "relu"))
    assert not served(tmp_path).card.verified
    command("import models/m/1.safetensors --name m --verify io.npz")
    assert served(tmp_path).card.verified


POOR_ROWS = {
    "zeros": lambda: torch.zeros(20, 3),
    "one row": lambda: torch.randn(1, 3) / 1e6,
    "rows near zero": lambda: torch.randn(20, 3) / 1e6,
}


@pytest.mark.parametrize("rows", POOR_ROWS)
def test_rows_on_which_tanh_passes_for_elu_are_no_proof(rows):
    layers = nn.Linear(3, 8, bias=False), nn.Tanh(), nn.Linear(8, 1)
    save_with_known_outputs(nn.Sequential(*layers), POOR_ROWS[rows]())
    with pytest.raises(SensorserveError, match=r"8 different rows|does not prove which activation"):
        command("import w.pt --name m --activation elu --verify io.npz")


def test_rows_that_reach_only_one_side_of_the_activation_are_no_proof():
    module = mlp(activation=nn.LeakyReLU)
    nn.init.uniform_(module[0].weight), nn.init.zeros_(module[0].bias)
    save_with_known_outputs(module, torch.rand(50, 3))
    with pytest.raises(SensorserveError, match="with LeakyReLU it would give the same"):
        command("import w.pt --name m --activation relu --verify io.npz")


@pytest.mark.parametrize("activation", [nn.ReLU, nn.ELU, nn.SiLU])
@pytest.mark.parametrize(("centre", "spread"), [(0, 1), (0.5, 0.3), (800, 30)])
def test_ordinary_rows_are_proof(tmp_path, activation, centre, spread):
    layers = nn.Linear(3, 16), activation(), nn.Linear(16, 16), activation(), nn.Linear(16, 1)
    save_with_known_outputs(nn.Sequential(*layers), centre + spread * torch.randn(30, 3))
    command(f"import w.pt --name m --activation {activation.__name__.lower()} --verify io.npz")
    assert read_card(tmp_path / "models/m/1.safetensors").verified


def test_an_import_that_loses_to_the_mean_or_loses_a_safeguard_stays_a_candidate(tmp_path, caplog):
    save_with_known_outputs(module := mlp(), x := torch.randn(300, 3))
    y, names = module(x).detach(), ["x1", "x2", "x3", "y1", "y2", "y3"]
    write_csv("right.csv", names, np.hstack([x, y]))
    write_csv("wrong.csv", names, np.hstack([x, y + torch.tensor([0, 0, 10])]))
    start = "import w.pt --name m --activation relu --verify io.npz"
    command(f"{start} --missing x2=-999 --calibrate right.csv")
    assert [column.missing_values for column in served(tmp_path).card.inputs] == [[], [-999], []]
    for flags, words in {
        "--missing x2=-999 --calibrate wrong.csv": "For y3 it is no better than",
        "--missing x2=-999": "It has no intervals",
        "--missing x1=-999 --calibrate right.csv": "Give --missing x2=-999.",
    }.items():
        caplog.clear()
        command(f"{start} {flags}")
        assert words in caplog.text
        assert served(tmp_path).version == "1"
    command("import models/m/3.safetensors --name m --calibrate right.csv")  # As it was advised.
    assert served(tmp_path).version == "5"


def write_csv(name, columns, values):
    np.savetxt(name, values, delimiter=",", header=",".join(columns), comments="")


def test_calibration_gives_ranges_intervals_accuracy_and_a_way_to_fill_gaps(tmp_path):
    module = Function(lambda x: (x[:, :1] - 1000) / 10 + x[:, 1:])  # It takes raw readings.
    save_pt2(module, torch.randn(3, 2), ANY_ROWS)
    random = np.random.default_rng(0)
    for name in ("held-out.csv", "later.csv"):
        level = random.standard_normal(2000)
        x = np.column_stack([1000 + 10 * level, 5 + level + 0.1 * random.standard_normal(2000)])
        y = (x[:, 0] - 1000) / 10 + x[:, 1] + 0.5 * random.standard_normal(2000)
        write_csv(name, ["x1", "x2", "y1"], np.column_stack([x, y]))
    command("import m.pt2 --name m --calibrate held-out.csv")
    scores = json.loads(command("evaluate m later.csv --json"))["outputs"]["y1"]
    assert scores["coverage"] == pytest.approx(0.9, abs=0.03)
    model = served(tmp_path)
    assert model.card.accuracy.outputs["y1"].rmse == pytest.approx(0.5, rel=0.1)
    result = model.predictor(np.array([[1010, 6], [np.nan, 6], [1100, 6]]))
    assert result.input_flags.tolist() == [[0, 0], [1, 0], [2, 0]]
    assert result.predictions[:2, 0] == pytest.approx([7, 7], abs=0.1)


def test_a_model_over_time_is_calibrated_on_whole_windows(tmp_path):
    save_pt2(Function(lambda x: x[:, 0] - x[:, 2]), torch.randn(3, 3, 1), ANY_ROWS)
    x = np.random.default_rng(0).standard_normal(50)
    write_csv("run.csv", ["x1", "y1"], np.column_stack([x, np.roll(x, 2) - x]))
    command("import m.pt2 --name m")
    command("import models/m/1.safetensors --name m --calibrate run.csv")
    accuracy = served(tmp_path).card.accuracy
    assert (accuracy.rows, accuracy.outputs["y1"].rmse < 1e-6) == (48, True)


CLOCKS = {
    "Unix time": lambda minute: 1768300000 + 60 * minute,
    "times of day, past midnight": lambda minute: (
        f"{(23 + (50 + minute) // 60) % 24}:{(50 + minute) % 60:02}:00"
    ),
}


@pytest.mark.parametrize("clock", CLOCKS)
def test_a_window_follows_a_clock_without_dates(tmp_path, clock):
    save_pt2(Function(lambda x: 100 * x[:, 0] + x[:, 1]), torch.randn(3, 2, 1), ANY_ROWS)
    command("import m.pt2 --name m")
    minutes = [*range(20), *range(40, 45)]
    lines = [f"{CLOCKS[clock](i)},{i},{100 * (i - 1) + i}" for i in reversed(minutes)]
    (tmp_path / "run.csv").write_text("\n".join(["timestamp,x1,y1", *lines]))
    scores = json.loads(command("evaluate m run.csv --json"))["outputs"]["y1"]
    assert (scores["rows"], scores["mae"]) == (23, 0)


def onnx_answers(x):
    session = onnxruntime.InferenceSession("m.onnx", providers=["CPUExecutionProvider"])
    return session.run(["predictions"], {"features": x.astype(np.float32)})[0]


def test_the_shipped_model_in_onnx_runtime_takes_engineering_units(tmp_path):
    command("export turbine --onnx m.onnx")
    model = open_model(tmp_path / "models", "turbine", None)
    low, high = np.array([(c.min, c.max) for c in model.card.inputs]).T
    x = np.random.default_rng(0).uniform(low, high, (100, 9)).astype(np.float32)
    x[7, 3] = np.nan
    expected = model.predictor(x.astype(float)).predictions
    expected[7] = np.nan
    np.testing.assert_allclose(onnx_answers(x), expected, rtol=1e-5, atol=1e-4)


def test_a_model_over_time_in_onnx_runtime():
    module = modules.as_if_trained(modules.Attention(2, 4, 6, 2, 1))
    save_pt2(module, torch.randn(3, 4, 2), ANY_ROWS)
    command("import m.pt2 --name m --missing -200")
    command("export m --onnx m.onnx")
    x = torch.randn(9, 4, 2)
    expected = module(x).detach().numpy()
    x[2, 0, 1], expected[2] = -200, np.nan
    np.testing.assert_allclose(onnx_answers(x.numpy()), expected, atol=1e-5)


def test_a_sentinel_with_a_decimal_comma_is_stored(tmp_path):
    save_with_known_outputs(mlp())
    command("import w.pt --name m --activation relu --verify io.npz --missing -9,5")
    assert served(tmp_path).card.missing_values == [-9.5]


@pytest.mark.parametrize("value", ["Bad", "x9=0", "x1=Bad"])
def test_a_sentinel_that_the_card_cannot_hold_is_refused(value):
    save_with_known_outputs(mlp())
    words = f"import w.pt --name m --activation relu --verify io.npz --missing {value}"
    assert "is not a number, nor COLUMN=NUMBER" in commands.command(words, fails=True)
