"""Runs the checks in the process that `isolated` starts, and prints the results as JSON.

Its arguments are the server's Extension as JSON, then optionally a plug-in module and flags.
"""

# ruff: noqa: E402 (the process is set up before the slow import of torch)
import importlib
import json
import os
import sys

os.nice(5)  # Predictions come first.
# On a busy machine, a thread that spins for its partner slows the checks tenfold.
os.environ["OMP_WAIT_POLICY"] = "PASSIVE"
_report_file = os.fdopen(os.dup(1), "wb")
os.dup2(2, 1)  # Whatever a library prints stays out of the report.

import msgspec
import torch

from sensorserve.diagnostics.isolated import EVERY_RIVAL, FORWARD_ONLY, CheckResults
from sensorserve.errors import is_out_of_memory


def _run_checks(library: str, *arguments: str) -> CheckResults:
    # Imported here, since they can run out of memory too.
    from sensorserve.diagnostics.checks import check_forward
    from sensorserve.diagnostics.run import check_op
    from sensorserve.extension import Extension, adopt
    from sensorserve.ops.opinfo.table import OPS
    from sensorserve.ops.plugins import REGISTERED

    # Two threads reach the threaded paths, and leave a larger machine to the server.
    torch.set_num_threads(min(2, torch.get_num_threads()))
    extension = Extension(**json.loads(library))
    adopt(extension)
    ops = OPS
    for module in set(arguments) - {FORWARD_ONLY, EVERY_RIVAL}:
        try:
            importlib.import_module(module)
        except Exception as error:
            if is_out_of_memory(error):
                raise
            return CheckResults(
                error=f"does not import: {type(error).__name__}: {str(error)[:2000]}"
            )
        if not REGISTERED:
            return CheckResults(error="registers no op")
        ops = {name: plugin.info for name, plugin in REGISTERED.items()}
    if FORWARD_ONLY in arguments:
        checks = {name: check_forward(r, extension.kind) for name, r in ops.items()}
        return CheckResults(forward=checks)
    reports = {}
    for name, op in ops.items():
        package = None if ops is OPS else REGISTERED[name].package
        reports[name] = check_op(op, extension, package, every_rival=EVERY_RIVAL in arguments)
    return CheckResults(ops=reports)


try:
    _results = _run_checks(*sys.argv[1:])
except Exception as failure:
    if not is_out_of_memory(failure):
        raise
    _results = CheckResults(error="ran out of memory", out_of_memory=True)
with _report_file:
    _report_file.write(msgspec.json.encode(_results))
