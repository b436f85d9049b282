"""Compares the bias filter's settings on 2011-2013 alone, leaving out one year at a time."""

import itertools
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.accuracy import sensorserve
from sensorserve.feedback.correction import bias_filter
from sensorserve.feedback.correction.backtest import backtest
from sensorserve.registry.open import open_model

YEARS = [Path(f"../shared/data/turbine/gt_{year}.csv") for year in (2011, 2012, 2013)]
GAINS, PULLS = (0.1, 0.2, 0.3, 0.4, 0.5, 0.6), (0.25, 0.5, 1, 3)


def left_out(year: Path) -> list[tuple[np.ndarray, np.ndarray, bias_filter.ValidationResiduals]]:
    """Trains without this year, and returns each output's predictions, truth and validation."""
    with tempfile.TemporaryDirectory() as models:
        flags = "--target", "CO", "--target", "NOX", "--name", "m", "--models", models
        sensorserve("train", *(other for other in YEARS if other != year), *flags)
        predictor = open_model(Path(models), "m", None).predictor
    table = np.loadtxt(year, delimiter=",", skiprows=1)
    raw = predictor(table[:, :9]).predictions.astype(float)
    return [
        (raw[:, i], table[:, 9 + i], bias_filter.ValidationResiduals.of(predictor.card, i))
        for i in range(2)
    ]


def measure(
    raw: np.ndarray, truth: np.ndarray, validation: bias_filter.ValidationResiduals
) -> np.ndarray:
    """Returns the MAE and the coverage, averaged over several times of day for the sample."""
    scores = []
    for start in range(0, 24, 3):
        run = backtest(raw[start:], truth[start:], validation, every=24, delay=4)
        errors = np.abs(raw[start:] + run.offsets - truth[start:])
        scores.append((errors.mean(), (errors <= run.margins).mean()))
    return np.mean(scores, axis=0)


def main() -> None:
    """Prints each setting's errors, the best first."""
    folds, results = [left_out(year) for year in YEARS], {}
    for bias_filter.GAIN, bias_filter.PULL in itertools.product(GAINS, PULLS):
        scores = [[measure(*output) for output in fold] for fold in folds]
        results[bias_filter.GAIN, bias_filter.PULL] = np.mean(scores, axis=0)
    best = np.min([result[:, 0] for result in results.values()], axis=0)
    print("| Gain | Pull | CO | NOX | Coverage | Over the best |\n|" + " --- |" * 6)
    for (gain, pull), row in sorted(results.items(), key=lambda r: (r[1][:, 0] / best).mean()):
        (co, nox), covered, excess = row[:, 0], row[:, 1].mean(), (row[:, 0] / best).mean() - 1
        print(f"| {gain} | {pull} | {co:.3f} | {nox:.3f} | {covered:.1%} | {excess:.2%} |")


if __name__ == "__main__":
    main()
