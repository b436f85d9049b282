"""Defines the error that reading a file raises."""

from sensorserve.errors import SensorserveError


class TableError(SensorserveError):
    """A file cannot be read, or can be read in more than one way."""
