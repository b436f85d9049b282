"""Runs checks in a process of their own, where a crash or a hang takes nothing else down."""

import asyncio
import re
import signal
import subprocess
import sys
from dataclasses import replace

import msgspec

from sensorserve.diagnostics.report import Check, OpReport
from sensorserve.extension import Extension

_TIME_LIMIT_SECONDS = 600
_DEVICE_ERROR = re.compile(b"CUDA (driver )?error|std::bad_alloc")
FORWARD_ONLY, EVERY_RIVAL = "--forward-only", "--every-rival"


class CheckResults(msgspec.Struct, kw_only=True):
    """Holds one process's results, for the built-in ops or for one plug-in's."""

    ops: dict[str, OpReport] = {}
    forward: dict[str, Check] = {}  # These come first. With FORWARD_ONLY, `ops` stays empty.
    finished: bool = False  # Whether the process lived to give its last word.
    error: str | None = None  # A phrase such as "registers no op".
    undecided: bool = False  # The error says nothing of the ops, so another run may do better.
    device_closed: bool = False  # It did not open, as when another process has it to itself.
    unchecked: list[str] = []  # The ops of a plug-in that imported while the device was closed.

    def over(self, earlier: "CheckResults") -> "CheckResults":
        """Returns these results, with the earlier verdicts for whatever this run did not reach."""
        if not self.error:
            return self
        forward, ops = earlier.forward | self.forward, earlier.ops | self.ops
        ops = {name: replace(op, forward=forward[name]) for name, op in ops.items()}
        return msgspec.structs.replace(self, forward=forward, ops=ops)


def run_isolated(extension: Extension, *arguments: str) -> CheckResults:
    """Checks the built-in ops, or those of the plug-in module that is among `arguments`."""
    command = _command(extension, arguments)
    try:
        process = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, timeout=_TIME_LIMIT_SECONDS
        )
    except subprocess.TimeoutExpired as late:
        return _parse_results(None, late.stdout or b"", b"")
    except OSError as error:
        return _not_started(error)
    return _parse_results(process.returncode, process.stdout, process.stderr)


async def run_isolated_async(extension: Extension, *arguments: str) -> CheckResults:
    """Does what `run_isolated` does, from an event loop. Cancelling it ends the process."""
    process, pipe, output, errors = None, subprocess.PIPE, bytearray(), bytearray()
    try:
        process = await asyncio.create_subprocess_exec(
            *_command(extension, arguments), stdin=subprocess.DEVNULL, stdout=pipe, stderr=pipe
        )
        async with asyncio.timeout(_TIME_LIMIT_SECONDS):
            await asyncio.gather(_read(process.stdout, output), _read(process.stderr, errors))
            return _parse_results(await process.wait(), bytes(output), bytes(errors))
    except TimeoutError:
        return _parse_results(None, bytes(output), b"")
    except OSError as error:
        return _not_started(error)
    finally:
        if process is not None and process.returncode is None:
            process.kill()
            await process.wait()


async def _read(stream: asyncio.StreamReader | None, into: bytearray) -> None:
    """Reads to the end. Unlike `communicate`, it keeps what it has if it is cancelled."""
    while stream and (chunk := await stream.read(1 << 16)):
        into += chunk


def _command(extension: Extension, arguments: tuple[str, ...]) -> list[str]:
    library = msgspec.json.encode(extension).decode()
    return [sys.executable, "-P", "-m", "sensorserve.diagnostics", library, *arguments]


def _not_started(error: OSError) -> CheckResults:
    return CheckResults(error=f"did not start ({error})", undecided=True)


def _parse_results(status: int | None, output: bytes, errors: bytes) -> CheckResults:
    """Reads the process's last whole line. `status` is None if it ran out of time.

    Its first line says that it has reached the device, and each later one holds all that it knows.
    """
    lines = output.split(b"\n")[:-1]
    try:
        results = msgspec.json.decode(lines[-1], type=CheckResults) if lines else CheckResults()
    except msgspec.DecodeError as damage:
        return CheckResults(error=f"gave no report: {damage}")
    if results.finished and (status == 0 or results.undecided):
        return results
    if status is None:
        error = f"did not finish in {_TIME_LIMIT_SECONDS} s"
    else:
        cause = f" ({signal.strsignal(-status)})" if status < 0 else ""
        last_line = errors.decode(errors="replace").strip().rpartition("\n")[2][:300]
        error = f"gave no report: exit status {status}{cause}. {last_line}".rstrip(". ")
    # The system kills for memory, and torch aborts if it meets CUDA's error in a destructor.
    aborted = status == -signal.SIGABRT and _DEVICE_ERROR.search(errors) is not None
    undecided = not lines or status == -signal.SIGKILL or aborted
    if results.finished and not results.ops:  # It crashed as it ended, so its plug-in is unsafe.
        return CheckResults(error=error, undecided=undecided)
    return msgspec.structs.replace(results, error=error, undecided=undecided)
