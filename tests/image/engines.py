"""Docker and buildah behind one interface, which builds images and words commands to run in them.

`mounts` are in the form of `--volume`, and `env` holds the variables beyond the image's own.
"""

import json
import os
import re
import shutil
import subprocess
import uuid

from sensorserve.common import host
from tests.image import stand_ins
from tests.support.needs import ROOT, missing, need_program
from tests.support.server import run


def docker_answers():
    return shutil.which("docker") and run("docker", "info", check=False).returncode == 0


def _each(flag, values):
    return [word for value in values for word in (flag, str(value))]


def _pairs(flag, values):
    return _each(flag, (f"{name}={value}" for name, value in values.items()))


def _build(command, log, tag, context, dockerfile="Dockerfile", target=None, args=None):
    """Runs a build with no time limit. The arguments after `tag` are those of compose's `build`."""
    flags = ["--tag", tag, "--file", str(ROOT / context / dockerfile)]
    flags += [*_each("--target", filter(None, [target])), *_pairs("--build-arg", args or {})]
    print(f"\nBuilding {tag}; its log is {log}")
    with log.open("w") as output:
        done = subprocess.run([*command, *flags, context], stdout=output, stderr=output)
    assert done.returncode == 0, log.read_text()[-8000:]


class Docker:
    description = "Docker, on the real base images"

    def __init__(self, folder):
        self.has_gpu = host.has_gpu()
        self._folder, self._volumes = folder, []

    def build(self, tag, cuda, **build):
        _build(["docker", "build"], self._folder / f"{tag}.log", tag, **build)

    def health_check(self, tag):
        (image,) = json.loads(run("docker", "image", "inspect", tag).stdout)
        return image["Config"]["Healthcheck"]["Test"]

    def new_volume(self, tag, target):
        self._volumes.append(run("docker", "volume", "create").stdout.strip())
        return self._volumes[-1]

    def command(self, tag, words, env, mounts, flags=()):
        settings = *_pairs("--env", env), *_each("--volume", mounts)
        return ["docker", "run", "--rm", "--init", *flags, *settings, tag, *words]

    def server_commands(self, tag, words, env, mounts, port, service):
        """Returns the command that serves on a loopback port, and a prefix to run others by it."""
        name, (published,) = f"sensorserve-test-{uuid.uuid4().hex}", service["ports"]
        flags = ["--name", name, "--publish", f"127.0.0.1:{port}:{published['target']}"]
        if self.has_gpu and "deploy" in service:
            (device,) = service["deploy"]["resources"]["reservations"]["devices"]
            flags += ["--gpus", str(device["count"])]
        return self.command(tag, words, env, mounts, flags), ["docker", "exec", name]

    def remove(self, tag):
        run("docker", "image", "rm", tag)

    def close(self):
        for volume in self._volumes:
            run("docker", "volume", "rm", volume)


class Buildah:
    """Needs no daemon and no registry. Its containers share this machine's network."""

    description = "buildah in a chroot, on stand-in base images"
    has_gpu = False  # Nothing passes a driver into the chroot.

    def __init__(self, folder):
        if os.geteuid() != 0:
            missing("no Docker engine answers, and the build with buildah needs root")
        self._folder, self._storage = folder, folder / "storage"
        self._buildah = [need_program("buildah"), "--storage-driver", "vfs"]
        self._buildah += ["--root", f"{self._storage}/root", "--runroot", f"{self._storage}/run"]
        self._storage.mkdir()
        stand_ins.make_root(archive := self._storage / "root.tar")
        for name in re.findall(r"^FROM (\S+:\S+)", (ROOT / "Dockerfile").read_text(), re.M):
            container = self._call("from", "scratch")
            self._call("add", container, archive, "/")
            if "cuda" in name:
                self._call("copy", container, stand_ins.cuda_toolkit(), "/usr/local/cuda")
            self._call("config", "--env", "PATH=/usr/sbin:/usr/bin:/sbin:/bin", container)
            self._call("commit", "--rm", "--format", "docker", container, name)

    def _call(self, *words):
        return run(*self._buildah, *words).stdout.strip()

    def build(self, tag, cuda, args=None, **build):
        """Builds with this machine's pip settings, and makes the container that runs the image."""
        settings, args = stand_ins.pip_settings(), args or {}
        links = settings.get("find-links", [])
        if cuda:  # pip would prefer a CPU build of the same version.
            settings["find-links"] = [each for each in links if not stand_ins.holds_cpu_torch(each)]
        elif any(map(stand_ins.holds_cpu_torch, links)):
            args = {"TORCH_CPU_INDEX": ""} | args
        mounts = stand_ins.write_pip_config(settings, self._folder / "pip.conf")
        command = [*self._buildah, "build", "--isolation", "chroot", "--pull-never"]
        command += ["--format", "docker", *_each("--volume", mounts)]  # OCI has no health check.
        _build(command, self._folder / f"{tag}.log", tag, args=args, **build)
        self._call("from", "--pull-never", "--name", tag, tag)

    def health_check(self, tag):
        image = json.loads(self._call("inspect", "--type", "image", tag))
        return image["Docker"]["config"]["Healthcheck"]["Test"]

    def new_volume(self, tag, target):
        """Copies the image's folder with its owner, as Docker does for a new named volume."""
        volume = self._storage / uuid.uuid4().hex
        run("cp", "--archive", self._call("mount", tag) + target, volume)
        return volume

    def command(self, tag, words, env, mounts):
        settings = *_pairs("--env", env), *_each("--volume", mounts)
        return [*self._buildah, "run", "--isolation", "chroot", *settings, tag, "--", *words]

    def server_commands(self, tag, words, env, mounts, port, service):
        """Returns the command that serves on a loopback port, and a prefix to run others by it."""
        words = ["127.0.0.1" if word == "0.0.0.0" else word for word in words]
        env = env | {"SENSORSERVE_HOST": "127.0.0.1", "SENSORSERVE_PORT": port}
        return self.command(tag, words, env, mounts), self.command(tag, [], env, mounts)

    def remove(self, tag):
        self._call("rm", tag)
        self._call("rmi", tag)

    def close(self):
        shutil.rmtree(self._storage)
