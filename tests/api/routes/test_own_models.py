"""Users' own modules, saved and then served by a real process."""

import csv
import io
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import tritonclient.http as triton
from torch import nn

import sensorserve
from tests.support import modules
from tests.support.server import SENSORSERVE, Server, run


def embedding():
    layers = nn.Embedding(3, 4), nn.Linear(4, 1)
    return modules.Function(lambda x, kinds, a: a(kinds(x[:, 0].long())) * x[:, 1:], *layers)


MODELS = {
    "residual": (modules.Residual, (16,)),
    "residual-2": (lambda: modules.Residual(3, 37, 1, 5), (3,)),
    "attention": (modules.Attention, (16, 8)),
    "attention-2": (lambda: modules.Attention(2, 4, 6, 1, 1), (4, 2)),
    "convolution": (modules.Convolution, (16, 8)),
    "convolution-2": (lambda: modules.Convolution(3, 7, 2, 1), (5, 3)),
    "classifier": (modules.classifier, (6,)),
    "classifier-2": (lambda: modules.classifier(2, 5, 19), (2,)),
}
OVER_TIME = "/models/attention-2"  # Its window is 4 rows of 2 inputs.


@pytest.fixture(scope="module")
def originals():
    torch.manual_seed(0)
    return {name: modules.as_if_trained(make()) for name, (make, _) in MODELS.items()}


@pytest.fixture(scope="module")
def server(tmp_path_factory, originals, device):
    folder = tmp_path_factory.mktemp("own")
    for name, module in originals.items():
        sensorserve.save(module, torch.randn(4, *MODELS[name][1]), name, folder / "models")
    sensorserve.save(embedding(), torch.ones(2, 2), "embedding", folder / "models")
    with Server(folder, "--device", device) as server:
        yield server


def readings(rows, inputs=2, seed=0):
    return np.random.default_rng(seed).standard_normal((rows, inputs)).round(3)


@torch.no_grad()
def expected(originals, name, rows):
    """The module's outputs for each row that has a whole window."""
    x, shape = torch.tensor(rows, dtype=torch.float32), MODELS[name][1]
    return originals[name](x.unfold(0, shape[0], 1).mT if len(shape) == 2 else x).numpy()


def predict(server, features, history=None, route=OVER_TIME):
    body = {"features": np.asarray(features).tolist()}
    body["history"] = None if history is None else np.asarray(history).tolist()
    return server.post(f"{route}/predict", json=body).json()


@pytest.mark.parametrize("name", MODELS)
def test_it_matches_its_module(server, originals, name):
    about = server.get(f"/models/{name}").json()
    earlier, inputs = about["window"] - 1, len(about["inputs"])
    assert (about["window"], inputs) == (1, *MODELS[name][1])[-2:]
    assert about["verified"]
    for count in (1, 700):
        rows = readings(earlier + count, inputs)
        answer = predict(server, rows[earlier:], rows[:earlier], f"/models/{name}")
        np.testing.assert_allclose(
            answer["predictions"], expected(originals, name, rows), atol=1e-4
        )
        assert (set(answer["quality"]), answer["flags"]) == ({"good"}, [])
    assert server.post(f"/models/{name}/predict", json=about["example"]).json()["quality"] == [
        "good"
    ]


def test_a_short_history_is_uncertain_and_a_long_one_is_cut(server, originals):
    rows = readings(9)
    answer = predict(server, rows[1:5], rows[:1])
    assert answer["quality"] == ["uncertain", "uncertain", "good", "good"]
    assert answer["flags"] == [{"row": i, "input": None, "code": "short_history"} for i in (0, 1)]
    padded = expected(originals, "attention-2", rows[[0, 0, 0, 1, 2, 3, 4]])
    np.testing.assert_allclose(answer["predictions"], padded, atol=1e-5)
    assert predict(server, rows[8], rows[:8]) == predict(server, rows[8], rows[5:8])


def test_a_gap_counts_for_every_window_that_holds_it(server):
    rows = readings(13).astype(object)
    rows[1, 1], rows[7] = None, None
    answer = predict(server, rows[3:], rows[:3])
    assert answer["quality"] == ["uncertain"] * 2 + ["good"] * 2 + ["bad"] * 4 + ["good"] * 2
    assert answer["flags"][:2] == [{"row": i, "input": "x2", "code": "missing"} for i in (0, 1)]


