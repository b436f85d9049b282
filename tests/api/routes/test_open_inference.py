"""The Open Inference Protocol, with the real tritonclient."""

import asyncio
import json
import random

import numpy as np
import pytest
import tritonclient.http as triton
import tritonclient.http.aio as triton_aio
from tritonclient.utils import InferenceServerException

from tests.support.needs import ROOT, missing
from tests.support.server import INPUTS, READING, run

ROWS = np.array([READING, [np.nan, *READING[1:]], [np.nan] * 9, [np.inf] * 9])
ROUTE, HEADER = "/v2/models/turbine/infer", "Inference-Header-Content-Length"
TENSOR = {"name": "features", "datatype": "FP32", "shape": [1, 9], "data": READING}


@pytest.fixture
def client(shipped_server):
    with triton.InferenceServerClient(f"127.0.0.1:{shipped_server.port}") as client:
        yield client


@pytest.fixture(scope="module")
def expected(shipped_server):
    rows = [READING, [None, *READING[1:]], [None] * 9, [None] * 9]
    return np.array(shipped_server.predict(rows).json()["predictions"], np.float32)


def features(rows=ROWS, datatype="FP64", binary=True):
    values = rows.astype({"FP32": np.float32, "FP64": np.float64}[datatype])
    tensor = triton.InferInput("features", list(rows.shape), datatype)
    return [tensor.set_data_from_numpy(values, binary_data=binary)]


def test_metadata_and_probes(client, shipped_server):
    assert client.is_server_live()
    assert client.is_server_ready()
    asked = [("turbine", ""), ("turbine", "1"), ("turbine", "2"), ("kiln", "")]
    assert [client.is_model_ready(*each) for each in asked] == [True, True, False, False]
    assert client.get_server_metadata() == shipped_server.get("/v2/").json()
    assert client.get_server_metadata()["extensions"] == ["binary_tensor_data"]
    model = client.get_model_metadata("turbine", "1")
    assert [tensor["shape"] for tensor in model["inputs"] + model["outputs"]] == [
        [-1, 9],
        [-1, 2],
        [-1],
    ]


@pytest.mark.parametrize("datatype", ["FP32", "FP64"])
@pytest.mark.parametrize("binary", [True, False])
@pytest.mark.parametrize("packing", [None, "gzip", "deflate"])
def test_the_sync_client(client, expected, datatype, binary, packing):
    options = {"request_compression_algorithm": packing, "response_compression_algorithm": packing}
    result = client.infer("turbine", features(ROWS, datatype, binary), request_id="7", **options)
    np.testing.assert_allclose(result.as_numpy("predictions"), expected, rtol=1e-5)
    assert result.as_numpy("quality").tolist() == [0, 1, 2, 2]
    assert (result.get_response()["id"], result.get_response()["model_version"]) == ("7", "1")


def test_the_async_client_with_chosen_outputs(shipped_server, expected):
    async def ask():
        async with triton_aio.InferenceServerClient(f"127.0.0.1:{shipped_server.port}") as client:
            outputs = [
                triton.InferRequestedOutput("quality"),
                triton.InferRequestedOutput("predictions", binary_data=False),
            ]
            calls = [
                client.infer("turbine", features(binary=b), "1", outputs) for b in (True, False)
            ]
            return await asyncio.gather(*calls)

    for result in asyncio.run(ask()):
        np.testing.assert_array_equal(result.as_numpy("predictions"), expected)
        assert ["data" in output for output in result.get_response()["outputs"]] == [False, True]


def test_kserves_client(shipped_server):
    if not (python := ROOT / ".venv/kserve/bin/python").exists():
        missing("KServe's client is not installed")
    script, rows = ROOT / "tests/api/routes/kserve_client.py", [READING, [60, *READING[1:]]]
    done = run(python, "-P", script, shipped_server.url, json.dumps(rows), env={"NO_PROXY": "*"})
    found = json.loads(done.stdout.splitlines()[-1])
    assert [found[probe] for probe in ("live", "ready", "model ready")] == [True] * 3
    answer = shipped_server.post("/predict", json={"features": rows, "intervals": True}).json()
    for tensors in (found["binary False"], found["binary True"]):
        assert tensors.pop("quality") == [0, 1]
        assert list(tensors) == ["predictions", "lower", "upper"]
        for name, values in tensors.items():
            np.testing.assert_array_equal(np.float32(values), np.float32(answer[name]))


