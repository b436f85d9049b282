"""Runs the checks in the process that `isolated` starts, and prints the results as JSON lines.

Its arguments are the server's Extension as JSON, then optionally a plug-in module and flags.
"""

# ruff: noqa: E402 (the process is set up before the slow import of torch)
import ctypes
import importlib
import json
import os
import select
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager

os.nice(5)  # Predictions come first.
# On a busy machine, a thread that spins for its partner slows the checks tenfold.
os.environ["OMP_WAIT_POLICY"] = "PASSIVE"
_report_file = os.fdopen(os.dup(1), "wb")
os.dup2(2, 1)  # Whatever a library prints stays out of the report.
if sys.platform == "linux":  # However its parent ends, a plug-in that hangs must not stay behind.
    ctypes.CDLL(None).prctl(1, ctypes.c_ulong(signal.SIGKILL))  # PR_SET_PDEATHSIG
    _reader = select.poll()
    _reader.register(_report_file, select.POLLERR)
    if _reader.poll(0):  # The parent had ended already.
        os._exit(1)

import msgspec
import torch

from sensorserve.diagnostics.isolated import EVERY_RIVAL, FORWARD_ONLY, CheckResults
from sensorserve.diagnostics.verdict import NoVerdictError, device_fault, first_line, reason_for
from sensorserve.extension import Extension, adopt


def _publish(results: CheckResults) -> None:
    """Prints what is known so far, so that no crash or hang can hide a wrong result."""
    _report_file.write(msgspec.json.encode(results) + b"\n")
    _report_file.flush()


def _run_checks(results: CheckResults, extension: Extension, *arguments: str) -> None:
    # Imported here, since they can run out of memory too.
    from sensorserve.diagnostics.checks import check_forward
    from sensorserve.diagnostics.run import check_op
    from sensorserve.ops.opinfo.table import OPS
    from sensorserve.ops.plugins import REGISTERED

    # Two threads reach the threaded paths, and leave a larger machine to the server.
    torch.set_num_threads(min(2, torch.get_num_threads()))
    modules, ops = set(arguments) - {FORWARD_ONLY, EVERY_RIVAL}, OPS
    try:
        adopt(extension)
    except OSError as error:
        cause = first_line(error.__cause__ or error)
        raise NoVerdictError(f"cannot load the kernels ({cause})") from error
    if fault := device_fault(extension.kind):
        results.device_closed = True
        # The service has the device, and may check a plug-in itself if that imports safely.
        if FORWARD_ONLY in arguments and modules and not _import(min(modules), "cpu"):
            results.unchecked = list(REGISTERED)
        raise NoVerdictError(f"cannot open {extension.kind} ({fault})")
    _publish(results)
    if modules:
        results.error = _import(min(modules), extension.kind)
        if results.error:
            return
        ops = {name: plugin.info for name, plugin in REGISTERED.items()}
    # The service imports a plug-in that has a verdict, so it gets all of those or none.
    known = CheckResults() if modules and FORWARD_ONLY in arguments else results
    for name, op in ops.items():  # Only these checks can stop a model, so they come first.
        with _about(name):
            known.forward[name] = check_forward(op, extension.kind)
        _publish(results)
    results.forward = known.forward
    for name, op in ({} if FORWARD_ONLY in arguments else ops).items():
        package, forward = REGISTERED[name].package if modules else None, results.forward[name]
        with _about(name):
            results.ops[name] = check_op(
                op, extension, package, every_rival=EVERY_RIVAL in arguments, forward=forward
            )
        _publish(results)


def _import(module: str, device: str) -> str | None:
    """Imports a plug-in, and returns what is wrong with it."""
    from sensorserve.ops.plugins import REGISTERED

    try:
        importlib.import_module(module)
    except Exception as error:
        reason_for(error, device)
        return f"does not import: {type(error).__name__}: {str(error)[:2000]}"
    return None if REGISTERED else "registers no op"


@contextmanager
def _about(name: str) -> Iterator[None]:
    try:
        yield
    except NoVerdictError as cause:
        raise NoVerdictError(f"{cause} while it checked {name}") from cause


def _main(library: str, *arguments: str) -> None:
    extension, results = Extension(**json.loads(library)), CheckResults()
    try:
        try:
            _run_checks(results, extension, *arguments)
        except Exception as failure:
            reason_for(failure, extension.kind)
            raise
    except NoVerdictError as cause:
        results.error, results.undecided = str(cause), True
    results.finished = True
    _publish(results)


_main(*sys.argv[1:])
