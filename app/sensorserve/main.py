"""`uvicorn sensorserve.main:app`, configured by the SENSORSERVE_* variables."""

from sensorserve.api.app import create_app
from sensorserve.logs import show_logs
from sensorserve.serving.service import Service
from sensorserve.settings import read_settings


def _service() -> Service:
    show_logs()
    return Service(read_settings())


app = create_app(_service)
