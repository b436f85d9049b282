"""Trains with the default settings on public data, and measures on rows that training never saw."""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np


def sensorserve(*words: object) -> str:
    command = [sys.executable, "-m", "sensorserve", *map(str, words)]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def trial(fit: list[Path], test: list[Path], *flags: object) -> tuple[float, dict]:
    """Seconds to train, and each output's scores."""
    with tempfile.TemporaryDirectory() as models:
        started = time.perf_counter()
        sensorserve("train", *fit, "--name", "m", "--models", models, *flags)
        seconds = time.perf_counter() - started
        found = sensorserve("evaluate", "m", *test, "--models", models, "--json")
    return seconds, json.loads(found)["outputs"]


def turbine(data: Path, seeds: int) -> None:
    years = [data / f"turbine/gt_{year}.csv" for year in range(2011, 2016)]
    for seed in range(seeds):
        flags = "--target", "CO", "--target", "NOX", "--seed", seed
        seconds, outputs = trial(years[:3], years[3:], *flags)
        scores = (
            f"{k} MAE {v['mae']:.3f}, coverage {v['coverage']:.1%}" for k, v in outputs.items()
        )
        print(f"Turbine, seed {seed}, {seconds:.0f} s: {'; '.join(scores)}", flush=True)


def power_plant(data: Path) -> None:
    header, *rows = (data / "power-plant/Folds5x2_pp.csv").read_text("utf-8-sig").splitlines()
    scores = []
    for split in range(5):
        test, fit = np.split(np.random.default_rng(split).permutation(rows), [len(rows) // 10])
        with tempfile.TemporaryDirectory() as folder:
            paths = [Path(folder, name) for name in ("fit.csv", "test.csv")]
            for path, lines in zip(paths, (fit, test), strict=True):
                path.write_text("\n".join([header, *lines]))
            seconds, outputs = trial(paths[:1], paths[1:], "--target", "PE", "--split", "random")
        scores.append((outputs["PE"]["rmse"], outputs["PE"]["coverage"]))
        print(f"Power plant, split {split}, {seconds:.0f} s: RMSE {scores[-1][0]:.3f}", flush=True)
    rmse, coverage = map(statistics.mean, zip(*scores, strict=True))
    print(f"Power plant, mean: RMSE {rmse:.3f}, coverage {coverage:.1%}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=Path("../shared/data"))
    parser.add_argument("--seeds", type=int, default=3, help="for the turbine")
    options = parser.parse_args()
    turbine(options.data, options.seeds)
    power_plant(options.data)


if __name__ == "__main__":
    main()
