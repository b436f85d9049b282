"""Sends the package's log to stderr."""

import logging


def show_logs() -> None:
    """Does nothing where the host program has set up logging itself."""
    logger = logging.getLogger("sensorserve")
    if not logger.hasHandlers():
        handler = logging.StreamHandler()
        handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
        logger.addHandler(handler)
        logger.setLevel(logging.INFO)
