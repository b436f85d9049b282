"""The fast path and the router give the same answers, however a request arrives."""

import contextlib
import json
import random
import time
from itertools import pairwise

import httpx
import pytest
import requests

from tests.support.browser import open_page
from tests.support.proxy import stripping_proxy
from tests.support.server import INPUTS, KEY, READING, Raw, Server, altered, eventually

# Some readings make the model fail, as a fault of ours or a lack of memory would. And it logs
# each head that is parsed.
FAULTY = """
from sensorserve.inference.predictor import Predictor
real = Predictor.__call__
def call(self, readings, *history):
    if readings[0, 0] in (500, 503):
        raise ZeroDivisionError("planted") if readings[0, 0] == 500 else MemoryError
    return real(self, readings, *history)
Predictor.__call__ = call

from sensorserve.server import connection
parse = connection.Head
def head(parser, url, lines, prefix):
    print("parsed", dict(lines).get(b"x-request-id", b"").decode(), flush=True)
    return parse(parser, url, lines, prefix)
connection.Head = head
"""
ROUTES = [
    *("/predict", "/models/turbine/predict", "/models/turbine/versions/1/predict"),
    *("/v2/models/turbine/infer", "/v2/models/turbine/versions/1/infer"),
]
WRONG_ROUTES = [
    "/predict?asset=a",
    "/models/kiln/predict",
    "/models/turbine/versions/2/predict",
    "/v2/models/x/infer",
]


@pytest.fixture(scope="module")
def locked(tmp_path_factory, device):
    """`sensorserve serve`, with a key, a prefix, planted faults and an asset that has offsets."""
    folder, flags = tmp_path_factory.mktemp("fast"), ("--root-path", "/plant/ml/")
    env = {"SENSORSERVE_API_KEY": KEY}
    with Server(folder, *flags, command=altered(FAULTY), env=env, key=KEY) as server:
        body = {"features": READING, "measured": {"NOX": 65}, "asset": "a"}
        server.post("/models/turbine/observations", json=body).raise_for_status()
        yield server


def generate(choose):
    """Returns a route, headers and a body. Most are valid."""
    route = choose.choice(ROUTES * 5 + WRONG_ROUTES)
    rows = [
        [
            choose.choice([value * choose.uniform(0.99, 1.01)] * 20 + [None, 1e4, 1e39])
            for value in READING
        ]
        for _ in range(choose.choice([1, 1, 1, 2, 17, 300]))
    ]
    rows[0][0] = choose.choice([rows[0][0]] * 20 + [500, 503])
    options = {"intervals": choose.random() < 0.3, "asset": choose.choice([None, "", "a", "b"])}
    if "/v2" in route:
        tensor = {"name": "features", "datatype": "FP64", "shape": [len(rows), 9], "data": rows}
        parameters = options | {"binary_data_output": choose.random() < 0.3, "timeout": 1}
        document = {"id": "7", "inputs": [tensor], "parameters": parameters}
    else:
        named = [dict(zip(INPUTS, row, strict=True)) for row in rows]
        document = {"features": choose.choice([rows, rows[0], named, named[0]])}
        document |= choose.choice([{}, options])
    body = json.dumps(document).encode()
    if choose.random() < 0.2:
        at = choose.randrange(len(body))
        body = body[:at] + choose.choice([b"", b"]", b"NaN", b'"', b"\xff"]) + body[at + 1 :]
    keys = [f"X-API-Key: {KEY}", f"Authorization: Bearer {KEY}"] * 5 + ["X-API-Key: no", "A: b"]
    connection = choose.choice(["keep-alive", "keep-alive", "close"])
    headers = [choose.choice(keys), f"Connection: {connection}", "X-Request-ID: r-1", "Host: x"]
    return route, headers, body


def exchange(server, route, headers, framing, payload, cuts=()):
    data = "\r\n".join([f"POST {route} HTTP/1.1", *headers, framing, "", ""]).encode() + payload
    connection, edges = Raw(server), [0, *sorted(cut % len(data) for cut in cuts), len(data)]
    with contextlib.suppress(ConnectionError):  # A refusal need not wait for the body.
        for start, end in pairwise(edges):
            connection.send(data[start:end])
            time.sleep(0.002 * bool(cuts))
    status, found, body = connection.answer()
    return status, sorted((k.lower(), v) for k, v in found.items() if k != "date"), body


