"""Failures that a user can put right."""


class SensorserveError(Exception):
    """Its message names the cause, and is shown without a traceback."""