def test_requests_that_are_batched_together_keep_their_own_history(server):
    def ask(seed):
        rows = readings(seed % 5 + 2, seed=seed)
        return predict(server, rows[-2:], rows[:-2])

    alone = [ask(seed) for seed in range(60)]
    with ThreadPoolExecutor(12) as pool:
        together = list(pool.map(ask, range(60)))
    for a, b in zip(alone, together, strict=True):
        np.testing.assert_allclose(a.pop("predictions"), b.pop("predictions"), atol=1e-5)
        assert a == b


@pytest.mark.parametrize("count", [1, 20_000], ids=["small", "large"])
@pytest.mark.parametrize(
    ("history", "place"),
    [
        ([[1, 2], [1]], ["history", 1]),
        ([[1, "a"]], ["history", 0, 1]),
        ([1, 2], ["history"]),
        ([{"x1": 1, "x3": 2}], ["history", 0, "x3"]),
    ],
)
def test_a_fault_in_the_history_is_located(server, history, place, count):
    body = {"features": readings(count).tolist(), "history": history}
    response = server.post(f"{OVER_TIME}/predict", json=body)
    assert response.status_code == 422
    assert response.json()["detail"][0]["loc"][1 : 1 + len(place)] == place


@pytest.mark.parametrize("binary", [False, True], ids=["json", "binary"])
def test_open_inference_takes_a_history_tensor(server, originals, binary):
    rows, tensors = readings(6).astype(np.float32), []
    for name, part in (("history", rows[:3]), ("features", rows[3:])):
        tensors.append(triton.InferInput(name, list(part.shape), "FP32"))
        tensors[-1].set_data_from_numpy(part, binary_data=binary)
    with triton.InferenceServerClient(f"127.0.0.1:{server.port}") as client:
        found = client.infer("attention-2", tensors).as_numpy("predictions")
        assert client.infer("attention-2", tensors[1:]).as_numpy("quality").tolist() == [1, 1, 1]
        assert len(client.get_model_metadata("attention-2")["inputs"]) == 2
    np.testing.assert_allclose(found, expected(originals, "attention-2", rows), atol=1e-5)


def test_an_observation_is_compared_with_its_windows_prediction(server, originals):
    rows = readings(4)
    truth = float(expected(originals, "attention-2", rows)[0, 0]) + 5
    body = {"features": rows[3].tolist(), "measured": {"y1": truth}, "asset": "a"}
    short = server.post(f"{OVER_TIME}/observations", json=body).json()
    assert (short["applied"], short["reason"]) == (
        False,
        "y1: It needs 3 rows of history for this version.",
    )
    body["history"] = [dict(zip(("x2", "x1"), row[::-1], strict=True)) for row in rows[:3].tolist()]
    for _ in range(6):
        receipt = server.post(f"{OVER_TIME}/observations", json=body).json()
    assert (receipt["applied"], receipt["history_rows"]) == (True, 3)
    assert receipt["offsets"]["y1"] == pytest.approx(5, abs=1e-4)


def test_a_file_is_scored_in_time_order_and_no_window_crosses_a_gap(server, originals):
    rows, minutes = readings(11), [0, 1, 2, 3, 4, 5, 20, 21, 22, 23, 24]
    lines = [f"2026-01-05 06:{m:02}:00,{a},{b}" for m, (a, b) in zip(minutes, rows, strict=True)]
    (server.folder / "new.csv").write_text("\n".join(["time,x1,x2", *reversed(lines)]))
    words = *SENSORSERVE, "predict", "attention-2", "new.csv"
    for flags in ((), ("--url", server.url)):
        printed = run(*words, *flags, cwd=server.folder).stdout
        found = list(csv.DictReader(io.StringIO(printed)))[::-1]
        short = [i for i, row in enumerate(found) if row["flags"] == "short_history"]
        assert short == [0, 1, 2, 6, 7, 8]
        whole = [[float(row["y1"])] for row in found if row["quality"] == "good"]
        parts = [expected(originals, "attention-2", part) for part in (rows[:6], rows[6:])]
        np.testing.assert_allclose(whole, np.concatenate(parts), atol=1e-5)


def test_an_index_out_of_range_makes_only_its_own_row_bad(server):
    def ask(kind):
        return server.predict([kind, 1], "/models/embedding/predict")

    with ThreadPoolExecutor(8) as pool:
        responses = list(pool.map(ask, [1, 7] * 30))
    assert [response.json()["quality"] for response in responses] == [["good"], ["bad"]] * 30
    assert ask(-1).json()["quality"] == ["bad"]
    assert server.get("/health/live").status_code == 200