def test_null_for_an_optional_field_is_as_if_it_were_absent(shipped_server):
    nulls = dict.fromkeys(("id", "parameters", "outputs"))
    response = shipped_server.post(ROUTE, json=nulls | {"inputs": [TENSOR | {"parameters": None}]})
    assert response.status_code == 200
    assert response.json() == shipped_server.post(ROUTE, json={"inputs": [TENSOR]}).json()
    nulls = {"parameters": dict.fromkeys(("intervals", "timeout", "binary_data_output", "asset"))}
    assert shipped_server.post(ROUTE, json=nulls | {"inputs": [TENSOR]}).json() == response.json()
    assert shipped_server.post(ROUTE, json={"inputs": [TENSOR], "asset": "a"}).status_code == 400


def test_naming_an_end_of_the_interval_asks_for_it(client, expected):
    result = client.infer("turbine", features(), outputs=[triton.InferRequestedOutput("upper")])
    assert (result.as_numpy("upper") > expected).tolist() == [[True] * 2] * 2 + [[False] * 2] * 2


def test_the_most_rows(client, expected):
    result = client.infer("turbine", features(np.tile(ROWS, (16384, 1))))
    np.testing.assert_array_equal(result.as_numpy("predictions"), np.tile(expected, (16384, 1)))
    with pytest.raises(InferenceServerException, match="limit of 65,536 rows"):
        client.infer("turbine", features(np.zeros((65537, 9))))


def test_nested_data_and_a_raw_tensor(shipped_server, expected):
    nested = shipped_server.post(ROUTE, json={"inputs": [TENSOR | {"data": [READING]}]}).json()
    np.testing.assert_allclose(nested["outputs"][0]["data"], expected[0], rtol=1e-6)
    raw = shipped_server.post(ROUTE, content=ROWS.astype("<f4").tobytes(), headers={HEADER: "0"})
    found = np.frombuffer(raw.content[int(raw.headers[HEADER]) : -4], "<f4").reshape(4, 2)
    np.testing.assert_allclose(found, expected, rtol=1e-5)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"name": "private"}, "The inputs are features"),
        ({"datatype": "BF16"}, "FP of 16 to 64 bits"),
        ({"datatype": "BYTES"}, "data[0] is not BYTES"),
        ({"shape": [9]}, "shape [rows, 9]"),
        ({"shape": [1, 8]}, "shape [rows, 9]"),
        ({"shape": [-1, 9]}, "shape[0]"),
        ({"shape": [2, 9]}, "2 rows of 9"),
        ({"data": [*READING[1:], "1"]}, "data[8]"),
        ({"data": [*READING[1:], [1]]}, "flat or nested"),
        ({"data": None}, "either data or"),
        ({"data": None, "parameters": {"binary_data_size": 36}}, "0 follow the JSON"),
        ({"parameters": {"shared_memory_region": "a"}}, "not supported"),
        ({"parameters": {"asset": "a"}}, "the request's own parameters"),
    ],
)
def test_a_bad_tensor_gets_its_cause(shipped_server, change, words):
    response = shipped_server.post(ROUTE, json={"inputs": [TENSOR | change]})
    assert response.status_code == 400
    assert words in response.json()["error"]
    assert "private" not in response.text


