"""Starts a local Ray cluster with the deployment, and prints what its replicas answer."""

import json
import sys

import httpx
import ray
from ray import serve

from deploy.ray_serve import app

ray.init(address="local", num_cpus=2, include_dashboard=False, _node_ip_address="127.0.0.1")
try:
    serve.start(http_options={"host": "127.0.0.1", "port": 8000})
    serve.run(app)
    with httpx.Client(base_url="http://127.0.0.1:8000", timeout=300, trust_env=False) as client:
        replies = [client.post("/predict", content=sys.argv[1]) for _ in range(40)]
        found = {
            "answers": [reply.json() for reply in replies],
            "ids": [reply.headers["x-request-id"] for reply in replies],
            "report": client.get("/health/ops").json()["status"],
            "short row": client.post("/predict", json={"features": [1]}).status_code,
            "large": len(
                client.post("/predict", json={"features": [[1] * 9] * 20000}).json()["quality"]
            ),
            "replicas": serve.status()
            .applications["default"]
            .deployments["SensorServe"]
            .replica_states,
        }
    with open("found.json", "w") as file:  # noqa: PTH123
        json.dump(found, file)
finally:
    ray.shutdown()
