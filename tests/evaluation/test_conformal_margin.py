"""The rank of the conformal quantile."""

import numpy as np

from sensorserve.evaluation.metrics import conformal_margin


def test_the_conformal_rank():
    assert conformal_margin(np.array([*range(-19, 0), np.nan])) == 18
    assert conformal_margin(np.arange(1.0, 11)) == 10
