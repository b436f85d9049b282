"""Training's quick forecasts are those that the service's refit after each sample would give."""

import numpy as np
import pytest

from sensorserve.feedback.correction.bias_filter import ValidationResiduals
from sensorserve.feedback.correction.loop import CorrectionLoop
from sensorserve.model.card import CorrectionSettings

VALIDATION = ValidationResiduals(bias=0, deviation=1, margin=1.645)
SETTINGS = CorrectionSettings(columns=[0, 1], weights=[0.5, 2], size=8, memory=60, fast=1, pull=2)


@pytest.mark.parametrize(
    ("changed", "by"),
    [(slice(0), 0), (slice(20, 21), 500), (slice(20, None), 50), (slice(None), 50)],
    ids=["steady", "an outlier", "a step", "a step at the start"],
)
def test_forecasts_equal_a_refit_after_each_sample(changed, by):
    random = np.random.default_rng(0)
    residuals, (points, probes) = random.normal(size=40), random.normal(size=(2, 40, 2))
    residuals[changed] += by
    service, training, served = CorrectionLoop(VALIDATION), CorrectionLoop(VALIDATION), []
    for time, residual in enumerate(residuals.tolist()):
        service.add(time, residual, points[time] * SETTINGS.weights)
        training.add(time, residual, points[time])
        surface = service.fit(SETTINGS, delay=0).surface
        served.append(surface.at(probes[[time]] * SETTINGS.weights)[0])
    forecasts = training.forecasts(SETTINGS, np.arange(40) + 0.5, probes)
    np.testing.assert_allclose(forecasts, served, atol=1e-9)
