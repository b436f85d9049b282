"""Measures how evenly two workers share connections, under our supervisor and under uvicorn's."""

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
    """Opens connections at once, and counts each worker's by the prefix of its request ids."""
    with ExitStack() as stack:
        address = "127.0.0.1", port
        opened = [
            stack.enter_context(socket.create_connection(address)) for _ in range(CONNECTIONS)
        ]
        for sock in opened:
            sock.sendall(b"HEAD /health/live HTTP/1.1\r\nHost: x\r\n\r\n")
        return Counter(re.search(rb"x-request-id: (\w+)", sock.recv(4096))[1] for sock in opened)


def main() -> None:
    """Prints the busier worker's share under each supervisor."""
    for name, command in SUPERVISORS.items():
        with tempfile.TemporaryDirectory() as folder, serve(command, Path(folder)) as server:
            port = server.client.base_url.port
            while len(burst(port)) < 2:
                time.sleep(1)
            for _ in range(20):  # Until no worker's diagnostics are still running.
                server.client.get("/health/ops", headers={"Connection": "close"})
            busier = [max(burst(port).values()) for _ in range(BURSTS)]
            median, worst = statistics.median(busier), max(busier)
            print(
                f"{name}: the busier worker has {median:g} of {CONNECTIONS}, and at worst {worst}"
            )


if __name__ == "__main__":
    main()
