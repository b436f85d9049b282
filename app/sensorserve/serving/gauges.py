"""The metrics that describe the service's state, worked out when they are read."""

import time
from collections.abc import Iterable, Iterator
from itertools import product

from prometheus_client.core import GaugeMetricFamily, Metric

from sensorserve.serving.service import Service
from sensorserve.serving.shadow import lab_errors

_DRIFT = {
    "offset": "What is added to the model's own prediction, at the last sample's readings.",
    "mae": "The recent mean absolute error, after correction.",
    "coverage": "The share of recent lab values that were inside the 90% interval.",
    "alarm": "1 while the output has an alarm.",
}


def gauges(service: Service) -> Iterator[Metric]:
    """Yields the gauges for readiness, versions, op checks, drift and shadows."""
    catalog, report = service.models.catalog, service.diagnostics.latest
    yield GaugeMetricFamily(
        "sensorserve_ready",
        "1 while predictions are served.",
        service.health.why_not_ready() is None,
    )
    yield GaugeMetricFamily(
        "sensorserve_model_problems", "Model files that are reported.", len(service.problems)
    )
    versions = GaugeMetricFamily(
        "sensorserve_model_version",
        "The version that serves unless one is named.",
        labels=["model"],
    )
    for name, model in catalog.live.items():
        versions.add_metric([name], int(model.version))
    passed = GaugeMetricFamily(
        "sensorserve_op_passed", "1 if the op passed this check.", labels=["op", "check"]
    )
    for name, op in report.ops.items() if report else ():
        passed.add_metric([name, "forward"], op.forward.passed)
        if op.gradcheck:
            passed.add_metric([name, "gradcheck"], op.gradcheck.passed)
    for name, check in report.forward_only.items() if report else ():
        passed.add_metric([name, "forward"], check.passed)
    yield from (versions, passed)
    yield GaugeMetricFamily(
        "sensorserve_database_up",
        "1 while lab values can be stored.",
        service.lab.problem is None,
    )
    yield from _drift(service)
    yield _shadow_errors(service)


def _shadow_errors(service: Service) -> Metric:
    family = GaugeMetricFamily(
        "sensorserve_shadow_lab_mae",
        "The mean absolute errors of a live version and its shadow, on the same lab values.",
        labels=["model", "version", "role", "output", "corrected"],
    )
    for live, shadow in service.models.catalog.shadows.items():
        for output, errors in lab_errors(*map(service.lab.assets, (live, shadow))).items():
            for role, model in ("live", live), ("shadow", shadow):
                labels = [live.name, model.version, role, output]
                family.add_metric([*labels, "true"], getattr(errors, f"{role}_mae"))
                family.add_metric([*labels, "false"], getattr(errors, f"{role}_raw_mae"))
    return family


def _drift(service: Service) -> Iterable[Metric]:
    families = {
        field: GaugeMetricFamily(
            f"sensorserve_drift_{field}", text, labels=["model", "asset", "output"]
        )
        for field, text in _DRIFT.items()
    }
    text = "1 for each sensor that a lasting change is blamed on."
    changed = GaugeMetricFamily(
        "sensorserve_sensor_change", text, labels=["model", "asset", "input"]
    )
    for name, model in service.models.catalog.live.items():
        for asset, state in service.lab.assets(model).copy().items():
            for sensor in state.sensor_change.sensors if state.sensor_change else ():
                changed.add_metric([name, asset, sensor], 1)
            for (output, drift), field in product(state.drift_at(time.time()).items(), _DRIFT):
                if (value := getattr(drift, field)) is not None:
                    families[field].add_metric([name, asset, output], value)
    return [*families.values(), changed]
