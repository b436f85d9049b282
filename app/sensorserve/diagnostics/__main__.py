"""The process that `isolated` starts. It prints its Findings as JSON on stdout.

Its arguments are the server's Extension as JSON, and perhaps a plug-in module and the flags
that `isolated` names.
"""

import json
import os
import sys
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from sensorserve.diagnostics.isolated import Findings


def main(library: str, *arguments: str) -> None:
    os.nice(5)  # Predictions come first, from before the slow import of torch.
    # On a busy machine, a thread that spins for its partner slows the checks tenfold.
    os.environ["OMP_WAIT_POLICY"] = "PASSIVE"
    report_file = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # Whatever a library prints stays out of the report.

    import msgspec

    from sensorserve.diagnostics.isolated import Findings
    from sensorserve.errors import is_out_of_memory

    try:
        findings = _find(library, arguments)
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        findings = Findings(error="ran out of memory", out_of_memory=True)
    with report_file:
        report_file.write(msgspec.json.encode(findings))


def _find(library: str, arguments: tuple[str, ...]) -> "Findings":
    import importlib

    import torch

    from sensorserve.diagnostics.checks import check_forward
    from sensorserve.diagnostics.isolated import EVERY_RIVAL, FORWARD_ONLY, Findings
    from sensorserve.diagnostics.run import check_op
    from sensorserve.errors import is_out_of_memory
    from sensorserve.extension import Extension, adopt
    from sensorserve.ops.opinfo.table import OPS
    from sensorserve.ops.plugins import REGISTERED

    # Two threads reach the threaded paths, and leave a larger machine to the server.
    torch.set_num_threads(min(2, torch.get_num_threads()))
    extension = Extension(**json.loads(library))
    adopt(extension)
    records = {name: (record, "") for name, record in OPS.items()}
    for module in set(arguments) - {FORWARD_ONLY, EVERY_RIVAL}:
        try:
            importlib.import_module(module)
        except Exception as error:
            if is_out_of_memory(error):
                raise
            return Findings(error=f"does not import: {type(error).__name__}: {str(error)[:2000]}")
        if not REGISTERED:
            return Findings(error="registers no op")
        records = {name: (each.record, each.package) for name, each in REGISTERED.items()}
    if FORWARD_ONLY in arguments:
        checks = {name: check_forward(r, extension.kind) for name, (r, _) in records.items()}
        return Findings(forward=checks)
    return Findings(
        ops={
            name: check_op(record, extension, package or None, every_rival=EVERY_RIVAL in arguments)
            for name, (record, package) in records.items()
        }
    )


main(*sys.argv[1:])
