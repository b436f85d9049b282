"""Runs the diagnostics in a process of their own.

Its argument is the server's Extension as JSON, and it prints a Report as JSON on stdout.
"""

import json
import os
import sys
from dataclasses import asdict


def main() -> None:
    os.nice(5)  # Predictions come first, from before the slow import of torch.
    # On a busy machine, a thread that spins for its partner slows the checks tenfold.
    os.environ["OMP_WAIT_POLICY"] = "PASSIVE"
    report_file = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # Whatever a library prints stays out of the report.

    import torch

    from sensorserve.diagnostics.run import diagnose
    from sensorserve.extension import Extension, adopt

    # Two threads reach the threaded paths, and leave a larger machine to the server.
    torch.set_num_threads(min(2, torch.get_num_threads()))
    extension = Extension(**json.loads(sys.argv[1]))
    adopt(extension)
    with report_file:
        json.dump(asdict(diagnose(extension)), report_file, allow_nan=False)


main()
