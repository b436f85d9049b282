"""The one rule for consecutive rows."""

import numpy as np
import pytest

from sensorserve.common.runs import last_run_length, run_starts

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
