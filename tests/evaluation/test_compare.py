"""The paired test keeps its promise on rows that follow one another."""

import numpy as np
import pytest

from sensorserve.evaluation.compare import Answers, compare_answers
from sensorserve.evaluation.paired import paired_test
from sensorserve.model.card import plain_columns


def wandering(random, rows, memory, runs=400):
    values = random.normal(size=(rows, runs))
    for i in range(1, rows):
        values[i] = memory * values[i - 1] + np.sqrt(1 - memory**2) * values[i]
    return values.T


@pytest.mark.parametrize(
    ("rows", "memory", "noise"), [(12, 0, 0), (500, 0, 0), (500, 0.95, 0), (3000, 0.99, 1)]
)
def test_equal_models_are_told_apart_about_one_time_in_twenty(rows, memory, noise):
    random = np.random.default_rng(0)
    series = wandering(random, rows, memory) + noise * random.normal(size=(400, rows))
    assert 0.02 < np.mean([paired_test(each).is_clear for each in series]) < 0.085
    if memory:  # A test for independent rows would be fooled.
        assert np.mean(abs(series.mean(1)) > 1.96 * series.std(1) / np.sqrt(rows)) > 0.5


def test_a_real_difference_is_found_and_its_interval_holds_it():
    tests = [paired_test(each + 0.5) for each in wandering(np.random.default_rng(1), 2000, 0.9)]
    assert np.mean([test.is_clear for test in tests]) > 0.95
    assert 0.92 < np.mean([test.lower < 0.5 < test.upper for test in tests]) < 0.98


def test_few_rows_and_equal_answers_give_no_verdict():
    assert paired_test(np.arange(9.0)).p_value is None
    assert paired_test(np.zeros(50)).p_value == 1


def test_only_rows_that_both_answer_count():
    truth, nan = np.array([1, 2, 3, np.nan]), np.nan
    found = compare_answers(
        *plain_columns("y", 1),
        truth,
        Answers(np.array([2, 900, 3, 0])),
        Answers(np.array([1, nan, 6, 0])),
    )
    assert (found.rows, found.first.mae, found.second.mae, found.unanswered) == (
        2,
        0.5,
        1.5,
        (0, 1),
    )
