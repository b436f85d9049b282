"""POST /predict on the shipped model, through a real server."""

import json
import random
import socket
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import safetensors

from sensorserve.common import bundle
from tests.support.needs import need_data
from tests.support.server import INPUTS, READING

NAMED = dict(zip(INPUTS, READING, strict=True))
TAIL = ", ".join(map(str, READING[1:]))


def by_numpy(readings):
    """The shipped model, worked out from its file with no code of ours."""
    with safetensors.safe_open(bundle.MODELS / "turbine/1.safetensors", "np") as file:
        card = json.loads(file.metadata()["sensorserve.card"])
        weights = {name: file.get_tensor(name) for name in list(file.keys())}
    x = (readings - [c["mean"] for c in card["inputs"]]) / [c["scale"] for c in card["inputs"]]
    for layer in ("input", "hidden.0", "output"):
        x = x @ weights[f"{layer}.weight"].T + weights[f"{layer}.bias"]
        x = x if layer == "output" else x / (1 + np.exp(-x))
    return x * [c["scale"] for c in card["outputs"]] + [c["mean"] for c in card["outputs"]]


def test_an_answer(shipped_server):
    answer = shipped_server.predict([READING]).json()
    np.testing.assert_allclose(answer.pop("predictions"), by_numpy(np.array([READING])), rtol=1e-5)
    assert answer == {
        "model": "turbine",
        "version": "1",
        "outputs": ["CO", "NOX"],
        "quality": ["good"],
        "flags": [],
    }


def test_every_spelling_of_a_row_gets_the_same_answer(shipped_server):
    expected = shipped_server.predict([READING]).json()
    backwards = dict(reversed(NAMED.items()))
    for features in (READING, NAMED, [backwards], [[int(v) if v % 1 == 0 else v for v in READING]]):
        assert shipped_server.predict(features).json() == expected
    for route in ("/models/turbine/predict", "/models/turbine/versions/1/predict"):
        assert shipped_server.predict(READING, route).json() == expected
    mixed = shipped_server.predict([READING, NAMED]).json()
    assert mixed["predictions"] == expected["predictions"] * 2
    body = json.dumps({"features": READING}).encode()
    form = {"content-type": "application/x-www-form-urlencoded"}
    for content, headers in ((body, {}), (body, form), (b"\xef\xbb\xbf" + body, {})):
        assert shipped_server.post("/predict", content=content, headers=headers).json() == expected


def test_a_bad_row_never_fails_the_others(shipped_server):
    rows = [NAMED, NAMED | {"AH": None}, NAMED | {"AT": 90}, NAMED | {"AT": 1e39}, [3e38] * 9]
    answer = shipped_server.predict([*rows, [None] * 9]).json()
    assert answer["quality"] == ["good", "uncertain", "uncertain", "bad", "bad", "bad"]
    assert answer["predictions"][3:] == [[None, None]] * 3
    assert np.isfinite(answer["predictions"][:3]).all()
    assert answer["flags"][:2] == [
        {"row": 1, "input": "AH", "code": "missing"},
        {"row": 2, "input": "AT", "code": "out_of_range"},
    ]


BAD_REQUESTS = {
    "NaN": (f'{{"features": [[NaN, {TAIL}]]}}', ["features", 0, 0], "send null"),
    "infinity": (f'{{"features": [-Infinity, {TAIL}]}}', ["features", 0], "finite"),
    "an overflowing number": ('{"features": [{"AT": 1e999}]}', ["features", 0, "AT"], "finite"),
    "5,000 digits": ('{"features": [1' + "0" * 5000 + "]}", ["features", 0], "finite"),
    "a boolean": (
        f'{{"features": [{READING}, [true, {TAIL}]]}}',
        ["features", 1, 0],
        "true or false",
    ),
    "text": (f'{{"features": [["1.5", {TAIL}]]}}', ["features", 0, 0], "not text"),
    "a list as a reading": (
        f'{{"features": [[[{READING}]]]}}',
        ["features", 0, 0, 0],
        "not a list",
    ),
    "a short row": (f'{{"features": [{READING}, [1, 2]]}}', ["features", 1], "9 readings (AT, AP"),
    "a number among rows": (
        f'{{"features": [{READING}, 5]}}',
        ["features", 1],
        "list or an object",
    ),
    "a row among numbers": (f'{{"features": [[1], {TAIL}]}}', ["features", 0], "9 readings"),
    "a list in a flat row": (f'{{"features": [{TAIL}, [1]]}}', ["features", 8], "number or null"),
    "a misspelt input": (
        json.dumps({"features": NAMED}).replace("TAT", "TATT"),
        ["features", "TATT"],
        "is 'TAT'",
    ),
    "an input in lower case": (
        json.dumps({"features": NAMED}).replace("CDP", "cdp"),
        ["features", "cdp"],
        "is 'CDP'",
    ),
    "an absent input": ('{"features": [{"AT": 1}]}', ["features", 0, "AP"], "send null"),
    "no rows": ('{"features": []}', ["features"], "empty"),
    "an empty row": ('{"features": [[]]}', ["features", 0], "not 0"),
    "null features": ('{"features": null}', ["features"], "must be a row"),
    "a misspelt field": ('{"feature": [1]}', ["feature"], "nearest is 'features'"),
    "a lone surrogate": ('{"\\ud800": 1}', ["?"], "no field"),
    "a number for intervals": ('{"features": [1], "intervals": 1}', ["intervals"], "true or false"),
    "no features": ("{}", ["features"], "required"),
    "not an object": ("[1]", [], "must be an object"),
    "an empty body": ("", [], "not JSON"),
    "a trailing comma": ('{"features": [1,]}', [], "line 1, column"),
    "not UTF-8": (b'{"features": {"\xff": 1}}', [], "not UTF-8"),
    "deep nesting": ("[" * 100_000, [], "nested"),
    "a flood of brackets": ("[" * 300_000, ["features"], "nesting"),
    "another server's field": (
        f'{{"instances": [{READING}]}}',
        ["instances"],
        "nearest is 'features'",
    ),
    "a number for the asset": (
        f'{{"features": {READING}, "asset": 7}}',
        ["asset"],
        "text of at most 128 characters",
    ),
}


