"""Windows, categories and whole numbers over JSON and /v2, on a real server."""

import json

import numpy as np
import pytest
import torch
import tritonclient.http as triton
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

import sensorserve
from tests.support import typed
from tests.support.modules import Function
from tests.support.server import Server, altered

NAMES = ["flow", "head", "kind", "starts", "vibration"]
# It logs each prediction that the router serves, and each body that Python parses.
TRACED = """
from sensorserve.api import inference
from sensorserve.codecs import predict_json
def traced(module, name):
    real = getattr(module, name)
    setattr(module, name, lambda *args: print("ran", name, flush=True) or real(*args))
traced(inference, "_decode")
traced(predict_json, "decode_in_python")
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory, device):
    folder = tmp_path_factory.mktemp("typed")
    models = folder / "models"
    typed.save_pump(models)
    typed.save_mill(models)
    sensorserve.save(Function(lambda x: x.long() % 1000), torch.tensor([[7]]), "serial", models)
    ahead = Function(lambda x: x.sum(1, keepdim=True) * torch.tensor([[1.0], [2], [3]]))
    sensorserve.save(ahead, torch.rand(2, 3, 2), "ahead", models, outputs=["p", "q"])
    with Server(folder, "--device", device, command=altered(TRACED)) as server:
        yield server


@pytest.fixture(scope="module")
def infer(server):
    with triton.InferenceServerClient(f"127.0.0.1:{server.port}") as client:

        def infer(model, arrays, outputs=(), binary=True, **options):
            inputs = [
                triton.InferInput(
                    name, list(x.shape), np_to_triton_dtype(x.dtype)
                ).set_data_from_numpy(x, binary)
                for name, x in arrays.items()
            ]
            wanted = [triton.InferRequestedOutput(name, binary) for name in outputs]
            return client.infer(model, inputs, outputs=wanted or None, **options)

        yield infer


def as_sent(windows):
    return [
        [[a, b, typed.KINDS[int(k)], int(n), v] for a, b, k, n, v in w.tolist()] for w in windows
    ]


def assert_pump_answers(predictions, windows):
    wear, state, following = typed.pump_answers(windows).T
    np.testing.assert_allclose([row[0] for row in predictions], wear, atol=1e-5)
    assert [row[1] for row in predictions] == [typed.STATES[int(i)] for i in state]
    assert [repr(row[2]) for row in predictions] == [f"{n:.0f}" for n in following]


@pytest.mark.parametrize("count", [1, 200, 3000])
@pytest.mark.parametrize("by_name", [False, True], ids=["by position", "by name"])
def test_each_window_gets_one_answer(server, count, by_name):
    features = as_sent(windows := typed.pump_windows(count))
    if by_name:
        features = [[dict(zip(NAMES, row, strict=True)) for row in rows] for rows in features]
    parsed = server.log.count("ran decode_in_python")
    answer = server.predict(features, "/models/pump/predict").json()
    assert answer["quality"] == ["good"] * count
    assert_pump_answers(answer["predictions"], windows)
    assert server.log.count("ran decode_in_python") == parsed


def test_windows_may_differ_in_length(server):
    features = [[[1, 10]] * 3, [[2, 20]], [[99, 99], *[[3, 30]] * 3]]
    answer = server.predict(features, "/models/ahead/predict").json()
    assert answer["outputs"] == ["p+1", "q+1", "p+2", "q+2", "p+3", "q+3"]
    assert [row[:4] for row in answer["predictions"]] == [
        [3 * n, 30 * n, 6 * n, 60 * n] for n in (1, 2, 3)
    ]
    assert answer["flags"] == [{"row": 1, "input": None, "code": "short_history"}]


def test_text_takes_the_fast_path_and_an_unknown_one_spoils_only_its_row(server):
    before = server.log.count("ran ")
    rows = [{"kind": "mill", "load": 6}, [1, "Mill"], [1, None], [1, typed.KINDS[2]], [2, "fan"]]
    answer = server.predict(rows, "/models/mill/predict").json()
    assert server.log.count("ran ") == before
    assert answer["predictions"] == [[16, "rough"], *[[None, None]] * 2, [21, "rough"], [2, "calm"]]
    assert answer["quality"] == ["good", "bad", "bad", "good", "good"]
    assert [(f["input"], f["code"]) for f in answer["flags"]] == [
        *[("kind", "unknown_category"), ("kind", "missing")]
    ]
    assert server.predict([1, 1], "/models/mill/predict").json()["quality"] == ["bad"]
    assert server.log.count("ran ") == before + 1


@pytest.mark.parametrize("name", ["pump", "mill", "serial", "ahead"])
def test_the_described_example_is_good(server, name):
    example = server.get(f"/models/{name}").json()["example"]
    assert server.post(f"/models/{name}/predict", json=example).json()["quality"] == ["good"]


WINDOW = [[1, 2]] * 3
REFUSED = {
    "x1 holds whole numbers": ("serial", {"features": [[1], [2.5]]}),
    "not 9007199254740992": ("serial", {"features": [2**53 + 1]}),
    "must be a number or null, not text": ("mill", {"features": ["1", "fan"]}),
    "not true or false": ("serial", {"features": [True]}),
    "not of windows": ("mill", {"features": [[[1, "fan"], [2, "fan"]]]}),
    "takes no history": ("ahead", {"features": [WINDOW], "history": WINDOW}),
    "one or more rows": ("ahead", {"features": [WINDOW, []]}),
    "A row must be a list": ("ahead", {"features": [WINDOW, [1, 2]]}),
    "needs 2 readings": ("ahead", {"features": [WINDOW, [[1, 2, 3]]]}),
    "2, not 1": ("ahead", {"features": [WINDOW] * 2, "asset": ["a"]}),
    "rows as a window": ("ahead", {"features": WINDOW, "asset": ["a", "b", "a"]}),
    "one asset at a time": ("ahead", {"features": [WINDOW], "asset": ["a"], "explain": True}),
    "limit of 65,536 rows": ("ahead", {"features": [WINDOW] * 21_846}),
}


@pytest.mark.parametrize("words", REFUSED)
def test_a_wrong_request_is_refused_with_its_cause(server, words):
    name, body = REFUSED[words]
    answer = server.post(f"/models/{name}/predict", json=body)
    assert (answer.status_code, words in answer.text) == (422, True), answer.text


def test_windows_and_categories_can_be_explained(server):
    body = {"features": as_sent(typed.pump_windows(3)), "explain": True}
    answer = server.post("/models/pump/predict", json=body).json()
    for (wear, *_), (shares, state, _) in zip(
        answer["predictions"], answer["contributions"], strict=True
    ):
        assert answer["baseline"][0] + sum(shares) == pytest.approx(wear, abs=1e-5)
        assert state == [None] * 5


def pump_tensors(windows):
    kinds = np.array(typed.KINDS, object)[windows[:, -1, 2:3].astype(int)]
    numbers, window = windows[:, -1, :2].astype("f"), windows[..., 4:].astype("f")
    return {
        "numbers": numbers,
        "kinds": kinds,
        "starts": windows[:, -1, 3].astype(int),
        "window": window,
    }


def texts(array):
    return [text.decode() if isinstance(text, bytes) else text for text in array.ravel()]


@pytest.mark.parametrize("binary", [True, False], ids=["binary", "JSON"])
def test_tritonclient_sends_and_gets_the_modules_own_tensors(infer, binary):
    arrays = pump_tensors(windows := typed.pump_windows(9))
    arrays["kinds"][4] = "kiln"
    result = infer("pump", arrays, ["wear", "state", "next"], binary)
    wear, state, following = map(result.as_numpy, ("wear", "state", "next"))
    assert (wear.shape, state.shape, following.shape, following.dtype) == ((9, 1), (9,), (9,), int)
    rows = [*zip(wear[:, 0], texts(state), following.tolist(), strict=True)]
    assert_pump_answers(rows[:4] + rows[5:], np.delete(windows, 4, 0))
    assert (np.isnan(rows[4][0]), *rows[4][1:]) == (True, "", -(2**63))
    assert result.as_numpy("quality").tolist() == [0] * 4 + [2] + [0] * 4


def test_the_metadata_describes_those_tensors(server):
    metadata = server.get("/v2/models/pump").json()
    assert [
        (t["name"], t["datatype"], t["shape"]) for t in metadata["inputs"] + metadata["outputs"]
    ] == [
        *[("numbers", "FP32", [-1, 2]), ("kinds", "BYTES", [-1, 1]), ("starts", "INT64", [-1])],
        *[("window", "FP32", [-1, 4, 1]), ("predictions", "FP64", [-1, 3])],
        *[("quality", "UINT8", [-1]), ("wear", "FP32", [-1, 1]), ("state", "BYTES", [-1])],
        ("next", "INT64", [-1]),
    ]
    assert metadata["inputs"][1]["parameters"]["labels"] == {"kind": typed.KINDS}


def test_every_layout_of_the_same_windows_gives_the_same_bits(infer):
    windows = typed.pump_windows(5).astype("f").astype(float)
    own, indices = pump_tensors(windows), {"parameters": {"category_indices": True}}
    expected = infer("pump", own).as_numpy("predictions")
    by_column = {"flow": windows[:, -1, 0], "head": windows[:, -1, 1:2], "kind": own["kinds"]}
    by_column |= {"starts": own["starts"], "vibration": windows[..., 4]}
    as_text = np.array([[[*map(str, row)] for row in rows] for rows in as_sent(windows)], object)
    series = {"history": windows[:, :-1].reshape(-1, 5), "features": windows[:, -1]}
    for result in (
        infer("pump", by_column),
        infer("pump", {"features": as_text}),
        infer("pump", {"features": windows}, **indices),
        infer("pump", series | {"lengths": np.tile([3, 1], (5, 1))}, **indices),
    ):
        np.testing.assert_array_equal(result.as_numpy("predictions"), expected)
        assert texts(result.as_numpy("state")) == [typed.STATES[int(i)] for i in expected[:, 1]]


def test_a_horizon_comes_in_its_own_shape(infer, server):
    windows = np.arange(12, dtype="f").reshape(2, 3, 2)
    expected = windows.sum(1, keepdims=True) * [[1], [2], [3]]
    result = infer("ahead", {"features": windows}, ["output", "q+2"])
    np.testing.assert_array_equal(result.as_numpy("output"), expected)
    np.testing.assert_array_equal(result.as_numpy("q+2"), expected[:, 1, 1:])
    tensor = {"name": "features", "datatype": "FP32", "shape": [2, 3, 2], "data": windows.tolist()}
    answer = server.post("/v2/models/ahead/infer", content=json.dumps({"inputs": [tensor]})).json()
    assert answer["outputs"][0]["data"] == expected.ravel().tolist()


def test_int64_stays_exact(infer):
    result = infer("serial", {"features": np.array([[20240001], [20240003]])})
    assert result.as_numpy("predictions").tolist() == [[1], [3]]


ONE, ROWS = np.ones((1, 1)), np.ones((3, 2))
WRONG_TENSORS = {
    "holds whole numbers": ("serial", {"features": np.array([[2**53 + 1]])}),
    "FP32 rounds whole numbers": ("serial", {"features": np.array([[20240001]], "f")}),
    "takes numbers, not BOOL": ("serial", {"features": ONE > 0}),
    "not an index": ("mill", {"features": ROWS}),
    "some text is not one": ("mill", {"features": np.array([["fan", "1"]], object)}),
    "not UTF-8": ("mill", {"load": ONE, "kind": np.array([b"\xff"], object)}),
    "none for 'kinds'": ("mill", {"numbers": ONE}),
    "needs windows of 3 rows": ("ahead", {"x1": np.ones((1, 3)), "x2": ONE}),
    "must add up": ("ahead", {"features": ROWS, "lengths": np.array([[0, 2]])}),
    "one or more rows": ("ahead", {"features": ROWS, "lengths": np.array([[0, 3], [0, 0]])}),
    "1, not 2": ("ahead", {"features": ROWS[None], "asset": np.array(["a", "b"], object)}),
}


@pytest.mark.parametrize("words", WRONG_TENSORS)
def test_wrong_tensors_are_refused_with_their_cause(infer, words):
    with pytest.raises(InferenceServerException, match=words) as refusal:
        infer(*WRONG_TENSORS[words])
    assert refusal.value.status() == "400"


def test_tritons_sequences_are_refused(infer, server):
    with pytest.raises(InferenceServerException, match="keeps no sequences") as refusal:
        infer("ahead", {"features": ROWS}, sequence_id=7)
    assert refusal.value.status() == "400"
    assert infer("ahead", {"features": ROWS}, priority=1).as_numpy("predictions").shape == (3, 6)
