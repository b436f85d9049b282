"""How evenly two workers share a burst of connections, under our supervisor and under uvicorn's."""

import re
import socket
import statistics
import tempfile
import time
from collections import Counter
from contextlib import ExitStack
from pathlib import Path

from benchmarks.load import serve

SUPERVISORS = {
    "sensorserve": "sensorserve serve --workers 2 --port {port}",
    "uvicorn": "uvicorn sensorserve.main:app --no-access-log --workers 2 --port {port}",
}
CONNECTIONS, BURSTS = 64, 100


def burst(port: int) -> Counter[bytes]:
    """Counts each worker's connections, by the first part of its request ids."""
    with ExitStack() as stack:
        address = "127.0.0.1", port
        opened = [
            stack.enter_context(socket.create_connection(address)) for _ in range(CONNECTIONS)
        ]
        for each in opened:
            each.sendall(b"HEAD /health/live HTTP/1.1\r\nHost: x\r\n\r\n")
        return Counter(re.search(rb"x-request-id: (\w+)", each.recv(4096))[1] for each in opened)


def main() -> None:
    for name, command in SUPERVISORS.items():
        with tempfile.TemporaryDirectory() as folder, serve(command, Path(folder)) as server:
            port = server.client.base_url.port
            while len(burst(port)) < 2:
                time.sleep(1)
            for _ in range(20):  # Until no worker's diagnostics are still running.
                server.client.get("/health/ops", headers={"Connection": "close"})
            busier = [max(burst(port).values()) for _ in range(BURSTS)]
            usual, worst = statistics.median(busier), max(busier)
            print(f"{name}: the busier worker has {usual:g} of {CONNECTIONS}, and at worst {worst}")


if __name__ == "__main__":
    main()
