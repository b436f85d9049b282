"""Sensor models on compiled, self-checked kernels.

The public Python interface is `mount`, `sensorserve.model` and `sensorserve.ops`. Importing this
package alone loads neither torch nor the web stack.
"""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from fastapi import FastAPI

__version__ = "0.1.0"
__all__ = ["mount"]


def mount(app: "FastAPI", path: str) -> "FastAPI":
    """Serves sensorserve under `path` in your own application, and returns the mounted one.

    It reads the SENSORSERVE_* variables, and starts and stops with `app`. The middleware and the
    dependencies of `app` apply to its routes.
    """
    from sensorserve.api.mounting import mount_in

    return mount_in(app, path)
