"""Replicate analyses are averaged, and a result beside its correction is refused."""

import numpy as np
import pytest

from sensorserve.tables.reshape.replicates import disagreeing_pair
from tests.tables.helpers import long, refused, values

RESULTS = [("y", 60 * i, value) for i, value in enumerate([50.1, 505, 49.6, 51.2, 50.7, 50])]


def test_a_correction_is_refused_with_both_lines(read):
    table = read(long(*RESULTS, ("z", 0, 7), ("z", 0, 7.2), ("y", 60, 50.5)), hold=False)
    with refused("export, lines 3 and 10: 'y' is both 505 and 50.5 at one time", hint="Delete"):
        table.find("y").numbers()
    assert table.find("z").numbers()[0] == 7.1


def test_a_correction_in_another_file_is_refused(read):
    table = read(long(*RESULTS), long(("y", 60, 50.5)), hold=False)
    with refused("export, line 3, and .*export1, line 2: 'y'"):
        table.find("y").numbers()


def test_a_result_of_bad_quality_leaves_its_correction(read):
    rows = [(*row, "Bad" if row[2] == 505 else "Good") for row in (*RESULTS, ("y", 60, 50.5))]
    table = read(long(*rows, header="Tag,Time,Value,Quality"), hold=False)
    assert values(table, "y")[1] == table.find("y").numbers()[1] == 50.5


@pytest.mark.parametrize("replicated", [1, 40], ids=["one-replicate", "all-in-duplicate"])
@pytest.mark.parametrize(
    ("mean", "spread", "noise"),
    [(50, 2, 0.3), (99.1, 0.2, 0.15), (8, 1.5, 0.6), (500, 120, 20)],
    ids=["a-yield", "a-purity", "a-noisy-assay", "a-wide-range"],
)
def test_replicates_agree_and_a_slipped_decimal_mark_does_not(mean, spread, noise, replicated):
    for seed in range(10):
        random, samples = np.random.default_rng(seed), np.append(range(40), range(replicated))
        results = random.normal(mean, spread, 40)[samples] + random.normal(0, noise, len(samples))
        assert disagreeing_pair(results, samples) is None
        results[0] *= 10 if seed % 2 else 0.1
        assert disagreeing_pair(results, samples).tolist() == [0, 40]
