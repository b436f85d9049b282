"""Defines the error that reading a file raises."""

from sensorserve.errors import SensorserveError


class TableError(SensorserveError):
    """A file cannot be read, or can be read in more than one way."""

    def with_hint(self) -> str:
        """Returns the message and its hint, for a warning or a note on the command line."""
        return f"{self} {self.hint}".rstrip()
