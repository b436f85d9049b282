"""The service as a Ray Serve deployment: `serve run --app-dir deploy ray_serve:app`.

Each replica reads the SENSORSERVE_* variables, and builds or loads and checks its own kernels.
"""

from fastapi import FastAPI
from ray import serve


def build() -> FastAPI:
    """Imports the application, which each replica does for itself."""
    from sensorserve.main import app

    return app


@serve.deployment(num_replicas=2, max_ongoing_requests=256, ray_actor_options={"num_cpus": 1})
@serve.ingress(build)
class SensorServe:
    """One replica of the service."""

    def check_health(self) -> None:
        """Raises if the device has failed, so that Ray replaces the replica."""
        build().state.service.require_live()


app = SensorServe.bind()
