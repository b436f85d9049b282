"""The service as a Ray Serve deployment: `serve run --app-dir deploy ray_serve:app`.

Each replica reads the SENSORSERVE_* variables, and builds or loads and checks its own kernels.
"""

from fastapi import FastAPI
from ray import serve


def build() -> FastAPI:
    from sensorserve.main import app

    return app


@serve.deployment(num_replicas=2, max_ongoing_requests=256, ray_actor_options={"num_cpus": 1})
@serve.ingress(build)
class SensorServe:
    def check_health(self) -> None:
        """Ray replaces a replica whose device has failed."""
        build().state.service.require_live()


app = SensorServe.bind()
