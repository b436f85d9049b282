"""Servers that several modules share. Tests must leave them as they are."""

import sys

import pytest

from tests.support.server import KEY, Server


@pytest.fixture(scope="session")
def plain_uvicorn(tmp_path_factory, device):
    """`uvicorn sensorserve.main:app`, with a key."""
    command = sys.executable, "-m", "uvicorn", "sensorserve.main:app", "--no-server-header"
    env = {"SENSORSERVE_API_KEY": KEY}
    with Server(tmp_path_factory.mktemp("uvicorn"), command=command, env=env, key=KEY) as server:
        yield server
