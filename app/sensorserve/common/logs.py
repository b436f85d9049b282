"""Sends the package's log to stderr, as text or as one JSON object a line."""

import json
import logging
import sys
from datetime import UTC, datetime


class _StderrHandler(logging.Handler):
    """Writes to the current sys.stderr, which a progress bar replaces while it shows."""

    def emit(self, record: logging.LogRecord) -> None:
        try:
            print(self.format(record) + "\n", end="", file=sys.stderr, flush=True)
        except OSError:
            self.handleError(record)


class _JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        entry = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname,
            "logger": record.name,
            "process": record.process,
            "message": record.getMessage(),
            **getattr(record, "fields", {}),
        }
        if record.exc_info:
            entry["exception"] = self.formatException(record.exc_info)
        return json.dumps(entry)


_handler = _StderrHandler()


def show_logs(form: str = "text", *, name: str = "sensorserve") -> None:
    """Sends the named logger's records to stderr, unless the host program has set up logging."""
    text = logging.Formatter("%(asctime)s %(levelname)s %(message)s")
    _handler.setFormatter(_JsonFormatter() if form == "json" else text)
    logger = logging.getLogger(name)
    if not logger.hasHandlers():
        logger.addHandler(_handler)
        logger.setLevel(logging.INFO)
