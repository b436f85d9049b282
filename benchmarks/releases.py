"""What a shadow costs /predict, and what old versions cost start-up and a lab value."""

import json
import shutil
import statistics
import tempfile
import time
from pathlib import Path

from benchmarks.load import serve
from benchmarks.offsets import side_by_side
from benchmarks.replay import fill
from benchmarks.serving import body
from sensorserve.common import bundle
from sensorserve.registry.promotion import promote, set_shadow

SERVE = "sensorserve serve --device cpu --port {port}"


def with_versions(folder: Path, count: int) -> Path:
    (own := folder / "models/turbine").mkdir(parents=True)
    for version in range(1, count + 1):
        shutil.copy(bundle.MODELS / "turbine/1.safetensors", own / f"{version}.safetensors")
    return own.parent


def shadowing(folder: Path) -> None:
    for name in ("plain", "shadowed"):
        promote(models := with_versions(folder / name, 2), "turbine", 1, force=False)
    set_shadow(models, "turbine", 2)
    with serve(SERVE, folder / "plain") as plain, serve(SERVE, folder / "shadowed") as shadowed:
        side_by_side("With a shadow", plain, shadowed)
        rows = shadowed.client.get("/models/turbine").json()["release"]["shadow"]["rows"]
        assert rows["scored"]
        print(f"The shadow's rows: {rows}")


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
