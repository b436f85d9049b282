"""The metrics that describe the service's state, worked out when they are read."""

from collections.abc import Iterator

from prometheus_client.core import GaugeMetricFamily, Metric

from sensorserve.serving.service import Service


def gauges(service: Service) -> Iterator[Metric]:
    catalog, report = service.catalog, service.monitor.latest
    yield GaugeMetricFamily(
        "sensorserve_ready", "1 while predictions are served.", service.why_not_ready() is None
    )
    yield GaugeMetricFamily(
        "sensorserve_model_problems", "Model files that are reported.", len(catalog.problems)
    )
    versions = GaugeMetricFamily(
        "sensorserve_model_version",
        "The version that serves unless one is named.",
        labels=["model"],
    )
    for name in catalog.versions:
        versions.add_metric([name], int(catalog.find(name).version))
    passed = GaugeMetricFamily(
        "sensorserve_op_passed", "1 if the op passed this check.", labels=["op", "check"]
    )
    for name, op in report.ops.items() if report else ():
        passed.add_metric([name, "forward"], op.forward.passed)
        passed.add_metric([name, "gradcheck"], op.gradcheck.passed)
    yield from (versions, passed)
