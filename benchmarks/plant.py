"""Measures the sensor checks and the correction on turbine data that they were not fitted to."""

import json
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.accuracy import sensorserve
from benchmarks.as_served import replayed
from sensorserve.inference.result import FROZEN
from sensorserve.inference.sensor_checks import SensorChecks
from sensorserve.inference.served_model import ServedModel
from sensorserve.model.format.file import read_card
from sensorserve.registry.open import open_model

SEEDS, CORRELATED_INPUTS = (0, 1, 2, 3), ("GTEP", "TIT", "TAT", "TEY", "CDP")


def files(*years: int) -> list[Path]:
    """Returns the turbine's data files for these years."""
    return [Path(f"../shared/data/turbine/gt_{year}.csv") for year in years]


def readings(*years: int) -> np.ndarray:
    """Returns the nine inputs of these years' rows."""
    return table_of(files(*years))[:, :9]


def table_of(paths: list[Path]) -> np.ndarray:
    """Returns the files' rows: nine inputs, CO and NOX."""
    return np.vstack([np.loadtxt(path, delimiter=",", skiprows=1) for path in paths])


def print_later_years(models: list[ServedModel]) -> None:
    """Prints the mean and range over the models, each sampled at four times of day."""
    print("| Year | Applied at once | In the end | NOX | Coverage | Uncertain | Sensor alarms |")
    print("|" + " --- |" * 7)
    for year in (2013, 2014, 2015):
        table = table_of(files(year))
        runs = [replayed(m, table[:, :9], table[:, 9:], h) for m in models for h in range(0, 24, 6)]
        columns = [
            [100 * run.applied_at_once for run in runs],
            [100 * run.applied for run in runs],
            [np.nanmean(run.errors[:, 1]) for run in runs],
            [100 * run.covered[:, 1].mean() for run in runs],
            [100 * run.uncertain[720:].mean() for run in runs],
            [len(run.changes) for run in runs],
        ]
        cells = (f"{np.mean(c):.3g} ({min(c):.3g} to {max(c):.3g})" for c in columns)
        print(f"| {year} |", " | ".join(cells), "|", flush=True)


def train(models: str, name: str, years: list[Path], *flags: object) -> Path:
    """Trains a model of both outputs, and returns its file."""
    targets = "--target", "CO", "--target", "NOX"
    sensorserve("train", *years, *targets, "--name", name, "--models", models, *flags)
    return Path(models, name, "1.safetensors")


def print_sensor_checks(path: Path) -> None:
    """Prints how often the checks flag healthy rows, and how well they name injected faults."""
    card, clean = read_card(path), readings(2013)
    checks, names = SensorChecks(card, card.sensors), [column.name for column in card.inputs]
    print(f"Clean rows flagged in 2013: {checks(clean[:0], clean).faults.any(axis=1).mean():.2%}")
    later = checks(clean[:0], readings(2014, 2015)).faults
    print(
        f"In 2014-2015: {later.any(axis=1).mean():.2%}",
        dict(zip(names, (later > 0).sum(0).tolist(), strict=True)),
    )
    print("| Shifted, the worse way | Named | Named alone | Replaced |\n|" + " --- |" * 4)
    for i in map(names.index, CORRELATED_INPUTS):
        shares = []
        for sign in (1, -1):
            shifted = clean.copy()
            shifted[:, i] += sign * card.inputs[i].scale
            result = checks(clean[:0], shifted)
            named, alone = result.faults[:, i] > 0, (result.faults > 0).sum(axis=1) == 1
            shares.append(
                [named.mean(), (named & alone).mean(), np.isnan(result.series[1][:, i]).mean()]
            )
        print(
            f"| {names[i]} |", " | ".join(f"{share:.1%}" for share in np.min(shares, axis=0)), "|"
        )
    delays = []
    for i in range(len(names)):
        for start in range(100, len(clean) - 100, 200):
            stuck = clean[start - 50 : start + 50].copy()
            stuck[50:, i] = stuck[49, i]
            frozen = checks(stuck[:50], stuck[50:]).faults[:, i] == FROZEN
            delays.append(frozen.argmax() + 1 if frozen.any() else np.inf)
    print(f"A frozen sensor is named after at most {max(delays):g} rows")


def backtest_cells(models: str, name: str) -> str:
    """Returns the corrected error and coverage of each output, as table cells."""
    flags = "--models", models, "--lab-every", 24, "--lab-delay", 4, "--json"
    scores = json.loads(sensorserve("evaluate", name, *files(2014, 2015), *flags))["outputs"]
    return " | ".join(f"{score['mae']:.3f}, {score['coverage']:.1%}" for score in scores.values())


def main() -> None:
    """Prints the tables."""
    with tempfile.TemporaryDirectory() as models:
        paths = [train(models, f"early-{s}", files(2011, 2012), "--seed", s) for s in SEEDS]
        print_sensor_checks(paths[0])
        print_later_years([open_model(Path(models), path.parent.name, None) for path in paths])
        print("| Seed | CO: error, coverage | NOX |\n|" + " --- |" * 3)
        for seed in SEEDS:
            train(models, f"seed-{seed}", files(2011, 2012, 2013), "--seed", seed)
            print(f"| {seed} | {backtest_cells(models, f'seed-{seed}')} |", flush=True)


if __name__ == "__main__":
    main()
