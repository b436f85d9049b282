"""Runs checks in a process of their own, where a crash or a hang takes nothing else down."""

import asyncio
import signal
import subprocess
import sys

import msgspec

from sensorserve.diagnostics.report import Check, OpReport
from sensorserve.extension import Extension

_TIME_LIMIT_SECONDS = 600
FORWARD_ONLY, EVERY_RIVAL = "--forward-only", "--every-rival"


class CheckResults(msgspec.Struct, kw_only=True):
    """Holds one process's results, for the built-in ops or for one plug-in's."""

    ops: dict[str, OpReport] = {}
    forward: dict[str, Check] = {}  # With FORWARD_ONLY, in the place of `ops`.
    error: str | None = None  # A phrase such as "registers no op".
    out_of_memory: bool = False  # Then there is no verdict.
    killed: bool = False  # Perhaps by the system, for memory.


def run_isolated(extension: Extension, *arguments: str) -> CheckResults:
    """Checks the built-in ops, or those of the plug-in module that is among `arguments`."""
    command = _command(extension, arguments)
    try:
        process = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, timeout=_TIME_LIMIT_SECONDS
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        return _not_finished(error)
    return _parse_results(process.returncode, process.stdout, process.stderr)


async def run_isolated_async(extension: Extension, *arguments: str) -> CheckResults:
    """Does what `run_isolated` does, from an event loop. Cancelling it ends the process."""
    process, pipe = None, subprocess.PIPE
    try:
        process = await asyncio.create_subprocess_exec(
            *_command(extension, arguments), stdin=subprocess.DEVNULL, stdout=pipe, stderr=pipe
        )
        output, errors = await asyncio.wait_for(process.communicate(), _TIME_LIMIT_SECONDS)
        return _parse_results(await process.wait(), output, errors)
    except OSError as error:  # TimeoutError is one.
        return _not_finished(error)
    finally:
        if process is not None and process.returncode is None:
            process.kill()
            await process.wait()


def _command(extension: Extension, arguments: tuple[str, ...]) -> list[str]:
    library = msgspec.json.encode(extension).decode()
    return [sys.executable, "-P", "-m", "sensorserve.diagnostics", library, *arguments]


def _not_finished(error: Exception) -> CheckResults:
    if isinstance(error, TimeoutError | subprocess.TimeoutExpired):
        return CheckResults(error=f"did not finish in {_TIME_LIMIT_SECONDS} s")
    return CheckResults(error=f"gave no report: {error}")


def _parse_results(status: int, output: bytes, errors: bytes) -> CheckResults:
    try:
        if status == 0:
            return msgspec.json.decode(output, type=CheckResults)
    except msgspec.DecodeError as error:
        return _not_finished(error)
    cause = f" ({signal.strsignal(-status)})" if status < 0 else ""
    last_line = errors.decode(errors="replace").strip().rpartition("\n")[2][:300]
    error_text = f"gave no report: exit status {status}{cause}. {last_line}".strip()
    return CheckResults(error=error_text, killed=status == -signal.SIGKILL)
