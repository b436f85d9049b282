"""The one rule for consecutive rows."""

import numpy as np
import pytest

from sensorserve.common.runs import last_run_length, row_places, row_strides, run_starts

CASES = {
    "steady": ([0, 1, 2, 3], [0]),
    "a gap": ([0, 1, 4], [0, 2]),
    "mostly gaps": ([0, 1, 2, 500, 1000], [0, 3, 4]),
    "one late row": ([0, 1.4, 2, 3], [0]),
    "an extra row": ([0, 1, 1.1, 2], [0, 2]),
    "a repeated time": ([0, 1, 1, 2], [0, 2]),
    "a faster stretch": ([0, 1, 1.6, 2.2, 3.2], [0, 2, 3]),
    "a clock set back": ([5, 6, 2, 3], [0, 2]),
    "a row with no time": ([0, 1, np.nan, 3, 4], [0, 2, 3]),
    "no rows": ([], []),
}


@pytest.mark.parametrize(("minutes", "starts"), CASES.values(), ids=CASES)
def test_where_runs_start(minutes, starts):
    seconds = 60 * np.array(minutes, float)
    assert np.flatnonzero(run_starts(seconds, 60)).tolist() == starts
    assert last_run_length(seconds, 60) == len(minutes) - max(starts, default=0)


@pytest.mark.parametrize("seed", range(20))
def test_jitter_breaks_no_run_and_every_lost_row_does(seed):
    random = np.random.default_rng(seed)
    ticks, period = np.flatnonzero(random.random(200) < 0.7), 10 ** random.uniform(-2, 5)
    seconds = 1.7e9 + period * (ticks + random.uniform(-0.15, 0.15, len(ticks)))
    np.testing.assert_array_equal(run_starts(seconds, period), np.diff(ticks, prepend=-9) > 1)


# The minutes of the rows after twenty regular ones, and their strides in an average of twenty.
IN_AN_AVERAGE = {
    "a lost row": ([21, 22], [2, 1]),
    "half of the rows lost": ([30, 31], [11, 1]),
    "more than half": ([31, 32], [0, 1]),
    "more than half in two gaps": ([26, 33, 34], [7, 0, 1]),
    "a repeated time": ([19, 20], [1, 1]),
    "a faster rate": ([19.1, 19.2, 19.3, 19.4], [1, 1, 0, 0]),
    "a clock that was set back": ([18, 19], [0, 1]),
    "no time": ([np.nan, 21], [0, 0]),
}


@pytest.mark.parametrize(("minutes", "strides"), IN_AN_AVERAGE.values(), ids=IN_AN_AVERAGE)
def test_an_average_goes_on_across_small_faults_of_timing(minutes, strides):
    seconds = 60 * np.array([*range(20), *minutes], float)
    assert row_strides(seconds, 60, 20).tolist() == [0, *[1] * 19, *strides]


@pytest.mark.parametrize("seed", range(10))
def test_blank_rows_grow_no_faster_than_real_ones(seed):
    random = np.random.default_rng(seed)
    steps = np.where(random.random(2000) < 0.6, 1, random.integers(2, 2 ** (seed + 2), 2000))
    assert row_places(row_strides(steps.cumsum() * 1.0, 1, 1000))[-1] < 3 * len(steps)
