"""Skips a test whose tool or data is missing, except in CI, where that is a failure."""

import os
import shutil
from pathlib import Path

import pytest

from sensorserve.extension import BuildError
from sensorserve.extension.builder.toolchain import find_nvcc

ROOT = Path(__file__).parents[2]


def missing(reason):
    if os.environ.get("CI"):
        pytest.fail(reason)
    pytest.skip(reason)


def need_program(name):
    return shutil.which(name) or missing(f"{name} is not installed")


def need_nvcc():
    try:
        find_nvcc()
    except BuildError:
        missing("nvcc is not installed")


def need_data(name):
    path = ROOT.parent / "shared/data" / name
    return path if path.exists() else missing(f"../shared/data/{name} is missing")
