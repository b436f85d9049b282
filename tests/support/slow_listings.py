"""The command line, in which a listing with `every` lasts until the file `go` exists."""

import time
from pathlib import Path

from sensorserve.cli import main
from sensorserve.feedback.storage.predictions import PredictionStore


def thinned(*_):
    Path("listing").touch()
    while not Path("go").exists():
        time.sleep(0.01)
    return []


if __name__ == "__main__":
    PredictionStore.thinned = thinned
    main()
