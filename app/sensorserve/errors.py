"""Failures that a user can put right."""


class SensorserveError(Exception):
    """Its message names the cause, and is shown without a traceback."""


class BusyError(SensorserveError):
    """The service is at one of its limits. The same request may succeed shortly."""


class NotReadyError(SensorserveError):
    """The service cannot vouch for its answers."""
