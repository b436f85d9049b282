"""Trains with the default settings on public data, and measures on rows that training never saw.

LightGBM and ridge regression get the same rows.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import lightgbm
import numpy as np
import polars as pl
import torch

from sensorserve import extension
from sensorserve.tables.options import ReadOptions
from sensorserve.tables.read import read_tables
from sensorserve.tables.reshape.concat import combine
from sensorserve.training.data.dataset import make_dataset
from sensorserve.training.options import TrainingOptions
from sensorserve.training.train import train
from tests.support.server import Server

TREES = {"learning_rate": 0.05, "min_data_in_leaf": 5, "feature_fraction": 0.8, "verbose": -1}
PEER_LAGS = range(0, 31, 2)


def sensorserve(*words: object) -> str:
    command = [sys.executable, "-m", "sensorserve", *map(str, words)]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


@contextmanager
def trained(fit: pl.DataFrame, targets: list[str], *flags: object) -> Iterator[Path]:
    """Trains on `fit` with the command, and yields the folder that holds `models`."""
    with tempfile.TemporaryDirectory() as name:
        fit.write_csv(path := Path(name, "fit.csv"))
        started, named = time.perf_counter(), (w for each in targets for w in ("--target", each))
        printed = sensorserve(
            "train", path, "--name", "m", "--models", f"{name}/models", *named, *flags
        )
        chosen = " ".join(
            s for s in printed.splitlines() if s.startswith(("Chose", "- ", "Each", "The time"))
        )
        print(f"  {time.perf_counter() - started:.0f} s. {chosen}", flush=True)
        yield Path(name)


def evaluate(folder: Path, test: pl.DataFrame) -> dict[str, dict]:
    test.write_csv(path := folder / "test.csv")
    # The peers are scored on every row, so held values count here too.
    flags = "--models", folder / "models", "--keep-held", "--json"
    printed = sensorserve("evaluate", "m", path, *flags)
    return json.loads(printed)["outputs"]


def peers(fit: pl.DataFrame, test: pl.DataFrame, targets: list[str], trees: int) -> dict:
    """Returns each peer's residuals, as [rows, targets]."""
    x, new = (each.drop(targets).to_numpy() for each in (fit, test))
    y, truth = (each.select(targets).to_numpy() for each in (fit, test))
    boosted = [
        lightgbm.train(TREES, lightgbm.Dataset(x, target), trees).predict(new)
        for target in y.T.copy()
    ]
    return {"LightGBM": np.column_stack(boosted) - truth, "ridge": ridge(x, y, new) - truth}


def ridge(x: np.ndarray, y: np.ndarray, new: np.ndarray) -> np.ndarray:
    """Predicts the new rows, with a penalty of 1 on standardised inputs."""
    x, new = ((each - x.mean(0)) / np.where(x.std(0), x.std(0), 1) for each in (x, new))
    weight = np.linalg.solve(x.T @ x + np.eye(x.shape[1]), x.T @ (y - y.mean(0)))
    return new @ weight + y.mean(0)


def rmse(residuals: np.ndarray) -> np.ndarray:
    return np.sqrt(np.square(residuals).mean(axis=0))


def show(label: str, values: list[float]) -> None:
    listed = ", ".join(f"{each:.4g}" for each in values)
    print(
        f"{label}: mean {statistics.mean(values):.4g}, worst {max(values):.4g} ({listed})",
        flush=True,
    )


def coverage(data: Path, seeds: int) -> None:
    """Shows the share of validation rows inside CO's interval, in each fifth of TEY."""
    files = [data / f"turbine/gt_{year}.csv" for year in (2011, 2012, 2013)]
    rows = make_dataset(combine(read_tables(files, ReadOptions())), ["CO", "NOX"], [])
    torch.set_num_threads(1)
    for seed in range(seeds):
        result = train(rows, TrainingOptions(kernels=extension.load("cpu"), seed=seed))
        tey = rows.readings[result.validation, [c.name for c in rows.inputs].index("TEY")]
        inside = np.abs(result.relative_residuals[tey.argsort(), 0]) <= 1
        print("CO covered:", *(f"{part.mean():.1%}" for part in np.array_split(inside, 5)))


def static(label: str, table: pl.DataFrame) -> None:
    target, results = table.columns[-1], {"sensorserve": [], "LightGBM": [], "ridge": []}
    covered = []
    for split in range(5):
        order = np.random.default_rng(split).permutation(len(table))
        test, fit = (table[rows] for rows in np.split(order, [len(table) // 10]))
        with trained(fit, [target], "--split", "random", "--seed", split) as folder:
            scores = evaluate(folder, test)[target]
        results["sensorserve"].append(scores["rmse"])
        covered.append(scores["coverage"])
        for peer, residuals in peers(fit, test, [target], 1000).items():
            results[peer].append(rmse(residuals)[0])
    for method, values in results.items():
        show(f"{label}, {method}, RMSE", values)
    show(f"{label}, over LightGBM", [*np.divide(results["sensorserve"], results["LightGBM"])])
    print(f"{label}: the intervals cover {statistics.mean(covered):.1%}")


def power_plant(data: Path, _: int) -> None:
    static("Power plant", pl.read_csv(data / "power-plant/Folds5x2_pp.csv"))


def concrete(data: Path, _: int) -> None:
    path = data / "concrete/Concrete_Data.csv"
    static("Concrete", pl.read_csv(path, separator=";", infer_schema_length=None))


def sulfur(data: Path, seeds: int) -> None:
    table, targets = (
        pl.read_csv(data / "sulfur-unit/SRU.csv", infer_schema_length=None),
        ["y1", "y2"],
    )
    cut, readings, results = int(0.7 * len(table)), table.drop("time", *targets), []
    for seed in range(seeds):
        with trained(table[:cut], targets, "--lags", "auto", "--seed", seed) as folder:
            with Server(folder, "--default-model", "m") as server:
                lags = server.get("/models/m").json()["window"] - 1
                body = {
                    "history": readings[cut - lags : cut].rows(),
                    "features": readings[cut:].rows(),
                }
                answers = server.post("/predict", json=body).json()["predictions"]
            results.append(rmse(np.array(answers) - table[cut:].select(targets).to_numpy()))
            from_file = evaluate(folder, table[cut - lags :])
            np.testing.assert_allclose([from_file[y]["rmse"] for y in targets], results[-1], 1e-5)
    for name, values in zip(targets, np.transpose(results), strict=True):
        show(f"Sulfur unit, {name}, RMSE over HTTP and from the file", [*values])
    shifted = (readings.shift(n).select(pl.all().name.suffix(f"-{n}")) for n in PEER_LAGS)
    lagged = pl.concat([table.select(targets), *shifted], how="horizontal")
    for peer, residuals in peers(lagged[max(PEER_LAGS) : cut], lagged[cut:], targets, 150).items():
        print(f"Sulfur unit, {peer} with lags, RMSE: {rmse(residuals).round(4)}")


def main() -> None:
    cases = {each.__name__: each for each in (sulfur, coverage, power_plant, concrete)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=Path("../shared/data"))
    parser.add_argument("--seeds", type=int, default=4, help="for the sulfur unit and the turbine")
    parser.add_argument("--only", choices=cases, action="append")
    options = parser.parse_args()
    for name in options.only or cases:
        cases[name](options.data, options.seeds)


if __name__ == "__main__":
    main()
