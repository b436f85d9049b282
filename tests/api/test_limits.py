"""Batching and the limits. A file in the server's folder holds its large batches back."""

import gzip
import json
import signal
import socket
import zlib

import numpy as np
import pytest

from tests.support.server import READING, Raw, Server, altered, eventually, request_bytes

HELD = """
import os, pathlib, threading, time
from sensorserve.inference.predictor import Predictor
real = Predictor.__call__
def call(self, *rows):
    if threading.current_thread().name.startswith("batch"):
        pathlib.Path("running").touch()
        while os.path.exists("hold"):
            time.sleep(0.01)
    if os.path.exists("fault"):
        raise RuntimeError("CUDA error: an illegal memory access was encountered")
    return real(self, *rows)
Predictor.__call__ = call
"""
LIMITS = {
    "SENSORSERVE_MAX_BATCH_ROWS": 64,
    "SENSORSERVE_MAX_QUEUED_ROWS": 10_000,
    "SENSORSERVE_MAX_QUEUED_BYTES": 6_000_000,
    "SENSORSERVE_MAX_BODY_BYTES": 2_000_000,
    "SENSORSERVE_UPLOAD_SECONDS": 4,
}
LARGE = [READING] * 4000


@pytest.fixture(scope="module")
def server(tmp_path_factory, device):
    with Server(tmp_path_factory.mktemp("load"), command=altered(HELD), env=LIMITS) as server:
        yield server


def at_once(server, requests):
    """The server is paused while they arrive, so it finds them all in one turn."""
    connections = [Raw(server, b"GET /health/live HTTP/1.1\r\n\r\n") for _ in requests]
    for connection in connections:
        while not connection.socket.recv(4096).endswith(b"}"):
            pass
    server.process.send_signal(signal.SIGSTOP)
    try:
        for connection, features in zip(connections, requests, strict=True):
            connection.send(request_bytes(features))
    finally:
        server.process.send_signal(signal.SIGCONT)
    return [connection.answer() for connection in connections]


def test_requests_merge_and_each_gets_what_it_gets_alone(server):
    rows = (np.array(READING) * np.random.default_rng(0).uniform(0.9, 1.1, (40, 9))).tolist()
    rows[5][2], rows[20] = None, [None] * 9
    requests = [rows[i : i + (1, 3, 7)[i % 3]] for i in range(31)]
    alone = [server.predict(features).content for features in requests]
    calls = server.metric("batch_rows_count")
    *good, short = at_once(server, [*requests, [[1.0]]])
    assert ([body for *_, body in good], short[0]) == (alone, 422)
    assert server.metric("batch_rows_count") - calls <= 3


def test_the_batch_limit_counts_rows(server):
    calls = server.metric("batch_rows_count")
    assert [status for status, *_ in at_once(server, [[READING] * 50] * 10)] == [200] * 10
    assert server.metric("batch_rows_count") - calls == 10


def test_a_full_queue_refuses_and_a_client_that_leaves_is_dropped(server):
    hold, rows = server.folder / "hold", server.metric("rows_total")
    hold.touch()
    (server.folder / "running").unlink(missing_ok=True)
    left = server.metric("requests_total", status="499")
    try:
        running = Raw(server, request_bytes(LARGE))
        eventually((server.folder / "running").exists)
        staying, leaving = (Raw(server, request_bytes(LARGE)) for _ in range(2))
        eventually(lambda: server.metric("queued_rows") == 8000)
        refused = server.predict(LARGE)
        assert (refused.status_code, refused.headers["retry-after"]) == (503, "1")
        assert "10,000 rows" in refused.text
        assert server.get("/health/ready").status_code == server.predict(READING).status_code == 200
        staying.socket.shutdown(socket.SHUT_WR)  # It has not left, and still gets its answer.
        leaving.socket.close()
        eventually(lambda: server.metric("requests_total", status="499") > left)
    finally:
        hold.unlink()
    assert (running.answer()[0], staying.answer()[0]) == (200, 200)
    assert (server.metric("rows_total") - rows, server.metric("queued_rows")) == (8001, 0)


def test_a_lone_request_over_the_budget_fits_though_bytes_follow_it(server):
    request = request_bytes([[1] * 9] * 65_000)  # With its readings and results, 8.6 MB.
    assert Raw(server, request + b"\r\n").answer()[0] == 200


def test_a_v2_timeout_ends_the_wait(server):
    tensor = {"name": "features", "datatype": "FP32", "shape": [4000, 9], "data": LARGE}
    (server.folder / "hold").touch()
    try:
        body = {"inputs": [tensor], "parameters": {"timeout": 50_000}}
        response = server.post("/v2/models/turbine/infer", json=body)
    finally:
        (server.folder / "hold").unlink()
    assert (response.status_code, "timeout" in response.json()["error"]) == (408, True)


def test_slow_uploads_are_bounded_in_memory_and_time(server):
    start = b"POST /predict HTTP/1.1\r\nContent-Length: 2000000\r\n\r\n" + b" " * 1_900_000
    in_headers, silent = Raw(server, b"POST /predict HTTP/1.1\r\nHo"), Raw(server)
    small = Raw(server, request_bytes(READING)[:-1])
    uploads = [Raw(server, start) for _ in range(4)]
    assert server.get("/health/live").status_code == 200
    assert sorted(upload.answer()[0] for upload in uploads) == [408, 408, 408, 503]
    assert (in_headers.answer()[0], small.answer()[0]) == (408, 408)
    with silent.socket:
        assert silent.socket.recv(1) == b""
    assert server.predict(LARGE).status_code == 200


BODY = json.dumps({"features": READING}).encode()


COMPRESSED = {
    "gzip": ("gzip", gzip.compress(BODY), 200),
    "deflate": ("deflate", zlib.compress(BODY), 200),
    "too large once unpacked": ("gzip", gzip.compress(BODY + b" " * 2_000_000), 413),
    "cut short": ("gzip", gzip.compress(BODY)[:-5], 422),
    "not compressed": ("gzip", BODY, 422),
    "an unknown encoding": ("br", BODY, 415),
}


@pytest.mark.parametrize(("encoding", "content", "status"), COMPRESSED.values(), ids=COMPRESSED)
def test_compressed_bodies(server, encoding, content, status):
    response = server.post("/predict", content=content, headers={"content-encoding": encoding})
    assert response.status_code == status


def test_a_fault_far_into_a_large_body_is_placed(server):
    for row, place in (([1], [9000]), ([*READING[1:], "x"], [9000, 8])):
        (fault,) = server.predict([READING] * 9000 + [row]).json()["detail"]
        assert fault["loc"] == ["body", "features", *place]


def test_a_fatal_device_error_fails_the_probes_and_ends_the_process(tmp_path, device):
    """The error is a planted one."""
    with Server(tmp_path, command=altered(HELD)) as server:
        (tmp_path / "fault").touch()
        assert "illegal memory access" in server.predict(READING).json()["detail"]
        for route in ("/health/live", "/health/ready"):
            assert server.get(route).status_code == 503
        assert server.process.wait(60) == 1
