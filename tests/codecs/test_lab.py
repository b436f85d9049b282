"""No lab value is taken for something that it is not."""

import json

import numpy as np
import pytest
from msgspec.structs import replace

from sensorserve.codecs.lab import parse_observation
from sensorserve.errors import InvalidError
from tests.support.models import small_model

CARD = replace(small_model().card, missing_values=[-999.9])


@pytest.mark.parametrize("sentinel", [-999.9, float(np.float32(-999.9))], ids=["exact", "float32"])
def test_a_sentinel_is_no_value(sentinel):
    def parse(reading, value):
        body = json.dumps({"features": [reading, 1], "measured": {"y": value}})
        return parse_observation(body.encode(), CARD, None)[0]

    assert parse(sentinel, 5).features == {"a": None, "b": 1}
    with pytest.raises(InvalidError, match="means no value"):
        parse(1, sentinel)


def test_a_repeated_key_is_refused():
    with pytest.raises(InvalidError, match="repeats the key 'y'"):
        parse_observation(b'{"features": [1, 2], "measured": {"y": 1, "y": 2}}', CARD, None)
