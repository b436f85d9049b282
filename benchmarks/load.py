"""Starts servers on loopback, and loads them with wrk or with load_apart.cpp."""

import contextlib
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import httpx

ROOT = Path(__file__).parents[1]
JSON = {"Content-Type": "application/json"}
WRK_SCRIPT = """
wrk.method = "POST"
wrk.body = io.open("body", "rb"):read("*a")
%s
function done(summary, latency)
  local e = summary.errors
  print(string.format("[%%f, %%f, %%f, %%d]", summary.requests / summary.duration * 1e6,
    latency:percentile(50) / 1e3, latency:percentile(99) / 1e3,
    e.connect + e.read + e.write + e.status + e.timeout))
end
"""


@dataclass(frozen=True)
class Result:
    """One load test's requests a second, latencies and failed requests."""

    rate: float
    median_ms: float
    p99_ms: float
    failed: int


@dataclass(frozen=True)
class Running:
    """A server that `serve` has started, with a client for it."""

    process: subprocess.Popen
    client: httpx.Client
    folder: Path

    def signal(self, number: int) -> None:
        """Sends a signal to the server's own process group."""
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, number)

    def load(
        self, body: bytes, connections: int, seconds: int, route: str = "/predict", **headers: str
    ) -> Result:
        """Posts the body repeatedly with wrk, over this many connections."""
        wrk = shutil.which("wrk") or sys.exit("wrk is not installed")
        lines = [f'wrk.headers["{k}"] = "{v}"' for k, v in (JSON | headers).items()]
        (self.folder / "body").write_bytes(body)
        (self.folder / "load.lua").write_text(WRK_SCRIPT % "\n".join(lines))
        flags = f"-t1 -c{connections} -d{seconds}s --timeout 10s -s load.lua".split()
        url = str(self.client.base_url.join(route))
        output = subprocess.check_output([wrk, *flags, url], cwd=self.folder, text=True)
        return Result(*json.loads(output.splitlines()[-1]))

    def load_apart(self, body: bytes, connections: int, seconds: int) -> Result:
        """Posts the body repeatedly, and writes each request's headers and body separately."""
        if not (program := self.folder / "load_apart").exists():
            source = Path(__file__).with_name("load_apart.cpp")
            subprocess.run(["c++", "-std=c++17", "-O2", source, "-o", program], check=True)
        lines = ["POST /predict HTTP/1.1", "Host: 127.0.0.1", "Content-Type: application/json"]
        headers = "\r\n".join([*lines, f"Content-Length: {len(body)}", "", ""])
        numbers = map(str, (self.client.base_url.port, connections, seconds))
        return Result(*json.loads(subprocess.check_output([program, *numbers, headers, body])))


@contextlib.contextmanager
def serve(command: str, folder: Path, **env: object) -> Iterator[Running]:
    """Runs `python -m COMMAND`, with a free port for {port}. Yields once the port is open."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    env |= {"PEER_PORT": port, "PYTHONPATH": path, "SENSORSERVE_HOST": "127.0.0.1"}
    python = ROOT / ".venv/bentoml/bin/python" if command.startswith("bentoml") else sys.executable
    log = folder / f"{port}.log"
    with log.open("w") as output:
        process = subprocess.Popen(
            [python, "-m", *command.format(port=port).split()],
            env=os.environ | {name: str(value) for name, value in env.items()},
            cwd=folder,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
    client = httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=600, trust_env=False)
    running = Running(process, client, folder)
    try:
        while True:
            assert process.poll() is None, log.read_text()
            with contextlib.suppress(httpx.TransportError):
                client.get("/")
                break
            time.sleep(0.2)
        yield running
    finally:
        client.close()
        running.signal(signal.SIGCONT)
        running.signal(signal.SIGTERM)
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(5)
        running.signal(signal.SIGKILL)
        process.wait()
