"""`uvicorn sensorserve.main:app`, configured by the SENSORSERVE_* variables."""

from sensorserve.api.app import create_app
from sensorserve.logs import show_logs
from sensorserve.serving.service import Service
from sensorserve.settings import read_settings

_settings = read_settings()


def _service() -> Service:
    show_logs(_settings.log_format)
    return Service(_settings)


app = create_app(_settings, _service)
