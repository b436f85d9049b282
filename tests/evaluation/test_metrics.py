"""The error figures, and Student's t against its printed tables."""

import numpy as np
import pytest

from sensorserve.evaluation.metrics import Score, score, t_critical_value, t_p_value


@pytest.mark.parametrize(
    ("freedom", "point"),
    [(1, 12.7062), (2, 4.3027), (3, 3.1824), (8, 2.3060), (29, 2.0452), (100_001, 1.9600)],
)
def test_students_t(freedom, point):
    assert t_critical_value(freedom) == pytest.approx(point, abs=1e-4)
    assert t_p_value(-point, freedom) == pytest.approx(0.05, abs=1e-5)
    assert t_p_value(0, freedom) == 1


def test_a_score_skips_rows_with_no_error():
    errors, truth = np.array([1, np.nan, -7]), np.array([0, 5, 20.0])
    assert score(errors, truth, np.full(3, 2)) == Score(2, 4, 5, -3, r2=0.75, coverage=0.5)
    assert score(errors) == Score(2, 4, 5, -3)
    assert score(errors * np.nan) == Score(0)
