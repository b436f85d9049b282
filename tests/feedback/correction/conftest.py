import pytest

from sensorserve.inference.loading.prepare import compile_and_check
from tests.support.unit import trained


@pytest.fixture(scope="session")
def model(device):
    return compile_and_check("unit", 1, trained())


@pytest.fixture(scope="session")
def predictor(model):
    return model.predictor
