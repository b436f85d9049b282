import pytest

from tests.support.server import Server
from tests.support.unit import write_models


@pytest.fixture(scope="package")
def server(tmp_path_factory, device):
    with Server(write_models(tmp_path_factory.mktemp("stream"))) as server:
        yield server
