"""Real server processes, and copies of the project to plant faults in."""

import contextlib
import http.client
import importlib.util
import json
import re
import shutil
import socket
import subprocess
import tempfile
import textwrap
import time
from pathlib import Path

import pytest

from tests.support import forked
from tests.support.needs import ROOT

SENSORSERVE = forked.SENSORSERVE
READING = [15.0, 1013.0, 80.0, 3.9, 25.0, 1086.0, 549.0, 133.0, 12.0]
KEY = "sesame-4711"
INPUTS = ["AT", "AP", "AH", "AFDP", "GTEP", "TIT", "TAT", "TEY", "CDP"]


def run(*command, env=None, cwd=None, check=True):
    with tempfile.TemporaryDirectory() as folder:
        outputs = Path(folder, "stdout"), Path(folder, "stderr")
        process = forked.start(command, env, cwd, *outputs)
        try:
            code = process.wait(1200)
        finally:
            process.kill()
        done = subprocess.CompletedProcess(command, code, *(p.read_text() for p in outputs))
    assert done.returncode == 0 or not check, done.stdout + done.stderr
    return done


class Server:
    """A server on a free loopback port. Entering waits until it listens."""

    def __init__(self, folder, *flags, env=None, command=(*SENSORSERVE, "serve"), key=None):
        if not importlib.util.find_spec("fastapi"):
            pytest.skip("the web stack is not installed")
        self.folder, self._headers = folder, {"X-API-Key": key} if key else {}
        self._log = folder / f"server-{time.monotonic_ns()}.log"
        self._log.touch()
        self._paused = []
        words = *command, *flags, "--host", "127.0.0.1", "--port", "0"
        self.process = forked.start(words, env, folder, self._log, self._log)

    @property
    def log(self):
        return self._log.read_text()

    def __enter__(self):
        import httpx  # Not at the top: the op tests run without it.

        deadline = time.monotonic() + 600
        while not (found := re.search(r"running on (http://127.0.0.1:(\d+))", self.log)):
            if self.process.poll() is not None or time.monotonic() > deadline:
                self.stop()
                pytest.fail(f"The server did not start:\n{self.log}")
            time.sleep(0.05)
        self.url, self.port = found[1], int(found[2])
        self.client = httpx.Client(
            base_url=self.url, headers=self._headers, timeout=300, trust_env=False
        )
        self.get, self.post = self.client.get, self.client.post
        self._pause_diagnostics()
        return self

    def _pause_diagnostics(self):
        """Until a test asks for them. Most never do, and each run takes a core for ten seconds."""
        import psutil

        def resume(request):
            # A POST is nearly always a test of access, which is refused.
            if request.method == "GET" and request.url.path.startswith("/health/ops"):
                self.resume_diagnostics()

        for child in psutil.Process(self.process.pid).children(recursive=True):
            with contextlib.suppress(psutil.NoSuchProcess):
                if "sensorserve.diagnostics" in child.cmdline():
                    child.suspend()
                    self._paused.append(child)
        self.client.event_hooks["request"].append(resume)

    def resume_diagnostics(self):
        """A GET of them through `client` does this by itself."""
        import psutil

        while self._paused:
            with contextlib.suppress(psutil.NoSuchProcess):
                self._paused.pop().resume()

    def __exit__(self, *_):
        self.client.close()
        self.stop()

    def stop(self):
        self.process.terminate()
        try:
            self.process.wait(30)
        finally:
            self.process.kill()
            self.resume_diagnostics()  # Those of a process that was killed would never end.

    def metric(self, name, **labels):
        """The sum of the samples that have these labels."""
        from prometheus_client.parser import text_string_to_metric_families

        lines = self.get("/metrics").text.splitlines()
        wanted = "\n".join(line for line in lines if line.startswith(f"sensorserve_{name}"))
        families = text_string_to_metric_families(wanted)
        samples = [s for f in families for s in f.samples if s.name == f"sensorserve_{name}"]
        return sum(s.value for s in samples if labels.items() <= s.labels.items())

    def predict(self, features, route="/predict"):
        return self.post(route, json={"features": features})


def copy_project(folder, ops=None):
    """Copies the package and what it bundles. Returns the variables that make Python use it.

    With `ops`, its diagnostics cover only those, which saves most of their time.
    """
    half_written = shutil.ignore_patterns("*.pyc.*")  # The finished bytecode saves a second.
    for name in ("app", "csrc", "models"):
        shutil.copytree(ROOT / name, folder / name, ignore=half_written)
    if ops:
        table, line = folder / "app/sensorserve/ops/opinfo/table.py", "in family.OP_INFOS"
        plant(table, line, f"{line} if info.name in {ops!r}")
    return {"PYTHONPATH": folder / "app"}


def plant(path, old, new):
    text = path.read_text()
    assert old in text, f"{path} no longer holds {old!r}"
    path.write_text(text.replace(old, new))


def eventually(condition, seconds=120):
    """Waits for a true value, and returns it."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.05)
    return value


@contextlib.contextmanager
def memory_growth(server):
    """Yields a function that gives the most bytes by which the server has grown since."""
    folder = Path(f"/proc/{server.process.pid}")

    def peak():
        return 1024 * int(re.search(r"VmHWM:\s*(\d+)", (folder / "status").read_text())[1])

    (folder / "clear_refs").write_text("5")  # The peak starts again from the present size.
    before = peak()
    yield lambda: peak() - before


def altered(code):
    """A `command` for Server that runs this code first."""
    code = f"{textwrap.dedent(code)}\nfrom sensorserve.cli import main\nmain()"
    return *forked.script(code), "serve"


def diagnosing_only(*ops):
    """Code for `altered`: the diagnostics cover only these ops, which saves most of their time."""
    narrowed = (
        "import runpy, sys; from sensorserve.ops.opinfo.table import OPS\n"
        f"for name in OPS.keys() - {ops!r}: del OPS[name]\n"
        "runpy.run_module(sys.argv.pop(1))"
    )
    return (
        "from sensorserve.diagnostics import isolated\n"
        "def narrowed(*arguments, command=isolated._command):\n"
        "    python, safe_path, _, *rest = command(*arguments)\n"
        f"    return [python, safe_path, '-c', {narrowed!r}, *rest]\n"
        "isolated._command = narrowed\n"
    )


class Raw:
    """A connection that sends exactly the bytes it is given."""

    def __init__(self, server, data=b""):
        self.socket = socket.create_connection(("127.0.0.1", server.port), timeout=120)
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.send = self.socket.sendall
        self.send(data)

    def answer(self):
        """The status, the headers and the body. It closes the connection."""
        with self.socket, http.client.HTTPResponse(self.socket) as response:
            response.begin()
            return response.status, response.headers, response.read()


def request_bytes(features, route="/predict"):
    body = json.dumps({"features": features})
    return f"POST {route} HTTP/1.1\r\nHost: x\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode()
