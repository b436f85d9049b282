"""A real mosquitto, plant files, and `sensorserve stream` as a process."""

import datetime
import ipaddress
import json
import os
import socket
import subprocess
import time
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import rsa

from sensorserve.stream.spool.file import Spool
from sensorserve.stream.tags.lab_tags import LabTags
from sensorserve.stream.tags.values import Tags
from tests.support import forked
from tests.support.needs import need_program
from tests.support.server import SENSORSERVE, eventually

# For `small_model`: the inputs a and b, and the output y.
SMALL_PLANT = """url = "http://127.0.0.1:8000"
model = "m"
every = "10s"
[mqtt]
url = "mqtt://127.0.0.1"
[assets.u]
inputs = { a = "u/a", b = "u/b" }
outputs = { y = "u/y" }
measured = { y = "u/lab" }
running_when = "a > 5"
steady = ["b"]
"""


def tags_of(plant, on_lab_value=None, spool=None):
    spool = spool or Spool(None)
    return Tags(plant, spool, LabTags(plant, spool, on_lab_value))


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def make_certificate(folder, name):
    """Writes a self-signed NAME.pem for loopback and urn:NAME, and NAME-key.pem."""
    key, now = rsa.generate_private_key(65537, 2048), datetime.datetime.now(datetime.UTC)
    subject, day = x509.Name.from_rfc4514_string(f"CN={name}"), datetime.timedelta(1)
    names = (
        x509.IPAddress(ipaddress.ip_address("127.0.0.1")),
        x509.UniformResourceIdentifier(f"urn:{name}"),
    )
    builder = x509.CertificateBuilder(subject, subject, key.public_key(), 1, now - day, now + day)
    certificate = builder.add_extension(x509.SubjectAlternativeName(names), False).sign(
        key, hashes.SHA256()
    )
    pem, form = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8
    (folder / f"{name}.pem").write_bytes(certificate.public_bytes(pem))
    (folder / f"{name}-key.pem").write_bytes(
        key.private_bytes(pem, form, serialization.NoEncryption())
    )


class Mosquitto:
    """A broker with a plain `port`, and a `tls_port` for the user `plant`, password `hunter2`."""

    def __init__(self, folder):
        self.port, self.tls_port, self._folder = free_port(), free_port(), folder
        self._program = need_program("mosquitto")
        make_certificate(folder, "broker")
        subprocess.run(
            ["mosquitto_passwd", "-c", "-b", folder / "users", "plant", "hunter2"], check=True
        )
        lines = [
            *(["user root"] if os.geteuid() == 0 else []),
            "per_listener_settings true",
            *(f"listener {self.port} 127.0.0.1", "allow_anonymous true"),
            *(f"listener {self.tls_port} 127.0.0.1", f"password_file {folder}/users"),
            *(f"certfile {folder}/broker.pem", f"keyfile {folder}/broker-key.pem"),
        ]
        (folder / "mosquitto.conf").write_text("\n".join([*lines, ""]))

    def __enter__(self):
        command = [self._program, "-c", self._folder / "mosquitto.conf"]
        self._process = subprocess.Popen(command, stderr=subprocess.DEVNULL)
        eventually(lambda: is_listening(self.tls_port), 10)
        return self

    def __exit__(self, *_):
        self._process.kill()
        self._process.wait()


def write_plant(path, link, assets, **settings):
    """Writes PLANT.toml. `link` is {"mqtt": {...}} or {"opcua": {...}}."""

    def lines(table):
        return [f"{json.dumps(key)} = {text(value)}" for key, value in table.items()]

    def text(value):
        return f"{{{', '.join(lines(value))}}}" if isinstance(value, dict) else json.dumps(value)

    tables = link | {f"assets.{json.dumps(name)}": asset for name, asset in assets.items()}
    parts = (line for name, table in tables.items() for line in (f"[{name}]", *lines(table)))
    path.write_text("\n".join([*lines(settings), *parts, ""]))
    return path


class Streaming:
    """Runs `sensorserve stream` on a plant file. Leaving kills it, and prints its log."""

    def __init__(self, path, **env):
        self._log = path.with_name(f"stream-{time.monotonic_ns()}.log")
        self._log.touch()
        command = *SENSORSERVE, "stream", path
        self.process = forked.start(command, env, None, Path(os.devnull), self._log)

    @property
    def log(self):
        return self._log.read_text()

    def until(self, condition):
        """Waits for a true value. If the stream has ended, it fails at once with the log."""

        def check():
            assert self.process.poll() is None, self.log
            return condition()

        return eventually(check, 60)

    def stop(self):
        self.process.terminate()
        return self.process.wait(30)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        print(self.log)
