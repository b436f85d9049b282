"""The key, the guarded routes, request ids, logs and traces."""

import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from tests.support.browser import open_page
from tests.support.server import READING, Server, eventually

KEY = "sésame-4711"
SIGNED = {"X-API-Key": KEY.encode()}
TRACE = "0af7651916cd43dd8448eb211c80319c"


@pytest.fixture(scope="module")
def collector():
    """Receives OTLP, and serves a blank page as another site."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["content-length"]))
            for resource in ExportTraceServiceRequest.FromString(body).resource_spans:
                server.spans += [span for scope in resource.scope_spans for span in scope.spans]
            self.do_GET()

        def do_GET(self):
            self.send_response(200)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.spans, server.url = [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture(scope="module")
def locked(tmp_path_factory, collector, device):
    env = {
        "SENSORSERVE_API_KEY": KEY,
        "SENSORSERVE_LOG_FORMAT": "json",
        "SENSORSERVE_ACCESS_LOG": 1,
        "SENSORSERVE_TRACES": 1,
        "OTEL_EXPORTER_OTLP_ENDPOINT": collector.url,
        "OTEL_BSP_SCHEDULE_DELAY": 100,
        "NO_PROXY": "*",
    }
    with Server(tmp_path_factory.mktemp("locked"), env=env) as server:
        yield server


def test_only_the_probes_and_the_pages_files_are_open(locked):
    document = locked.get("/openapi.json", headers=SIGNED).json()
    routes = [(method, path) for path, methods in document["paths"].items() for method in methods]
    routes += [("get", path) for path in ("/", "/static/main.js", "/docs", "/openapi.json", "/x")]
    answered = [path for m, path in routes if locked.client.request(m, path).status_code != 401]
    probes = [f"{prefix}/health/{probe}" for prefix in ("", "/v2") for probe in ("live", "ready")]
    assert answered == [*probes, "/", "/static/main.js", "/docs"]
    assert "401" in document["paths"]["/predict"]["post"]["responses"]
    assert list(locked.get("/v2").json()) == ["error"]


@pytest.mark.parametrize(
    ("name", "value", "status"),
    [
        ("X-API-Key", KEY, 200),
        ("Authorization", f"bearer {KEY}", 200),
        ("Authorization", f"Basic {KEY}", 401),
        ("X-API-Key", KEY[:-1], 401),
        ("X-API-Key", "", 401),
    ],
)
def test_the_key(locked, name, value, status):
    response = locked.post("/predict", json={"features": READING}, headers={name: value.encode()})
    assert response.status_code == status


def test_the_page_asks_for_the_key(locked):
    with open_page(f"{locked.url}/#models") as page:
        for key, words in (("wrong", "That key is wrong."), (KEY, "Try a prediction")):
            page.get_by_label("API key").fill(key)
            page.get_by_role("button", name="Connect").click()
            page.get_by_text(words).wait_for()


def test_request_ids_reach_the_json_log_and_the_key_does_not(locked):
    asked = ["order-17", "two words", "two words"]
    ids = [
        locked.get("/models", headers=SIGNED | {"X-Request-ID": a}).headers["x-request-id"]
        for a in asked
    ]
    assert (ids[0], len({*ids, *asked})) == ("order-17", 4)
    eventually(lambda: ids[2] in locked.log)
    entries = {entry.get("request_id"): entry for entry in map(json.loads, locked.log.splitlines())}
    assert (entries["order-17"]["path"], entries["order-17"]["status"]) == ("/models", 200)
    assert "same-4711" not in locked.log


def test_a_trace_reaches_a_collector(locked, collector):
    headers = SIGNED | {"traceparent": f"00-{TRACE}-b7ad6b7169203331-01"}
    locked.post("/models/turbine/predict", json={"features": READING}, headers=headers)
    name = "POST /models/{name}/predict"
    (span,) = eventually(lambda: [span for span in collector.spans if span.name == name])
    assert span.trace_id.hex() == TRACE


@pytest.mark.parametrize(
    "headers",
    [
        {"X-Forwarded-For": "127.0.0.1"},
        {"Forwarded": "for=192.0.2.1"},
        {"Origin": "https://other.example"},
        {"Origin": "null"},
        {"Origin": "http://127.0.0.1:1"},
        {"Origin": "http://rebound.example", "Host": "rebound.example"},
        {"Sec-Fetch-Site": "cross-site"},
    ],
)
def test_without_a_key_the_guard_takes_direct_local_clients_only(shipped_server, headers):
    assert shipped_server.post("/health/ops", headers=headers).status_code == 403
    assert shipped_server.post("/predict", json={"features": READING}, headers=headers).is_success


def test_another_sites_page_cannot_start_the_diagnostics(shipped_server, collector):
    before, target = shipped_server.metric("requests_total", status="403"), shipped_server.url
    with open_page(f"{collector.url}/", also=target) as page:
        page.evaluate(f"fetch('{target}/health/ops', {{method: 'POST', mode: 'no-cors'}})")
    assert shipped_server.metric("requests_total", status="403") == before + 1
