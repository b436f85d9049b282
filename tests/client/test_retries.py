"""The clients behind a proxy that misbehaves."""

import asyncio
import contextlib
import socket
import threading
import time
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest

import sensorserve
from sensorserve.client import InvalidRequestError, ServiceError, UnavailableError
from tests.support.server import READING


@contextlib.contextmanager
def proxy(server, interfere):
    """`interfere` takes a POST's body, and returns a status and headers, "drop" or None."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            body = self.rfile.read(int(self.headers.get("content-length", 0)))
            action = interfere(body) if self.command == "POST" else None
            if isinstance(action, tuple):
                (status, headers), content = action, b"<html>"
            else:
                found = server.client.request(
                    self.command, self.path, content=body, headers=dict(self.headers)
                )
                status, headers, content = found.status_code, found.headers, found.content
            if action != "drop":
                self.send_response_only(status)
                for name, value in headers.items():
                    if name != "transfer-encoding":
                        self.send_header(name, value)
                self.end_headers()
                self.wfile.write(content)

        do_POST = do_GET

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as listening:
        threading.Thread(target=listening.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{listening.server_port}"
        finally:
            listening.shutdown()


@pytest.fixture(params=["sync", "async"])
def call(request):
    def synchronous(url, method, *arguments, **options):
        with sensorserve.Client(url, **options) as client:
            return getattr(client, method)(*arguments)

    async def asynchronous(url, method, *arguments, **options):
        async with sensorserve.AsyncClient(url, **options) as client:
            return await getattr(client, method)(*arguments)

    if request.param == "sync":
        return synchronous
    return lambda *arguments, **options: asyncio.run(asynchronous(*arguments, **options))


@pytest.mark.parametrize("as_date", [False, True])
def test_it_waits_as_long_as_it_is_told(shipped_server, call, as_date):
    times = []

    def busy_once(_):
        times.append(time.time())
        wait = formatdate(times[0] + 2, usegmt=True) if as_date else "1"
        return (503, {"Retry-After": wait}) if len(times) == 1 else None

    with proxy(shipped_server, busy_once) as url:
        assert call(url, "predict", READING).shape == (1, 2)
    assert times[1] - times[0] >= 0.99


@pytest.mark.parametrize(
    ("reply", "error", "attempts"),
    [
        ((503, {}), UnavailableError, 3),
        ((429, {"Retry-After": "3600"}), UnavailableError, 1),
        ((500, {}), ServiceError, 1),
        ((200, {}), ServiceError, 1),
        ((413, {}), InvalidRequestError, 1),
    ],
    ids=["busy", "too long a wait", "a fault", "not ours", "even one row is too large"],
)
def test_it_gives_up(shipped_server, call, reply, error, attempts):
    seen = []
    with proxy(shipped_server, lambda body: seen.append(body) or reply) as url:
        with pytest.raises(ServiceError) as caught:
            call(url, "predict", READING, retries=2)
        assert (caught.type, caught.value.status, len(seen)) == (error, reply[0], attempts)


def test_lost_answers_and_a_lower_limit_change_no_row(shipped_server, call):
    random, rows = np.random.default_rng(0), READING + np.arange(3000)[:, None] / 1000

    def awkward(body):
        return (413, {}) if len(body) > 20_000 else "drop" if random.random() < 0.2 else None

    with proxy(shipped_server, awkward) as url:
        found = call(url, "predict", rows, retries=12)
    np.testing.assert_array_equal(found, call(shipped_server.url, "predict", rows))


def test_a_repeated_observation_keeps_its_id(shipped_server, call):
    seen = []
    with proxy(shipped_server, lambda body: seen.append(body) or (502, {})) as url:
        with pytest.raises(UnavailableError):
            call(url, "observe", READING, {"CO": 1}, retries=1)
        assert seen[0] == seen[1]
        assert b'"id":"' in seen[0]


def test_a_service_that_is_down_hides_the_password(call):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        with pytest.raises(UnavailableError, match=r"No answer from http://127"):
            call(f"http://me:secret@127.0.0.1:{closed.getsockname()[1]}", "describe", retries=1)