@pytest.mark.parametrize(
    "name", ["shipped_server", "locked", pytest.param("plain_uvicorn", marks=pytest.mark.full)]
)
def test_both_paths_give_the_same_answer(request, name, device):
    """A body in chunks always goes to the router, and the metric proves which path ran."""
    server, choose, statuses = request.getfixturevalue(name), random.Random(name), set()
    taken = server.metric("fast_path_total")
    for _ in range(200):
        route, headers, body = generate(choose)
        cuts = [choose.randrange(10**6) for _ in range(choose.randrange(3))]
        chunked = b"%x\r\n%s\r\n0\r\n\r\n" % (len(body), body)
        routed = exchange(server, route, headers, "Transfer-Encoding: chunked", chunked)
        whole = exchange(server, route, headers, f"Content-Length: {len(body)}", body, cuts)
        assert whole == routed, (route, headers, body)
        taken += whole[0] in (200, 500, 503) and device == "cpu"  # It reached the model.
        assert server.metric("fast_path_total") == taken
        assert ("x-request-id", "r-1") in whole[1]
        statuses.add(whole[0])
    refusals = {"shipped_server": set(), "locked": {401, 500, 503}, "plain_uvicorn": {401}}
    assert statuses == {200, 400, 404, 422} | refusals[name]


def test_a_fault_is_json_and_is_logged_under_the_requests_id(locked):
    response = locked.predict([500, *READING[1:]])
    assert (response.status_code, "log" in response.json()["detail"]) == (500, True)
    request_id = response.headers["x-request-id"]
    eventually(lambda: "planted" in locked.log.partition(f" {request_id}\n")[2])


@pytest.mark.parametrize("library", [httpx.Client, requests.Session], ids=["httpx", "requests"])
def test_real_clients_always_take_it(shipped_server, library, device, monkeypatch):
    monkeypatch.setenv("NO_PROXY", "*")
    before = shipped_server.metric("fast_path_total")
    with library() as client:
        for _ in range(100):
            client.post(f"{shipped_server.url}/predict", json={"features": READING}).json()
    assert shipped_server.metric("fast_path_total") - before == 100 * (device == "cpu")


def test_a_repeated_head_is_parsed_once_and_each_body_gets_its_own_answer(locked):
    """The bodies have one length. Those with an x are declined, and go to the router."""

    def ask(first):
        body = json.dumps({"features": READING}).replace("15.0", first)
        response = locked.post("/predict", content=body, headers={"X-Request-ID": "repeated"})
        return response.status_code, response.content, response.headers.get("connection")

    firsts = ["15.0", "16.0", "15.x", "null", "15.x", "15.0"]
    in_a_row = [ask(first) for first in firsts]
    assert locked.log.count("parsed repeated") == 1
    assert [status for status, *_ in in_a_row] == [200, 200, 422, 200, 422, 200]
    assert [locked.get("/v2") and ask(first) for first in firsts] == in_a_row
    assert locked.log.count("parsed repeated") == 7


def test_the_prefix_may_be_left_on_or_taken_off(locked):
    before, plain = locked.metric("fast_path_total"), locked.predict(READING).json()
    assert locked.predict(READING, "/plant/ml/predict").json() == plain
    assert locked.metric("fast_path_total") - before == 2
    assert locked.get("/openapi.json").json()["servers"] == [{"url": "/plant/ml"}]
    assert locked.get("/models/").headers["location"] == f"{locked.url}/plant/ml/models"
    assert httpx.get(f"{locked.url}/plant/ml/health/live", trust_env=False).status_code == 200
    assert httpx.get(f"{locked.url}/plant/ml/models", trust_env=False).status_code == 401


@pytest.mark.full
def test_the_docs_send_a_request_offline_with_a_key_and_behind_a_proxy(locked):
    with stripping_proxy("/plant/ml", locked.port) as url, open_page(f"{url}/docs") as page:
        for key, words in (("wrong", "That key is wrong."), (KEY, "Open Inference Protocol")):
            page.get_by_label("API key").fill(key)
            page.get_by_role("button", name="Connect").click()
            page.get_by_text(words).first.wait_for()
        page.locator("#operations-predict-predict .opblock-summary-control").click()
        page.get_by_role("button", name="Try it out").click()
        with page.expect_response(f"{url}/predict") as sent:
            page.get_by_role("button", name="Execute").click()
        assert sent.value.json()["quality"] == ["good"]
        page.goto(f"{url}/redoc")
        page.get_by_text("Predicts with the live version of the default model.").wait_for()


def test_plain_uvicorn_names_an_offer_to_upgrade(plain_uvicorn):
    offer = ["Connection: Upgrade, HTTP2-Settings", "Upgrade: h2c", f"X-API-Key: {KEY}"]
    body = json.dumps({"features": READING}).encode()
    found = exchange(plain_uvicorn, "/predict", offer, f"Content-Length: {len(body)}", body)
    assert (found[0], b"HTTP/2 upgrade" in found[2]) == (422, True)
