"""Commands and `load` take the version that a service would."""

import shutil

import pytest

from sensorserve.errors import SensorserveError
from sensorserve.registry.folder import add_version
from sensorserve.registry.open import open_model
from sensorserve.registry.promotion import publish
from sensorserve.registry.release_record import read_release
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


def test_deleting_the_oldest_version_does_not_free_one_that_is_held_back(tmp_path, device):
    orders = ("a", "b"), ("b", "a"), ("a", "b")
    first, _, third = (publish(tmp_path, "m", small_model(o), stage=False)[0] for o in orders)
    first.unlink()
    assert open_model(tmp_path, "m", None).version == "3"
    shutil.copytree(tmp_path / "m", (staged := tmp_path / ".staged") / "m")
    publish(staged, "m", small_model(), stage=True)
    assert read_release(staged, "m").live == 3
    third.unlink()
    assert open_model(tmp_path, "m", None).version == "2"
