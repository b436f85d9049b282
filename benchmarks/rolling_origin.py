"""Cuts each time-ordered public data set at several points, trains before each and tests after.

`train` runs on its default settings. Each error is a ratio to the better of ridge regression and
LightGBM on the same rows. The development part ends where the test rows begin, so a change to the
search is judged on it, and only reported on the test part.
"""

import argparse
import statistics
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import lightgbm
import numpy as np
import polars as pl

from benchmarks.accuracy import evaluate, ridge, trained
from sensorserve.tables.options import ReadOptions
from sensorserve.tables.read import read_tables
from sensorserve.tables.reshape.concat import combine

TREES = {"objective": "l1", "learning_rate": 0.05, "min_data_in_leaf": 10, "verbose": -1}
TREE_COUNT, FIT_SHARE = 300, 0.7
CUTS = 0.55, 0.7, 0.85  # Shares of the development rows.
HEADLINE = "Y-Kappa", "VapourPressure", "CO", "NOX"


@dataclass(frozen=True)
class DataSet:
    rows: pl.DataFrame  # Complete rows, oldest first.
    targets: list[str]
    first_test_row: int

    def splits(self, part: str) -> Iterator[tuple[pl.DataFrame, pl.DataFrame]]:
        end = self.first_test_row
        if part == "test":
            yield self.rows[:end], self.rows[end:]
        else:
            yield from ((self.rows[: int(c * end)], self.rows[int(c * end) : end]) for c in CUTS)


def read(paths: list[Path], leave_out: tuple[str, ...] = (), *missing: str) -> pl.DataFrame:
    """Returns the complete rows of the columns that vary and are mostly filled."""
    table = combine(read_tables(paths, ReadOptions(missing=missing))).table
    columns = (field.values.alias(field.name) for field in table.fields if field.kind == "number")
    usable = [c for c in columns if c.count() > 0.6 * len(c) and c.drop_nulls().n_unique() > 5]
    return pl.DataFrame(usable).drop_nulls().drop(leave_out, strict=False)


def data_sets(data: Path) -> dict[str, DataSet]:
    def split(rows: pl.DataFrame, *targets: str) -> DataSet:
        return DataSet(rows, [*targets], round(FIT_SHARE * len(rows)))

    years = [data / f"turbine/gt_{year}.csv" for year in range(2011, 2016)]
    station = [data / "loggers/campbell_scientific_tao5.dat"]
    return {
        "digester": split(read([data / "digester/kamyr_digester.csv"]), "Y-Kappa"),
        "tower": split(read([data / "distillation/dist_tower.csv"], ("yield",)), "VapourPressure"),
        "turbine": DataSet(read(years), ["CO", "NOX"], len(read(years[:3]))),
        "sulfur": split(read([data / "sulfur-unit/SRU.csv"], ("time",)), "y1", "y2"),
        "hobo": split(read([data / "loggers/U23-001_HOBOware.csv"], ("#", "Batt")), "DewPt"),
        "station": split(read(station, ("RECORD",), "7999", "-7999"), "T107_C_Avg"),
    }


def peer_errors(fit: pl.DataFrame, test: pl.DataFrame, targets: list[str]) -> dict[str, np.ndarray]:
    """Returns each peer's MAE for each target."""
    x, new = (each.drop(targets).to_numpy() for each in (fit, test))
    y, truth = (each.select(targets).to_numpy() for each in (fit, test))
    boosted = [
        lightgbm.train(TREES, lightgbm.Dataset(x, target), TREE_COUNT).predict(new)
        for target in y.T.copy()
    ]
    predictions = {
        "ridge": ridge(x, y, new),
        "LightGBM": np.column_stack(boosted),
        "mean": y.mean(0),
    }
    return {peer: np.abs(each - truth).mean(axis=0) for peer, each in predictions.items()}


def measure(data: DataSet, part: str, seeds: int, flags: list[str]) -> dict[str, np.ndarray]:
    """Returns each target's ratios, as [cut points, seeds]."""
    ratios = []
    for fit, test in data.splits(part):
        peers, errors = peer_errors(fit, test, data.targets), []
        for seed in range(seeds):
            with trained(fit, data.targets, "--seed", seed, *flags) as folder:
                scores = evaluate(folder, test)
            errors.append([scores[target]["mae"] for target in data.targets])
            print("  Covered:", *(f"{scores[t]['coverage']:.0%} of {t}" for t in data.targets))
        ratios.append(errors / np.minimum(peers["ridge"], peers["LightGBM"]))
        for i, target in enumerate(data.targets):
            ours = ", ".join(f"{each[i]:.4g}" for each in errors)
            others = ", ".join(f"{peer} {each[i]:.4g}" for peer, each in peers.items())
            print(f"{target}, {len(fit):,} rows to fit: MAE {ours}; {others}", flush=True)
    return dict(zip(data.targets, np.moveaxis(np.array(ratios), 2, 0), strict=True))


def show(label: str, ratios: list[np.ndarray]) -> None:
    by_seed = np.exp(np.log(ratios).mean(axis=(0, 1)))
    mean = statistics.geometric_mean(by_seed)
    print(f"{label}: {mean:.3f} (seeds {by_seed.min():.3f} to {by_seed.max():.3f})")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=Path("../shared/data"))
    parser.add_argument("--part", choices=["development", "test"], default="development")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--only", action="append", help="a data set's name")
    options, flags = parser.parse_known_args()  # The other flags go to `train`.
    ratios = {}
    for name, data in data_sets(options.data).items():
        if name in (options.only or [name]):
            ratios |= measure(data, options.part, options.seeds, flags)
    for target, each in ratios.items():
        show(target, [each])
    if ratios.keys() >= set(HEADLINE):
        show(f"Geometric mean of {', '.join(HEADLINE)}", [ratios[name] for name in HEADLINE])
    show("Geometric mean of all", [*ratios.values()])


if __name__ == "__main__":
    main()
