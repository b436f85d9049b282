"""An image, run the way that compose runs one of its services."""

import contextlib
import socket
import subprocess

import httpx
import pytest

from tests.support.server import eventually, run


def without_unset(variables):
    return {name: value for name, value in variables.items() if value is not None}


class Deployment:
    """It starts with new volumes, and keeps them from one command to the next."""

    def __init__(self, engine, tag, service, folder):
        self._engine, self._tag, self._service = engine, tag, service
        self._log = folder / "service.log"
        self._env = without_unset(service["environment"])
        self._mounts = [self._mount(**volume) for volume in service["volumes"]]
        form, script = engine.health_check(tag)
        assert form == "CMD-SHELL"
        self.health_command = "/bin/sh", "-c", script

    def _mount(self, type, source, target, read_only=False, **_):
        source = self._engine.new_volume(self._tag, target) if type == "volume" else source
        return f"{source}:{target}:{'ro' if read_only else 'rw'}"

    def run(self, *words, mounts=(), check=True):
        """Runs a command in place of the service's, and waits for it."""
        command = self._engine.command(self._tag, words, self._env, [*self._mounts, *mounts])
        return run(*command, check=check)

    def _commands(self, flags):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        words = [*self._service["command"], *flags]
        return port, *self._engine.server_commands(
            self._tag, words, self._env, self._mounts, port, self._service
        )

    def serve_until_it_exits(self):
        _, command, _ = self._commands([])
        with self._started(command) as process:
            return process.wait(300), self._log.read_text()

    def health_without_a_server(self):
        """Returns the exit status of the health command, for a port that nothing listens on."""
        port, *_ = self._commands([])
        setting = f"SENSORSERVE_PORT={port}"
        return self.run("env", setting, *self.health_command, check=False).returncode

    @contextlib.contextmanager
    def serving(self, *flags):
        """Starts the service with more flags, and yields a client once it is healthy."""
        port, command, beside = self._commands(flags)
        with self._started(command) as process:

            def healthy():
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(3)
                assert process.returncode is None, self._log.read_text()
                return run(*beside, *self.health_command, check=False).returncode == 0

            eventually(healthy, seconds=600)
            url = f"http://127.0.0.1:{port}"
            with httpx.Client(base_url=url, timeout=900, trust_env=False) as client:
                yield client
        with pytest.raises(ConnectionRefusedError):
            socket.create_connection(("127.0.0.1", port)).close()

    @contextlib.contextmanager
    def _started(self, command):
        with self._log.open("w") as log:
            process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
        try:
            yield process
        finally:
            process.terminate()  # Both engines pass the signal on.
            process.wait(60)
