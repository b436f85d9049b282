"""Commands and `load` take the version that a service would."""

import pytest

from sensorserve.errors import SensorserveError
from sensorserve.registry.folder import add_version
from sensorserve.registry.open import open_model
from tests.support.models import small_model


def test_a_damaged_newest_version_gives_way_with_a_warning(tmp_path, device, caplog):
    add_version(tmp_path, "m", small_model())
    add_version(tmp_path, "m", small_model()).write_bytes(b"half a file")
    assert open_model(tmp_path, "m", None).version == "1"
    assert "2.safetensors is not a whole safetensors file" in caplog.text


def test_with_no_usable_version_the_error_names_the_cause(tmp_path, device):
    add_version(tmp_path, "m", small_model()).write_bytes(b"half a file")
    with pytest.raises(SensorserveError, match="not a whole safetensors file"):
        open_model(tmp_path, "m", None)
