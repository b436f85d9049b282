"""The manifest is valid, and its settings fit each other and the service. No cluster runs it."""

import kubernetes_validate
import pytest
import yaml

from tests.support.needs import ROOT

MANIFEST = yaml.safe_load_all((ROOT / "deploy/kubernetes.yaml").read_text())
DOCUMENTS = {document["kind"]: document for document in MANIFEST}
DEPLOYMENT = DOCUMENTS["Deployment"]["spec"]
AUTOSCALER = DOCUMENTS["HorizontalPodAutoscaler"]["spec"]
POD = DEPLOYMENT["template"]["spec"]
(CONTAINER,) = POD["containers"]


@pytest.mark.parametrize("kind", DOCUMENTS)
def test_it_fits_the_api_schema(kind):
    kubernetes_validate.validate(DOCUMENTS[kind], kubernetes_validate.latest_version(), strict=True)


@pytest.mark.parametrize("probe", ["startupProbe", "readinessProbe", "livenessProbe"])
def test_the_service_answers_its_probes(shipped_server, probe):
    assert shipped_server.get(CONTAINER[probe]["httpGet"]["path"]).status_code == 200


def test_a_pod_takes_a_gpu_and_tolerates_its_nodes_taint():
    assert CONTAINER["resources"]["limits"]["nvidia.com/gpu"] == 1
    taint = {"key": "nvidia.com/gpu", "effect": "NoSchedule"}  # Its value differs between clouds.
    assert taint | {"operator": "Exists"} in POD["tolerations"]


def test_a_rollout_needs_no_spare_gpu_and_leaves_a_pod_serving():
    rollout = DEPLOYMENT["strategy"]["rollingUpdate"]
    assert rollout["maxSurge"] == 0
    assert 0 < rollout["maxUnavailable"] < AUTOSCALER["minReplicas"]


def test_the_autoscaler_waits_longer_than_a_start_may_take():
    probe = CONTAINER["startupProbe"]
    longest_start = probe["periodSeconds"] * probe["failureThreshold"]
    metrics_lag = 60  # metrics-server's default resolution.
    window = AUTOSCALER["behavior"]["scaleUp"]["stabilizationWindowSeconds"]
    assert window > longest_start + metrics_lag
