"""Starts the command line in a process of its own, forked from one that has imported torch.

Those imports are most of a start's time, and the tests start hundreds. Nothing of the project is
imported before the fork.
"""

import multiprocessing
import os
import runpy
import signal
import subprocess
import sys
from pathlib import Path

SENSORSERVE = (sys.executable, "-m", "sensorserve")
WITH_SLOW_LISTINGS = (sys.executable, "-m", "tests.support.slow_listings")
_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload(["torch", "torch._dynamo", "torch._inductor.compile_fx", "pytest"])


def start(command, env, cwd, stdout, stderr):
    """Returns a Popen, or the like. Its output is appended to these two paths."""
    words, env = [*map(str, command)], {name: str(value) for name, value in (env or {}).items()}
    # Any other variable may matter to the imports, and workers and builds start their own way.
    is_plain = all(name.startswith("SENSORSERVE_") for name in env)
    is_ours = tuple(words[:3]) in (SENSORSERVE, WITH_SLOW_LISTINGS)
    if is_plain and is_ours and not {"--workers", "build"} & {*words}:
        return _Forked(words, dict(os.environ) | env, cwd or Path.cwd(), stdout, stderr)
    with stdout.open("a") as out, stderr.open("a") as errors:
        return subprocess.Popen(words, env=os.environ | env, cwd=cwd, stdout=out, stderr=errors)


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
    runpy.run_module(words[2], run_name="__main__")
