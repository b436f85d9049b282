"""What a shadow costs /predict, and what old versions cost start-up and a lab value."""

import json
import shutil
import statistics
import tempfile
import time
from pathlib import Path

from benchmarks.load import serve
from benchmarks.replay import fill
from benchmarks.serving import CASES, body
from sensorserve import bundle
from sensorserve.serving.releasing import promote, set_shadow

ROUNDS, SECONDS = 7, 2
SERVE = "sensorserve serve --device cpu --port {port}"


def with_versions(folder: Path, count: int) -> Path:
    (own := folder / "models/turbine").mkdir(parents=True)
    for version in range(1, count + 1):
        shutil.copy(bundle.MODELS / "turbine/1.safetensors", own / f"{version}.safetensors")
    return own.parent


def shadowing(folder: Path) -> None:
    promote(models := with_versions(folder, 2), "turbine", 1, force=False)
    with serve(SERVE, folder) as server:
        server.client.get("/health/ops").raise_for_status()

        def shadow() -> dict | None:
            return server.client.get("/models/turbine").json()["release"]["shadow"]

        def rate(version: int | None, rows: int, connections: int) -> float:
            set_shadow(models, "turbine", version)
            while bool(shadow()) != bool(version):
                time.sleep(0.1)
            found = server.load(body(rows), connections, SECONDS)
            assert not found.failed
            return found.rate

        before = {"scored": 0, "dropped": 0}
        for rows, connections, _ in (case for case in CASES if not case.apart):
            pairs = [[rate(v, rows, connections) for v in (None, 2)] for _ in range(ROUNDS)]
            ratios, after = [ours / plain for plain, ours in pairs], shadow()["rows"]
            scored, dropped = (after[key] - before[key] for key in ("scored", "dropped"))
            before = after
            print(
                f"With a shadow, {rows:,} row(s), {connections} connection(s): "
                f"{statistics.median(ratios):.0%} ({min(ratios):.0%} to {max(ratios):.0%}) of "
                f"{statistics.median(plain for plain, _ in pairs):,.0f} a second; "
                f"it scored {scored / (scored + dropped):.0%} of the rows"
            )


def old_versions(folder: Path, count: int) -> None:
    with_versions(folder, count)
    fill(folder / "sensorserve.db", 10)
    started, times = time.monotonic(), []
    with serve(SERVE, folder) as server:
        ready = time.monotonic() - started
        server.client.get("/health/ops").raise_for_status()
        lab = json.loads(body(1)) | {"measured": {"CO": 2, "NOX": 65}, "asset": "unit-0"}
        for _ in range(30):
            found = server.client.post("/models/turbine/observations", json=lab)
            times.append(found.raise_for_status().elapsed.total_seconds() * 1e3)
        first = server.client.post("/models/turbine/versions/1/predict", content=body(1))
    print(
        f"{count} version(s): ready in {ready:.1f} s; a lab value takes "
        f"{statistics.median(times):.0f} ms; the first request for version 1 takes "
        f"{first.raise_for_status().elapsed.total_seconds():.2f} s"
    )


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        shadowing(Path(folder, "shadow"))
        for count in (1, 200):
            old_versions(Path(folder, str(count)), count)


if __name__ == "__main__":
    main()
