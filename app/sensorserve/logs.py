"""Sends the package's log to stderr."""

import logging
import sys


class _Stderr(logging.Handler):
    """Looks the stream up for each line, since a progress bar replaces it while it shows."""

    def emit(self, record: logging.LogRecord) -> None:
        try:
            print(self.format(record) + "\n", end="", file=sys.stderr, flush=True)
        except OSError:
            self.handleError(record)


def show_logs() -> None:
    """Does nothing where the host program has set up logging itself."""
    logger = logging.getLogger("sensorserve")
    if not logger.hasHandlers():
        handler = _Stderr()
        handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
        logger.addHandler(handler)
        logger.setLevel(logging.INFO)
