"""What programs rely on in a released version still holds."""

import json
from pathlib import Path

import numpy as np
import pytest

from tests.released.describe import all_facts
from tests.support.server import Server

HERE = Path(__file__).parent


@pytest.fixture(scope="module")
def server(tmp_path_factory, device):
    with Server(tmp_path_factory.mktemp("released"), "--device", device) as server:
        yield server


def test_every_released_fact_holds(server):
    released = set((HERE / "interface.txt").read_text().splitlines())
    assert len(released) > 500
    facts = all_facts(server.client)
    facts |= {f"{fact.removesuffix(' None')} required" for fact in facts}  # It may become optional.
    assert sorted(released - facts) == []


def test_the_shipped_model_gives_its_released_answers(server):
    frozen = json.loads((HERE.parent / "fixtures/turbine-1-answers.json").read_text())
    found, expected = server.post("/predict", json=frozen["request"]).json(), frozen["answer"]
    assert [key for key in found if key in expected] == list(expected)
    for key in ("predictions", "lower", "upper"):
        arrays = (np.array(answer.pop(key), float) for answer in (found, expected))
        np.testing.assert_allclose(*arrays, rtol=1e-5, atol=1e-5)
    assert found.items() >= expected.items()
