"""Requests a second from `--device cuda`, as a share of those from `--device cpu`.

With `--device cpu` here, the CPU stands in for the GPU, and only the routing's cost shows.
"""

import argparse
import json
import signal
import statistics
import tempfile
from contextlib import ExitStack
from pathlib import Path

from benchmarks.load import serve
from tests.support.server import READING

CASES = (1, 1), (1, 64), (2000, 8)  # Rows and connections.


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--json", type=Path, help="also write the figures here")
    options = parser.parse_args()
    program = "sensorserve" if options.device == "cuda" else "tests.support.stand_in"
    commands = {"cpu": "sensorserve serve --device cpu", "cuda": f"{program} serve --device cuda"}
    rates = {case: {device: [] for device in commands} for case in CASES}
    with ExitStack() as stack:
        folder, servers = Path(stack.enter_context(tempfile.TemporaryDirectory())), {}
        for device, command in commands.items():
            server = servers[device] = stack.enter_context(
                serve(command + " --port {port}", folder)
            )
            report = server.client.get("/health/ops").json()
            assert (report["status"], report["device"]) == ("ok", device), report["reason"]
            server.signal(signal.SIGSTOP)
        for _ in range(options.rounds):
            for (rows, connections), found in rates.items():
                body = json.dumps({"features": [READING] * rows}).encode()
                for device, server in servers.items():
                    server.signal(signal.SIGCONT)
                    result = server.load_apart(body, connections, 1)
                    server.client.post("/predict", content=body)  # Its queue drains.
                    server.signal(signal.SIGSTOP)
                    assert not result.failed
                    found[device].append(result.rate)
    figures = []
    for (rows, connections), found in rates.items():
        shares = [a / b for a, b in zip(found["cuda"], found["cpu"], strict=True)]
        middle, spread = statistics.median(shares), f"{min(shares):.0%} to {max(shares):.0%}"
        print(f"{rows:,} row(s), {connections} connection(s): {middle:.0%} ({spread})")
        figures.append({"rows": rows, "connections": connections, "share": middle, "rates": found})
    if options.json:
        options.json.write_text(json.dumps(figures))


if __name__ == "__main__":
    main()
