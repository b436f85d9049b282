"""What `sensorserve serve` does with a connection: pipelining, half-closing and bad HTTP."""

import contextlib
import json
import random
import socket
import threading
import time

import pytest

from tests.support.server import READING, Raw, memory_growth, request_bytes

ONE, LAST = request_bytes(READING), b"GET /v2 HTTP/1.0\r\n\r\n"
HEAD, BODY = ONE.split(b"\r\n\r\n")


def in_chunks(body):
    return b"POST /predict HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n%x\r\n%s\r\n0\r\n\r\n" % (
        len(body),
        body,
    )


def answers(connection):
    """Everything up to the connection's end, split into answers."""
    with connection.socket, connection.socket.makefile("rb") as stream:
        return stream.read().split(b"HTTP/1.1 ")[1:]


@pytest.mark.parametrize("piece", [1, 2, 61, 5000, 10**7], ids="{} bytes at a time".format)
def test_pipelined_answers_keep_their_order(shipped_server, piece):
    choose = random.Random(piece)
    sizes = [0, 1, 2, 3] + [200, 3000] * (piece > 100)
    counts = [choose.choice(sizes) for _ in range(30 if piece > 2 else 6)]
    bodies = (json.dumps({"features": [READING] * n}).encode() + b"\r\n\r\n" for n in counts)
    sized = b"POST /predict HTTP/1.1\r\nContent-Length: %d\r\n\r\n%s"
    data = b"".join(choose.choice([sized % (len(b), b), in_chunks(b)]) for b in bodies) + LAST
    connection = Raw(shipped_server)
    for first in range(0, len(data), piece):
        connection.send(data[first : first + piece])
        time.sleep(0.0005)
    assert [answer.count(b'"good"') for answer in answers(connection)[:-1]] == counts


def test_700_requests_and_the_start_of_another(shipped_server):
    connection, found = Raw(shipped_server, ONE * 700 + ONE[:20]), b""
    while found.count(b"HTTP/1.1 ") < 700:
        found += connection.socket.recv(1 << 20) or pytest.fail("it closed the connection")
    connection.send(ONE[20:] + LAST)
    assert (found.count(b"HTTP/1.1 200"), len(answers(connection))) == (700, 2)


@pytest.mark.parametrize("reads", [True, False], ids=["reading", "not reading"])
@pytest.mark.parametrize("rows", [250, 3000])
def test_a_pipelining_client_meets_back_pressure(shipped_server, rows, reads):
    connection, data = Raw(shipped_server), request_bytes([READING] * rows) * 20

    def until_closed(step):
        def repeat():
            with contextlib.suppress(OSError):
                while step() != b"":
                    pass

        thread = threading.Thread(target=repeat)
        thread.start()
        return thread

    with memory_growth(shipped_server) as growth, connection.socket:
        threads = [until_closed(lambda: connection.send(data))]
        threads += [until_closed(lambda: connection.socket.recv(1 << 20))] if reads else []
        for _ in range(20):
            assert shipped_server.predict(READING).status_code == 200
            time.sleep(0.1)
        connection.socket.shutdown(socket.SHUT_RDWR)
        for thread in threads:
            thread.join()
    assert growth() < 30e6


HALF_CLOSED = {
    "the fast path": (ONE, 1),
    "the router": (in_chunks(BODY), 1),
    "a thread": (request_bytes([READING] * 60_000), 1),
    "a probe": (b"GET /health HTTP/1.1\r\n\r\n", 1),
    "a pipeline": (ONE * 3 + in_chunks(BODY) * 3, 6),
    "an unfinished body": (ONE + ONE[:-1], 1),
}


@pytest.mark.parametrize(("data", "count"), HALF_CLOSED.values(), ids=HALF_CLOSED)
def test_a_client_that_half_closes_is_answered(shipped_server, data, count):
    connection = Raw(shipped_server, data)
    connection.socket.shutdown(socket.SHUT_WR)
    assert [answer[:3] for answer in answers(connection)] == [b"200"] * count


def test_head_and_expecting_requests(shipped_server):
    probes = [f"{prefix}/health/{probe}" for prefix in ("", "/v2") for probe in ("live", "ready")]
    for route in ("/", "/health", "/v2/models/turbine/ready", *probes):
        response = shipped_server.client.head(route)
        assert (response.status_code, response.content) == (200, b"")
    connection = Raw(shipped_server, HEAD + b"\r\nExpect: 100-continue\r\n\r\n")
    assert connection.socket.recv(100).startswith(b"HTTP/1.1 100")
    connection.send(BODY)
    assert connection.answer()[0] == 200


def test_an_offer_to_upgrade_is_declined_and_the_body_kept(shipped_server):
    offer = b"Connection: Upgrade, HTTP2-Settings\r\nUpgrade: h2c\r\nHost:"
    found = answers(Raw(shipped_server, ONE.replace(b"Host:", offer) * 2 + LAST))
    assert [answer.count(b'"good"') for answer in found] == [1, 1, 0]


def test_the_body_of_a_refused_request_is_not_taken_for_the_next(shipped_server):
    refused = b"POST /absent HTTP/1.1\r\nContent-Length: %d\r\n\r\n" % len(ONE)
    connection = Raw(shipped_server, refused)
    assert connection.socket.recv(4096).startswith(b"HTTP/1.1 404")
    connection.send(ONE + LAST)
    assert [b"extensions" in answer for answer in answers(connection)] == [True]


def padded(start, size):
    return start + b"a" * (size - len(start))


BAD_HTTP = {
    "endless headers": (padded(b"GET / HTTP/1.1\r\nX-Request-ID: r\r\nA: ", 65536), 431, "detail"),
    "the same on /v2": (padded(b"GET /v2 HTTP/1.1\r\nX-Request-ID: r\r\nA: ", 65536), 431, "error"),
    "endless trailers": (in_chunks(BODY)[:-2] + padded(b"A: ", 131_100), 431, "detail"),
    "too many lines": (HEAD + b"\r\na: b" * 300 + b"\r\n\r\n", 431, "detail"),
    "not HTTP": (b"hello\r\n\r\n", 400, "detail"),
    "bare line feeds": (b"GET / HTTP/1.1\n\nGET / HTTP/1.1\n\n", 400, "detail"),
    "a tunnel": (b"CONNECT x:1 HTTP/1.1\r\n\r\n", 400, "detail"),
    "a broken chunk": (in_chunks(BODY).replace(b"\r\n0\r\n", b"\r\nz\r\n"), 400, "detail"),
}


@pytest.mark.parametrize(("data", "status", "key"), BAD_HTTP.values(), ids=BAD_HTTP)
def test_bad_http_gets_json_and_a_request_id(shipped_server, data, status, key):
    found, headers, body = Raw(shipped_server, data).answer()
    assert (found, list(json.loads(body)), headers["connection"]) == (status, [key], "close")
    assert (headers["x-request-id"] == "r") == (b"X-Request-ID" in data)


def test_headers_just_within_the_limit_are_taken(shipped_server):
    assert (
        Raw(shipped_server, padded(HEAD + b"\r\nA: ", 65532) + ONE[len(HEAD) :]).answer()[0] == 200
    )
