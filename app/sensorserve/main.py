"""`uvicorn sensorserve.main:app`, configured by the SENSORSERVE_* variables."""

from sensorserve.api.app import App
from sensorserve.settings import read_settings

app = App(read_settings())