@pytest.mark.parametrize(("body", "place", "words"), BAD_REQUESTS.values(), ids=BAD_REQUESTS)
def test_a_bad_request_names_the_place(shipped_server, body, place, words):
    response = shipped_server.post("/predict", content=body)
    assert response.status_code == 422
    (fault,) = response.json()["detail"]
    assert fault["loc"] == ["body", *place]
    assert words in fault["msg"]


def test_a_field_in_the_query_is_refused_and_other_parameters_are_not(shipped_server):
    for query in ("asset=a", "intervals=true"):
        response = shipped_server.predict(READING, f"/predict?{query}")
        assert (response.status_code, "belongs in the body" in response.text) == (422, True)
    assert shipped_server.predict(READING, "/predict?cache=1").status_code == 200


def test_a_refused_body_is_neither_echoed_nor_logged(shipped_server):
    for body in (b'{"features": ["private"]}', b"private\xff", b'{"features": private}'):
        assert "private" not in shipped_server.post("/predict", content=body).text
    assert "private" not in shipped_server.log


def test_mangled_bodies_never_cause_a_server_error(shipped_server):
    choose, whole = random.Random(0), json.dumps({"features": [READING, NAMED]}).encode()
    pieces = [b"[", b"]", b"{", b"}", b'"', b",", b"null", b"e308", b"\\u", b"\xff", b"-", b""]
    statuses = set()
    for _ in range(500):
        at = choose.randrange(len(whole))
        body = whole[:at] + choose.choice(pieces) + whole[at + choose.randrange(8) :]
        response = shipped_server.post("/predict", content=body)
        json.loads(response.text, parse_constant=pytest.fail)
        statuses.add(response.status_code)
    assert statuses == {200, 422}


def test_the_row_limit(shipped_server):
    assert len(shipped_server.predict([READING] * 65536).json()["predictions"]) == 65536
    response = shipped_server.predict([READING] * 65537)
    assert response.status_code == 422
    assert "65,536 rows" in response.text


def test_the_body_limit(shipped_server):
    with socket.create_connection(("127.0.0.1", shipped_server.port), timeout=30) as connection:
        connection.sendall(b"POST /predict HTTP/1.1\r\nHost: x\r\nContent-Length: 8388609\r\n\r\n")
        assert connection.recv(12) == b"HTTP/1.1 413"  # Before any of the body is sent.
    response = shipped_server.post("/predict", content=iter([b" " * 2**20] * 9))
    assert response.status_code == 413
    assert "8,388,608 bytes" in response.json()["detail"]


def test_concurrent_requests_get_what_they_get_alone(shipped_server):
    rows = (np.array(READING) * np.random.default_rng(0).uniform(0.99, 1.01, (40, 9))).tolist()
    alone = [shipped_server.predict(row).json()["predictions"][0] for row in rows]
    parts = [slice(i, i + (1, 3, 7)[i % 3]) for i in range(31)]
    with ThreadPoolExecutor(32) as pool:
        *good, short = pool.map(shipped_server.predict, [*(rows[p] for p in parts), [[1.0]]])
    assert [response.json()["predictions"] for response in good] == [alone[p] for p in parts]
    assert short.status_code == 422


def test_real_readings_from_a_later_year(shipped_server):
    table = np.loadtxt(need_data("turbine/gt_2014.csv"), delimiter=",", skiprows=1)
    predictions = np.array(shipped_server.predict(table[:, :9].tolist()).json()["predictions"])
    np.testing.assert_allclose(predictions, by_numpy(table[:, :9]), rtol=1e-5, atol=1e-4)
    assert np.corrcoef(predictions[:, 0], table[:, 9])[0, 1] > 0.5
    assert np.corrcoef(predictions[:, 1], table[:, 10])[0, 1] > 0.5
