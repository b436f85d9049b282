"""What stands in for the network's parts of a build: the base images, and pip's sources."""

import ast
import os
import platform
import re
import sys
from pathlib import Path
from urllib.parse import urlsplit

from sensorserve.extension.builder.toolchain import find_nvcc
from tests.support.needs import need_nvcc, need_program
from tests.support.server import run

MOUNTED = "/run/host"  # Where a build sees the files that this machine's pip settings name.
_LOCATIONS = "cert", "constraint", "find-links", "index-url", "extra-index-url"
_APT_SETTINGS = "Acquire::Check-Date", "Acquire::Check-Valid-Until", "Acquire::http::Proxy"


def make_root(archive):
    """Writes a minimal system of this machine's release, without manuals, like Ubuntu's image."""
    apt = run("apt-config", "dump", "--no-empty", *_APT_SETTINGS).stdout.splitlines()
    run(
        need_program("mmdebstrap"),
        "--variant=minbase",
        *(f"--aptopt={line}" for line in apt),
        *(f"--dpkgopt=path-exclude=/usr/share/{name}/*" for name in ("doc", "locale", "man")),
        platform.freedesktop_os_release()["VERSION_CODENAME"],
        archive,
    )


def cuda_toolkit():
    need_nvcc()
    steps = run(*find_nvcc().command, "--dryrun", "-E", "-x", "cu", os.devnull).stderr
    return Path(re.search(r"_HERE_=(.*)", steps)[1]).resolve().parent  # nvcc may be a wrapper.


def pip_settings():
    """Returns the words of each of this machine's settings that say where pip finds packages."""
    lines = run(sys.executable, "-m", "pip", "config", "list").stdout.splitlines()
    listed = dict(line.split("=", 1) for line in lines)
    return {
        name: ast.literal_eval(listed[key]).split()
        for name in (*_LOCATIONS, "trusted-host")
        for section in ("global", "install", ":env:")  # The last one wins, as it does in pip.
        if (key := f"{section}.{name}") in listed
    }


def holds_cpu_torch(location):
    path = _local_path(location)
    return path is not None and any(path.glob("torch-*+cpu-*.whl"))


def write_pip_config(settings, file):
    """Writes the settings for use in a build, and returns the mounts that they need."""
    lines, mounts = ["[global]"], {f"{file}:/etc/pip.conf:ro"}
    for name, locations in settings.items():
        words = []
        for location in locations:
            if (path := _local_path(location)) is None:
                words.append(location)
            elif path.exists():
                index = name.endswith("index-url")
                folder = path.parent if index else path  # An index links to files beside it.
                mounts.add(f"{folder}:{MOUNTED}{folder}:ro")
                words.append(f"{'file://' if index else ''}{MOUNTED}{path}")
        if words:
            lines.append(f"{name} = {' '.join(words)}")
    file.write_text("\n".join(lines))
    return sorted(mounts)


def _local_path(location):
    url = urlsplit(location)
    return Path(url.path) if url.scheme in ("", "file") and url.path.startswith("/") else None
