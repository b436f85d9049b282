import numpy as np
import pytest

from sensorserve.errors import SensorserveError
from sensorserve.model.file import read_model
from sensorserve.tables.read import read_tables
from sensorserve.training.train import train
from tests.support.server import SENSORSERVE, Server, run


def test_from_files_to_a_served_model(tmp_path):
    a, b = np.random.default_rng(0).uniform(-1, 1, (2, 400))
    columns = {"a": 1000 + a, "b": b, "y": 50 + 10 * a * b, "other": a}
    for name, order, rows in (
        ("1.csv", "a b y other", slice(200)),
        ("2.csv", "y b a", slice(200, 400)),
    ):
        table = np.column_stack([columns[each][rows] for each in order.split()])
        np.savetxt(
            tmp_path / name, table, delimiter=",", header=order.replace(" ", ","), comments=""
        )
    flags = "--target y --input a --input b --name rig --unit y=kW".split()  # noqa: SIM905
    done = run(*SENSORSERVE, "train", "1.csv", "2.csv", *flags, cwd=tmp_path)
    assert done.stdout.startswith("Wrote models/rig/1.safetensors\nErrors on the last 80 rows")
    card = read_model(tmp_path / "models/rig/1.safetensors").card
    assert (card.outputs[0].unit, card.inputs[1].max) == ("kW", b.max())
    assert card.accuracy.outputs["y"].mae < 0.2
    with Server(tmp_path) as server:
        answer = server.predict({"b": 0.5, "a": 1000.5}).json()
    assert answer["predictions"][0][0] == pytest.approx(52.5, abs=0.2)


def train_on(path, targets=("y",), seed=0):
    table = read_tables([path])
    return train(table, targets, units={}, description="", seed=seed, on_step=lambda: None)


def test_a_seed_reproduces_the_model(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr("sensorserve.training.fit.STEPS", 20)
    path = tmp_path / "data.csv"
    path.write_text("a,constant,y\n" + "".join(f"{i},0.1,{i % 7}\n" for i in range(30)) + "1,,1\n")
    first, again, other = (train_on(path, seed=seed).network.output.weight for seed in (1, 1, 2))
    assert first.equal(again)
    assert not first.equal(other)
    assert "Left out 1 rows" in caplog.text


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (None, "cannot be read: No such file"),
        (b"", "not a UTF-8, comma-separated file"),
        (b"a,y\n1,2,3\n", "not a UTF-8, comma-separated file"),
        (b"a,y\n1,2\nBad Input,3\n", "line 3: 'Bad Input' in column 'a'"),
        (b"a,y\ninf,3\n", "line 2: 'inf' in column 'a'"),
        (b"a,a,y\n1,2,3\n", "more than one column named 'a'"),
        (b"a,z\n1,2\n", r"no column 'y' among \['a', 'z'\]"),
        (b"y\n1\n", "leaves no input"),
        (b"a,y\n1,2\n", "at least 20 rows"),
        (b"a,y\n" + b"1e300,2\n" * 30, "too large for float32"),
    ],
)
def test_a_bad_file_gets_its_cause(tmp_path, content, words):
    if content is not None:
        (tmp_path / "data.csv").write_bytes(content)
    with pytest.raises(SensorserveError, match=words):
        train_on(tmp_path / "data.csv")
