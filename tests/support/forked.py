"""Starts a command in a process of its own, forked from one that has done the slow imports.

Those imports are most of a start's time, and the tests start hundreds. These start cold: workers,
builds, any other program or script, and a command with a variable that may matter to the imports.
"""

import contextlib
import functools
import multiprocessing
import os
import runpy
import signal
import subprocess
import sys
import textwrap
from multiprocessing import forkserver
from pathlib import Path

from tests.support.needs import ROOT

SENSORSERVE = (sys.executable, "-m", "sensorserve")
UVICORN = (sys.executable, "-m", "uvicorn")
WITH_SLOW_LISTINGS = (sys.executable, "-m", "tests.support.slow_listings")
_MAY_FORK = "# This may be forked.\n"
_READ_AFTER_IMPORT = "SENSORSERVE_", "OTEL_", "NO_PROXY", "CUDA_VISIBLE_DEVICES"
_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload(["tests.support.preload"])


def script(code):
    """Returns a command that runs this code. It may find the project imported already."""
    return sys.executable, "-c", _MAY_FORK + textwrap.dedent(code)


def start(command, env, cwd, stdout, stderr):
    """Returns a Popen, or the like. Its output is appended to these two paths."""
    words, env = [*map(str, command)], {name: str(value) for name, value in (env or {}).items()}
    is_plain = all(name.startswith(_READ_AFTER_IMPORT) for name in env)
    is_ours = tuple(words[:3]) in (SENSORSERVE, UVICORN, WITH_SLOW_LISTINGS)
    is_script = any(word.startswith(_MAY_FORK) for word in words)
    if is_plain and (is_ours or is_script) and not {"--workers", "build"} & {*words}:
        _start_parent()
        return _Forked(words, dict(os.environ) | env, cwd or Path.cwd(), stdout, stderr)
    with stdout.open("a") as out, stderr.open("a") as errors:
        return subprocess.Popen(words, env=os.environ | env, cwd=cwd, stdout=out, stderr=errors)


@functools.cache
def _start_parent():
    with contextlib.chdir(ROOT):  # It finds `preload` in its working folder.
        forkserver.ensure_running()


class _Forked:
    def __init__(self, words, *settings):
        self.args, self._process = words, _FORKS.Process(target=_run, args=(words, *settings))
        self._process.start()
        self.pid, self.terminate = self._process.pid, self._process.terminate

    def poll(self):
        return self._process.exitcode

    def wait(self, timeout=None):
        self._process.join(timeout)
        if self.poll() is None:
            raise subprocess.TimeoutExpired(self.args, timeout)
        return self.poll()

    def send_signal(self, number):
        if self.poll() is None:
            os.kill(self.pid, number)

    def kill(self):
        self.send_signal(signal.SIGKILL)


def _run(words, env, cwd, *outputs):
    for number, path in enumerate(outputs, 1):
        os.dup2(os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT), number)
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    sys.argv = words[2:]
    if words[1] == "-c":
        exec(words[2], {"__name__": "__main__"})
    else:
        runpy.run_module(words[2], run_name="__main__")
