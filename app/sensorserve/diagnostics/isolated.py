"""Runs checks in a process of their own, where a crash or a hang takes nothing else down."""

import asyncio
import signal
import subprocess
import sys

import msgspec

from sensorserve.diagnostics.report import Check, OpReport
from sensorserve.extension import Extension

TIME_LIMIT_SECONDS = 600
FORWARD_ONLY, EVERY_RIVAL = "--forward-only", "--every-rival"


class Findings(msgspec.Struct, kw_only=True):
    """What one process found, about our own ops or about one plug-in's."""

    ops: dict[str, OpReport] = {}
    forward: dict[str, Check] = {}  # With FORWARD_ONLY, in the place of `ops`.
    error: str | None = None  # It completes a sentence about the process or the plug-in.
    out_of_memory: bool = False  # Then there is no verdict.
    killed: bool = False  # Perhaps by the system, for memory.


def run_isolated(extension: Extension, *arguments: str) -> Findings:
    """Checks our own ops, or those of the plug-in module that is among `arguments`."""
    try:
        done = subprocess.run(
            _command(extension, arguments),
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=TIME_LIMIT_SECONDS,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        return _not_finished(error)
    return _findings(done.returncode, done.stdout, done.stderr)


async def run_isolated_async(extension: Extension, *arguments: str) -> Findings:
    """Does the same from an event loop. Cancelling it ends the process."""
    process, pipe = None, subprocess.PIPE
    try:
        process = await asyncio.create_subprocess_exec(
            *_command(extension, arguments), stdin=subprocess.DEVNULL, stdout=pipe, stderr=pipe
        )
        output, errors = await asyncio.wait_for(process.communicate(), TIME_LIMIT_SECONDS)
        return _findings(await process.wait(), output, errors)
    except OSError as error:  # TimeoutError is one.
        return _not_finished(error)
    finally:
        if process is not None and process.returncode is None:
            process.kill()
            await process.wait()


def _command(extension: Extension, arguments: tuple[str, ...]) -> list[str]:
    library = msgspec.json.encode(extension).decode()
    return [sys.executable, "-P", "-m", "sensorserve.diagnostics", library, *arguments]


def _not_finished(error: Exception) -> Findings:
    if isinstance(error, TimeoutError | subprocess.TimeoutExpired):
        return Findings(error=f"did not finish in {TIME_LIMIT_SECONDS} s")
    return Findings(error=f"gave no report: {error}")


def _findings(status: int, output: bytes, errors: bytes) -> Findings:
    try:
        if status == 0:
            return msgspec.json.decode(output, type=Findings)
    except msgspec.DecodeError as error:
        return _not_finished(error)
    cause = f" ({signal.strsignal(-status)})" if status < 0 else ""
    last_line = errors.decode(errors="replace").strip().rpartition("\n")[2][:300]
    error_text = f"gave no report: exit status {status}{cause}. {last_line}".strip()
    return Findings(error=error_text, killed=status == -signal.SIGKILL)