def test_every_error_has_the_protocols_shape(shipped_server, client):
    with pytest.raises(InferenceServerException, match="no model 'kiln'"):
        client.infer("kiln", features())
    assert list(shipped_server.get("/v2/absent").json()) == ["error"]
    assert shipped_server.post(ROUTE, content=b'{"x":' + b"[" * 50_000).status_code == 400
    choose, statuses = random.Random(0), set()
    tensor = TENSOR | {"data": None, "parameters": {"binary_data_size": 36}}
    text = json.dumps({"id": "a", "inputs": [tensor]}).encode()
    pieces = [b"[", b"NaN", b'"', b"9" * 30, b"\\ud800", b"\xff", b"-", b""]
    for _ in range(300):
        at = choose.randrange(len(text))
        mangled = text[:at] + choose.choice(pieces) + text[at + choose.randrange(3) :]
        length = choose.choice([len(mangled)] * 5 + [0, -1, "x", 10**30])
        body = mangled + choose.randbytes(36)
        statuses.add(
            shipped_server.post(ROUTE, content=body, headers={HEADER: str(length)}).status_code
        )
    assert statuses == {200, 400}


def columns(rows=ROWS):
    """As MLServer's pandas codec writes them, but backwards."""
    return [
        {
            "name": name,
            "shape": [len(values), 1],
            "datatype": "FP64",
            "parameters": {"content_type": None},
            "data": [value if np.isfinite(value) else None for value in values],
        }
        for name, values in zip(INPUTS[::-1], rows.T[::-1], strict=True)
    ]


def test_a_tensor_for_each_column_and_for_each_output(shipped_server, expected):
    body = {"parameters": {"content_type": "pd"}, "inputs": columns()}
    usual = shipped_server.post(ROUTE, json=body).json()["outputs"][0]["data"]
    np.testing.assert_array_equal(np.array(usual, np.float32).reshape(4, 2), expected)
    body["outputs"] = [{"name": "NOX"}, {"name": "flags"}]
    nox, flags = shipped_server.post(ROUTE, json=body).json()["outputs"]
    np.testing.assert_array_equal(np.array(nox["data"], np.float32), expected[:, 1])
    assert (nox["shape"], flags["shape"], flags["data"][:11]) == ([4, 1], [4, 10], [0] * 10 + [1])


@pytest.mark.parametrize("binary", [True, False])
def test_columns_of_every_type_in_one_request(client, shipped_server, binary):
    types = "INT8", "INT16", "UINT8", "FP16", "INT32", "UINT16", "UINT64", "UINT32", "INT64"
    row, tensors = [-5, 1013, 80, 3.5, 25, 1086, 549, 133, 12], []
    for name, value, kind in zip(INPUTS, row, types, strict=True):
        values = np.array([value] * 2, kind.lower().replace("fp", "float"))
        tensors.append(triton.InferInput(name, [2], kind).set_data_from_numpy(values, binary))
    wanted = np.float32(shipped_server.predict([row] * 2).json()["predictions"])
    np.testing.assert_array_equal(client.infer("turbine", tensors).as_numpy("predictions"), wanted)


@pytest.mark.parametrize(
    ("inputs", "words"),
    [
        (columns()[1:], "none for 'CDP'"),
        ([*columns(), columns()[0]], "the same name"),
        ([*columns(), columns()[0] | {"name": "private"}], "inputs[9] is none"),
        ([*columns(), TENSOR], "inputs[9] is none"),
        ([*columns()[1:], columns(ROWS[:2])[0]], "CDP has 2 rows, but AT has 4"),
        ([*columns()[1:], columns()[0] | {"shape": [2, 2]}], "[rows] or [rows, 1]"),
        ([], "none for 'AT'"),
    ],
    ids=["lacking", "twice", "unknown", "both layouts", "uneven", "a matrix", "none"],
)
def test_bad_columns_get_their_cause(shipped_server, inputs, words):
    response = shipped_server.post(ROUTE, json={"inputs": inputs})
    assert (response.status_code, "private" in response.text) == (400, False)
    assert words in response.json()["error"]


def test_the_metadata_names_the_columns(client):
    model = client.get_model_metadata("turbine")
    assert model["inputs"][0]["parameters"] == {"columns": INPUTS}
    assert model["outputs"][0]["parameters"] == {"columns": ["CO", "NOX"]}
    with pytest.raises(InferenceServerException, match="The outputs are predictions"):
        client.infer("turbine", features(), outputs=[triton.InferRequestedOutput("SO2")])
