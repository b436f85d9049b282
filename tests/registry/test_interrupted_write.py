"""An interrupt while a version is written."""

import os
from dataclasses import replace

import pytest

from sensorserve.registry.folder import add_version
from tests.support.models import small_model


def test_an_interrupted_write_leaves_nothing(tmp_path, monkeypatch):
    first = add_version(tmp_path, "m", model := small_model())

    def interrupt(_):
        raise KeyboardInterrupt

    before = first.read_bytes()
    monkeypatch.setattr(os, "fsync", interrupt)
    with pytest.raises(KeyboardInterrupt):
        add_version(tmp_path, "m", replace(model, network=small_model(seed=1).network))
    assert sorted((tmp_path / "m").iterdir()) == [first.with_name(".1.used"), first]
    assert first.read_bytes() == before
