import os
import pickle
from collections import OrderedDict

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn

from sensorserve.cli.import_kinds import KINDS
from sensorserve.convert.from_state_dict import read_state_dict
from sensorserve.model import SensorRegressor
from sensorserve.model.format.file import ModelFileError
from tests.support.commands import command
from tests.support.server import SENSORSERVE, Server, run


def tapering(activation=nn.SiLU):
    torch.manual_seed(0)
    layers = [nn.Linear(3, 12), activation(), nn.Dropout(), nn.Linear(12, 5, bias=False)]
    return nn.Sequential(*layers, activation(), nn.Linear(5, 2)).eval()


def deep():
    hidden = [each for _ in range(7) for each in (nn.Linear(3, 3), nn.ELU())]
    return nn.Sequential(*hidden, nn.Linear(3, 1))


def checkpoint(state, path):
    torch.save({"epoch": 3, "state_dict": {f"_orig_mod.{k}": v for k, v in state.items()}}, path)


@pytest.mark.parametrize("save", [torch.save, safetensors.torch.save_file, checkpoint])
@pytest.mark.parametrize(
    ("make", "activation"),
    [(tapering, "silu"), (deep, "elu"), (lambda: SensorRegressor(3, 3, 3, 12), "relu")],
)
def test_it_computes_what_the_original_does(tmp_path, save, make, activation):
    original, x = make(), torch.randn(20, 3)
    save(original.state_dict(), tmp_path / "weights")
    torch.testing.assert_close(
        read_state_dict(tmp_path / "weights", activation).network.regressor(x), original(x)
    )


class Payload:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_code_in_a_pickle_never_runs(tmp_path):
    torch.save({"0.weight": Payload(tmp_path / "ran")}, tmp_path / "weights")
    with pytest.raises(ModelFileError, match="never loaded"):
        read_state_dict(tmp_path / "weights", "relu")
    assert not (tmp_path / "ran").exists()


def stack(*layers):
    return nn.Sequential(*layers).state_dict()


NAMED = OrderedDict(stem=nn.Linear(2, 2), act=nn.ReLU(), head=nn.Linear(2, 2))
REFUSED = {
    "not part of a linear layer": stack(nn.Linear(2, 2), nn.LayerNorm(2), nn.Linear(2, 1)),
    "no activation between": stack(nn.Linear(2, 2), nn.Linear(2, 1)),
    "does not fit": stack(nn.Linear(2, 3), nn.ReLU(), nn.Linear(2, 1)),
    "at least two": stack(nn.Linear(2, 1)),
    "holds NaN": tapering().state_dict() | {"0.bias": torch.full([12], torch.nan)},
    "do not give the layers' order": stack(NAMED),
}


@pytest.mark.parametrize("words", REFUSED)
def test_what_cannot_be_served_is_refused(tmp_path, words):
    safetensors.torch.save_file(REFUSED[words], tmp_path / "weights")
    with pytest.raises(ModelFileError, match=words):
        read_state_dict(tmp_path / "weights", "relu")


@pytest.mark.parametrize("save", [torch.save, safetensors.torch.save_file])
def test_half_a_file_is_refused(tmp_path, save):
    save(tapering().state_dict(), path := tmp_path / "weights")
    path.write_bytes(path.read_bytes()[:-50])
    with pytest.raises(ModelFileError, match=r"damaged|not a whole"):
        read_state_dict(path, "silu")


def test_imported_weights_are_served_with_their_names_and_scaling(tmp_path):
    torch.save((original := tapering()).state_dict(), tmp_path / "w.pt")
    flags = (
        "--name kiln --activation silu --input a --input b --input c --unit y2=kW --missing -1 "
        "--input-mean 10,20,30 --input-scale 1,2,4 --output-mean 5,6 --output-scale 10,100"
    )
    x = torch.randn(20, 3)
    known = original(x).detach().numpy() * [10, 100] + [5, 6]
    np.savez(tmp_path / "io.npz", inputs=x.numpy() * [1, 2, 4] + [10, 20, 30], outputs=known)
    run(*SENSORSERVE, "import", "w.pt", *flags.split(), "--verify", "io.npz", cwd=tmp_path)
    with Server(tmp_path) as server:
        answer = server.predict({"c": 34, "b": -1, "a": 8}).json()
        refused = server.post("/predict", json={"features": [1, 2, 3], "intervals": True})
        about = server.get("/models/kiln").json()
    assert (about["outputs"][1]["unit"], about["verified"]) == ("kW", True)
    expected = original(torch.tensor([[-2.0, 0, 1]])).detach().numpy() * [10, 100] + [5, 6]
    np.testing.assert_allclose(answer["predictions"], expected, rtol=1e-5, atol=1e-5)
    assert (refused.status_code, refused.json()["detail"][0]["loc"]) == (422, ["body", "intervals"])


def test_a_newer_model_file_is_refused(tmp_path):
    metadata = {"sensorserve.format_version": "99"}
    safetensors.torch.save_file(SensorRegressor().state_dict(), tmp_path / "w", metadata)
    words = "import", "w", "--name", "m", "--activation", "relu"
    assert "upgrade sensorserve" in run(*SENSORSERVE, *words, cwd=tmp_path, check=False).stderr


@pytest.mark.parametrize("name", ["model.pkl", "model.h5", "model"])
def test_a_file_of_an_unknown_kind_is_told_the_kinds(tmp_path, name):
    (tmp_path / name).write_bytes(pickle.dumps({"weights": [1.0]}))
    with pytest.raises(ModelFileError, match="not a kind of file") as refusal:
        command(f"import {tmp_path / name} --name m --models {tmp_path}")
    assert all(kind.name in str(refusal.value) for kind in KINDS)
