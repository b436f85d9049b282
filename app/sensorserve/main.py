"""The ASGI application for `uvicorn sensorserve.main:app`, set up by SENSORSERVE_* variables."""

from sensorserve.api.app import App
from sensorserve.settings import read_settings

app = App(read_settings())
