"""The compose file, as compose itself reads it."""

import json
import os
import shutil

from tests.support.needs import ROOT, missing
from tests.support.server import run


def compose_services(*flags):
    """Returns the services by name. A developer's `.env` and override file are left out."""
    if shutil.which("docker-compose"):
        compose = ["docker-compose"]
    elif (
        shutil.which("docker") and run("docker", "compose", "version", check=False).returncode == 0
    ):
        compose = ["docker", "compose"]
    else:
        missing("docker-compose is not installed")
    files = "--file", ROOT / "docker-compose.yml", "--env-file", os.devnull
    config = run(*compose, *files, *flags, "config", "--format", "json")
    return json.loads(config.stdout)["services"]
