import json
import os
import random
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch

from sensorserve.errors import SensorserveError
from sensorserve.inference.backends.runners import CpuRunner
from sensorserve.inference.predictor import Predictor
from sensorserve.model.format.file import ModelFileError, encode_model, read_model
from sensorserve.registry.folder import add_version, scan
from tests.support.models import small_model

FROZEN = Path(__file__).parents[2] / "fixtures/model-format-1.safetensors"


def test_format_1_opens_whole():
    """The fixture is frozen. Its network is elu(elu(a - b) * 2 + 1) * 3, in scaled units."""
    model = read_model(FROZEN)
    card = model.card
    assert [(c.name, c.unit, c.min, c.max) for c in card.inputs + card.outputs] == [
        ("a", "°C", 0, 20),
        ("b", None, None, None),
        ("y", "mg/m³", 50, 150),
    ]
    assert (card.description, card.accuracy.rows, card.accuracy.outputs["y"].rmse) == (
        "Frozen",
        7,
        2,
    )
    answers = Predictor(card, CpuRunner(model.network.graph))(np.array([[14.0, 2.0], [10.0, 9.0]]))
    expected = [100 + 5 * 3 * 4.5, 100 + 5 * 3 * np.expm1(2 * np.expm1(-2) + 1)]
    np.testing.assert_allclose(answers.predictions[:, 0], expected, rtol=1e-6)


def test_format_1_with_a_full_card_opens_whole():
    """Also frozen: the same network, with everything that training adds."""
    model = read_model(FROZEN.with_stem("model-format-1-trained"))
    accuracy = model.card.accuracy
    assert (accuracy.baselines["linear"]["y"].mae, accuracy.without["b"]["y"].mae) == (4, 5)
    predictor = Predictor(model.card, CpuRunner(model.network.graph))
    # b is a sentinel. Its estimate is half of a, in scaled units.
    answers = predictor(readings := np.array([[14.0, 2.0], [14.0, -999]]))
    predictor.intervals.add_to(answers, [(None, readings)])
    lower, upper = answers.lower, answers.upper
    np.testing.assert_allclose(answers.predictions[:, 0], [167.5, 145], rtol=1e-6)
    np.testing.assert_allclose((upper - lower)[:, 0], [6, 14], rtol=1e-5)


def test_a_model_survives_a_round_trip(tmp_path):
    model = small_model(inputs=("Température, °C", 'a "b" <c>'))
    state = torch.get_rng_state()
    again = read_model(add_version(tmp_path, "m", model))
    assert again.card == model.card
    torch.testing.assert_close(
        again.network.regressor.state_dict(), model.network.regressor.state_dict(), rtol=0, atol=0
    )
    assert torch.equal(state, torch.get_rng_state())


DAMAGE = {
    "no sensorserve format version": lambda t, m, c: m.pop("sensorserve.format_version"),
    "version is '4'.*upgrade": lambda t, m, c: m.update({"sensorserve.format_version": "4"}),
    "output.bias holds NaN": lambda t, m, c: t["output.bias"].fill_(torch.nan),
    "input.bias is missing": lambda t, m, c: t.pop("input.bias"),
    "extra is unexpected": lambda t, m, c: t.update(extra=torch.ones(1)),
    r"input.weight should be float32 \[6, 1\]": lambda t, m, c: c["inputs"].pop(),
    "not torch.float64": lambda t, m, c: t.update({"input.bias": t["input.bias"].double()}),
    r"inputs\[0\].scale": lambda t, m, c: c["inputs"][0].update(scale=0),
    "the same name": lambda t, m, c: c["inputs"][0].update(name="b"),
    "margins do not fit": lambda t, m, c: c.update(margins={"complete": [1], "without": []}),
    "positive definite": lambda t, m, c: c.update(precision=[[1, 1], [1, 0]]),
    "activation must be": lambda t, m, c: m.update({"sensorserve.activation": "snake"}),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_a_bad_file_is_refused_with_the_cause(tmp_path, message):
    path = add_version(tmp_path, "m", small_model())
    with safetensors.safe_open(path, "pt") as file:
        metadata = file.metadata()
    tensors, card = (
        safetensors.torch.load(path.read_bytes()),
        json.loads(metadata["sensorserve.card"]),
    )
    DAMAGE[message](tensors, metadata, card)
    path.write_bytes(
        safetensors.torch.save(tensors, metadata | {"sensorserve.card": json.dumps(card)})
    )
    with pytest.raises(ModelFileError, match=message):
        read_model(path)


def test_a_pickle_is_refused(tmp_path):
    torch.save(small_model().network.regressor.state_dict(), tmp_path / "1.safetensors")
    with pytest.raises(ModelFileError, match="not a whole safetensors file"):
        read_model(tmp_path / "1.safetensors")


def test_random_damage_is_a_refusal_or_harmless(tmp_path):
    whole, choose, path, refused = encode_model(small_model()), random.Random(0), tmp_path / "f", 0
    for trial in range(300):
        damaged = bytearray(whole)
        damaged[choose.randrange(len(whole))] = choose.randrange(256)
        path.write_bytes(damaged[: choose.randrange(len(whole))] if trial % 3 == 0 else damaged)
        try:
            read_model(path)
        except ModelFileError:
            refused += 1
    assert refused >= 100


def test_concurrent_writers_each_get_a_readable_version(tmp_path):
    model, umask = small_model(), os.umask(0o022)
    try:
        with ThreadPoolExecutor(4) as pool:
            paths = list(pool.map(lambda _: add_version(tmp_path, "m", model), range(12)))
    finally:
        os.umask(umask)
    assert list(scan(tmp_path)[0]["m"]) == list(range(1, 13))
    assert set(paths) == set((tmp_path / "m").iterdir()) - set(tmp_path.glob("m/.*.used"))
    assert {path.stat().st_mode & 0o777 for path in paths} == {0o644}


@pytest.mark.parametrize("name", ["", "../up", ".hidden", "a b", "x" * 65, "a\n"])
def test_a_name_cannot_leave_the_folder(tmp_path, name):
    with pytest.raises(SensorserveError, match="cannot name a model"):
        add_version(tmp_path, name, small_model())
