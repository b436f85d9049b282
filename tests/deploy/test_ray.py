import json
import sys

import pytest

from tests.support.needs import ROOT, need_program
from tests.support.server import READING, run


@pytest.mark.full
def test_two_replicas_on_a_ray_cluster(tmp_path, shipped_server):
    """It runs in a network of its own, with loopback alone."""
    # Without this file Ray asks the clouds' metadata addresses where it is, even with reports off.
    (tmp_path / "ray_bootstrap_config.yaml").write_text("max_workers: 0")
    env = {"HOME": tmp_path, "PYTHONPATH": ROOT, "RAY_USAGE_STATS_ENABLED": 0}
    env["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = 0  # Takes 127.0.0.1 as the node's address.
    isolated = need_program("unshare"), "--net", "--map-root-user", "sh", "-c"
    script = f'{need_program("ip")} link set lo up && exec "$@"'
    body = json.dumps({"features": READING})
    python = sys.executable, "-m", "tests.deploy.ray_cluster", body
    run(*isolated, script, "sh", *python, env=env, cwd=tmp_path)
    found = json.loads((tmp_path / "found.json").read_text())
    assert found.pop("answers") == [shipped_server.predict(READING).json()] * 40
    assert len(set(found.pop("ids"))) == 40
    assert found == {
        "report": "ok",
        "short row": 422,
        "large": 20000,
        "replicas": {"RUNNING": 2},
    }
